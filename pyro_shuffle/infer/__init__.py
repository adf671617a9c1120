"""Inference. Everything here sees a model only through its trace."""
