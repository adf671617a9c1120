"""The constants of the warp: a rising, piecewise linear function of an output's normal score."""

import math

import numpy as np

KNOTS = np.linspace(-2.0, 2.0, 9)
WAVES = 6

_ORDERS = np.arange(1, WAVES + 1)
_MIDDLES = (np.arange(len(KNOTS) + 1) + 0.5) / (len(KNOTS) + 1)
WARP_BASIS = np.cos(np.pi * np.outer(_MIDDLES, _ORDERS)) / _ORDERS
"""(pieces, WAVES): turns the warp's coefficients into each piece's log slope."""


def _moments_below(score: float) -> list[float]:
    mass = math.erfc(-score / math.sqrt(2)) / 2
    density = math.exp(-(score**2) / 2) / math.sqrt(2 * math.pi)
    return [mass, -density, mass - score * density]


PIECE_MOMENTS = np.diff([_moments_below(edge) for edge in (-40.0, *KNOTS, 40.0)], axis=0)
"""(pieces, 3): the integrals of 1, s and s² over each piece, for a standard Normal s."""
