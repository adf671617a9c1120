"""Guides that let Pyro's own SVI fit shuffled models."""

from pyro_shuffle.infer.guides.sparse import SparseGuide

__all__ = ["SparseGuide"]
