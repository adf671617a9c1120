"""Matchings, given the scores of pairs."""
