"""Tensor mathematics, with no Pyro in it."""
