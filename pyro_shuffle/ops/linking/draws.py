"""Draws of single numbers, and the small linear algebra of Gaussian draws."""

import math
from collections.abc import Callable

import numpy as np
from numba import njit
from numpy.random import Generator

from pyro_shuffle.ops._jit import cached_njit
from pyro_shuffle.ops.linking.arrays import NODES

compiled = cached_njit(nogil=True, error_model="numpy", fastmath={"reassoc", "contract"})
inlined = njit(inline="always", error_model="numpy")

_LOWEST = NODES[0]
_STEP = NODES[1] - NODES[0]
_MOST_SHRINKS = 100


@inlined
def slice_step(log_density: Callable, given: tuple, now: float, width: float, random: Generator) -> float:
    """Neal's (2003) slice sampler for `log_density(value, given)`, by shrinking a window placed at random."""
    height = log_density(now, given) - random.standard_exponential()
    left = now - width * random.random()
    right = left + width
    drawn = now
    for _ in range(_MOST_SHRINKS):
        new = left + (right - left) * random.random()
        if log_density(new, given) > height:
            drawn = new
            break
        if new < now:
            left = new
        else:
            right = new
    return drawn


@compiled
def tabulated(table: np.ndarray, value: float) -> float:
    """A log prior between its nodes, by the cubic through the nearest four."""
    place = (value - _LOWEST) / _STEP
    if not 1 <= place < len(table) - 2:
        return -np.inf
    n = int(place)
    t = place - n
    outer = table[n + 2] * (t + 1) - table[n - 1] * (t - 2)
    inner = table[n] * (t - 1) - table[n + 1] * t
    return t * (t - 1) * outer / 6 + (t + 1) * (t - 2) * inner / 2


@compiled
def _scale_density(log_scale: float, given: tuple) -> float:
    table, count, squares, pull, curvature = given
    scale = math.exp(log_scale)
    as_deviation = -count * log_scale - squares / (2 * scale**2)
    as_multiplier = pull * scale - curvature * scale**2 / 2
    return tabulated(table, log_scale) + as_deviation + as_multiplier


@compiled
def draw_deviation(now: float, table: np.ndarray, count: float, squares: float, random: Generator) -> float:
    """The standard deviation of `count` Normal values of mean 0, whose squares sum to `squares`."""
    given = (table, count, squares, 0.0, 0.0)
    return math.exp(slice_step(_scale_density, given, math.log(now), 8 / math.sqrt(1 + count), random))


@compiled
def draw_multiplier(now: float, table: np.ndarray, pull: float, curvature: float, random: Generator) -> float:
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
def draw_share(now: float, table: np.ndarray, bounds: np.ndarray, hits: int, misses: int, random: Generator) -> float:
    """The chance of a hit."""
    given = (table, bounds, hits, misses)
    return share_at(slice_step(_share_density, given, log_odds_of(now, bounds), 4.0, random), bounds)


@compiled
def truncated_normal(lower: float, upper: float, random: Generator) -> float:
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


@compiled
def cholesky(matrix: np.ndarray) -> np.ndarray:
    """The lower root L of a precision matrix. A loop is quicker than LAPACK at these sizes."""
    root = np.zeros(matrix.shape)
    for i in range(len(matrix)):
        for j in range(i + 1):
            rest = matrix[i, j]
            for k in range(j):
                rest -= root[i, k] * root[j, k]
            root[i, j] = math.sqrt(rest) if i == j else rest / root[j, j]
    return root


@compiled
def solve_lower(root: np.ndarray, vector: np.ndarray) -> None:
    """Replace `vector` with L⁻¹ times it."""
    for i in range(len(vector)):
        rest = vector[i]
        for k in range(i):
            rest -= root[i, k] * vector[k]
        vector[i] = rest / root[i, i]


@compiled
def solve_upper(root: np.ndarray, vector: np.ndarray) -> None:
    """Replace `vector` with L⁻ᵀ times it."""
    for i in range(len(vector) - 1, -1, -1):
        value = vector[i] / root[i, i]
        vector[i] = value
        for k in range(i):
            vector[k] -= root[i, k] * value


@compiled
def dot(left: np.ndarray, right: np.ndarray) -> float:
    total = 0.0
    for i in range(len(left)):
        total += left[i] * right[i]
    return total
