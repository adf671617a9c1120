"""Draws of single numbers: scales and shares under tabulated priors, and truncated Normals."""

import math

import numpy as np

from pyro_shuffle.ops._bundles_numba import Stream
from pyro_shuffle.ops._draws_numba import compiled, interpolated, slice_step
from pyro_shuffle.ops.linking.arrays import NODES

RELAXATION = -0.8
"""An over-relaxed draw lands across its conditional mean from the last, which speeds up the slow directions."""

_LOWEST = NODES[0]
_STEP = NODES[1] - NODES[0]


@compiled
def tabulated(table: np.ndarray, value: float) -> float:
    """A log prior, from its `table` at `NODES`."""
    return interpolated(table, (value - _LOWEST) / _STEP)


@compiled
def _scale_density(log_scale: float, given: tuple) -> float:
    table, count, squares, pull, curvature = given
    scale = math.exp(log_scale)
    as_deviation = -count * log_scale - squares / (2 * scale**2)
    as_multiplier = pull * scale - curvature * scale**2 / 2
    return tabulated(table, log_scale) + as_deviation + as_multiplier


@compiled
def draw_deviation(now: float, table: np.ndarray, count: float, squares: float, random: Stream) -> float:
    """The standard deviation of `count` Normal values of mean 0, whose squares sum to `squares`."""
    given = (table, count, squares, 0.0, 0.0)
    return math.exp(slice_step(_scale_density, given, math.log(now), 8 / math.sqrt(1 + count), random))


@compiled
def draw_multiplier(now: float, table: np.ndarray, pull: float, curvature: float, random: Stream) -> float:
    """A positive s whose log-likelihood is `pull s - curvature s² / 2`."""
    given = (table, 0.0, 0.0, pull, curvature)
    return math.exp(slice_step(_scale_density, given, math.log(now), 4.0, random))


@compiled
def share_at(log_odds: float, bounds: np.ndarray) -> float:
    return bounds[0] + (bounds[1] - bounds[0]) / (1 + math.exp(-log_odds))


@compiled
def log_odds_of(share: float, bounds: np.ndarray) -> float:
    return math.log((share - bounds[0]) / (bounds[1] - share))


@compiled
def _share_density(log_odds: float, given: tuple) -> float:
    table, bounds, hits, misses = given
    share = share_at(log_odds, bounds)
    return tabulated(table, log_odds) + hits * math.log(share) + misses * math.log1p(-share)


@compiled
def draw_share(now: float, table: np.ndarray, bounds: np.ndarray, hits: int, misses: int, random: Stream) -> float:
    """The chance of a hit."""
    given = (table, bounds, hits, misses)
    return share_at(slice_step(_share_density, given, log_odds_of(now, bounds), 4.0, random), bounds)


@compiled
def truncated_normal(lower: float, upper: float, random: Stream) -> float:
    """A standard Normal between two ends, by Robert's (1995) rejection samplers."""
    sign = 1.0
    if upper < -lower:
        sign = -1.0
        lower, upper = -upper, -lower
    nearest = max(lower, 0.0)
    if not (upper - lower) * (1 + nearest) > 2:
        while True:
            value = lower + (upper - lower) * random.random()
            if not random.standard_exponential() < (value**2 - nearest**2) / 2:
                return sign * value
    if lower < 0:
        while True:
            value = random.standard_normal()
            if lower < value < upper:
                return sign * value
    rate = (lower + math.sqrt(lower**2 + 4)) / 2
    while True:
        value = lower + random.standard_exponential() / rate
        if value < upper and random.standard_exponential() > (value - rate) ** 2 / 2:
            return sign * value


@compiled
def normal_mass(lower: float, upper: float) -> float:
    """The standard Normal's probability between two ends."""
    if lower > 0:
        lower, upper = -upper, -lower
    return (math.erfc(-upper / math.sqrt(2)) - math.erfc(-lower / math.sqrt(2))) / 2
