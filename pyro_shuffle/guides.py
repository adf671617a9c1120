"""Guides that let Pyro's own SVI fit shuffled models."""

from pyro_shuffle.infer.svi.sparse_guide import SparseGuide

__all__ = ["SparseGuide"]
