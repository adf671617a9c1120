"""Inference for outputs that are not Normal. The sweep in `moves/` knows only Normal ones, with one variance a column.

A step before each sweep updates the likelihoods' own sites, and then draws *working outputs* of that kind, given which
the sweep is exact. They are drawn afresh each time. See docs/ncfr_likelihoods.md for the mathematics.
"""
