"""Users' arrays and frames, checked and laid out for the models."""

from pyro_shuffle.data.data import Data

__all__ = ["Data"]
