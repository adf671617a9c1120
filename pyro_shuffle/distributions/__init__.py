"""Distributions over matchings."""

from pyro_shuffle.distributions.grouped import CandidateMatchings
from pyro_shuffle.distributions.matching import Matching

__all__ = ["CandidateMatchings", "Matching"]
