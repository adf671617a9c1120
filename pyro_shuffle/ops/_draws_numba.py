"""What the compiled sweeps share: a slice step, tabulated priors, and the small linear algebra of Gaussian draws."""

import math
from collections.abc import Callable

import numpy as np
from numba import njit
from numpy.random import Generator

from pyro_shuffle.ops._jit import cached_njit

compiled = cached_njit(nogil=True, error_model="numpy", fastmath={"reassoc", "contract"})
inlined = njit(inline="always", error_model="numpy")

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


@inlined
def interpolated(table: np.ndarray, place: float) -> float:
    """A log density at a `place` between its nodes, by the cubic through the nearest four. It is -inf beyond them."""
    if not 1 <= place < len(table) - 2:
        return -np.inf
    n = int(place)
    t = place - n
    outer = table[n + 2] * (t + 1) - table[n - 1] * (t - 2)
    inner = table[n] * (t - 1) - table[n + 1] * t
    return t * (t - 1) * outer / 6 + (t + 1) * (t - 2) * inner / 2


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
