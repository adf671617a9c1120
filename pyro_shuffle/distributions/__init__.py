"""Distributions over matchings, and Indian buffets."""

from pyro_shuffle.distributions.buffet import IndianBuffet, StickBreakingBuffet
from pyro_shuffle.distributions.grouped import CandidateMatchings
from pyro_shuffle.distributions.matching import Matching

__all__ = ["CandidateMatchings", "IndianBuffet", "Matching", "StickBreakingBuffet"]
