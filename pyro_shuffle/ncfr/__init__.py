"""Inference for `NCFR`, on its sites in standardised units."""
