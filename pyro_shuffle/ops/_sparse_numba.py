"""Products with columns that have one value in nearly all rows, as a category's standardised indicators do."""

import math
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from pyro_shuffle.ops._jit import cached_njit

_compiled = cached_njit(nogil=True, error_model="numpy", fastmath={"reassoc", "contract"})

_FEWEST_COLUMNS = 16
_DENSEST = 0.15  # share of unusual entries, above which a dense product is quicker


class SparseColumns(NamedTuple):
    """D columns, each a usual value plus a departure in some rows. There are none if a dense product is quicker."""

    usual: np.ndarray  # (D,)
    starts: np.ndarray  # (D + 1,): where each column lies in the next two
    rows: np.ndarray
    departures: np.ndarray

    @classmethod
    def of(cls, x: np.ndarray) -> "SparseColumns":
        """From `x` (D, N)."""
        if len(x) >= _FEWEST_COLUMNS:
            usual = np.median(x[:, :: max(x.shape[1] // 200, 1)], 1)
            is_unusual = x != usual[:, None]
            if is_unusual.mean() <= _DENSEST:
                columns, rows = is_unusual.nonzero()
                starts = np.searchsorted(columns, np.arange(len(x) + 1)).astype(np.uint64)
                return cls(usual, starts, rows.astype(np.uint32), x[columns, rows] - usual[columns])
        return cls(np.empty(0), np.zeros(1, np.uint64), np.empty(0, np.uint32), np.empty(0))


@_compiled
def sparse_products(x: SparseColumns, values: np.ndarray, sums: np.ndarray) -> None:
    """Set `sums` (D,) to each column's product with `values` (N,)."""
    total = values.sum()
    for i in range(len(sums)):
        product = x.usual[i] * total
        for entry in range(x.starts[i], x.starts[i + 1]):
            product += x.departures[entry] * values[x.rows[entry]]
        sums[i] = product


@_compiled
def add_sparse(x: SparseColumns, coefficients: np.ndarray, means: np.ndarray) -> None:
    """Add the columns, each times its coefficient, to `means` (N,)."""
    level = 0.0
    for i in range(len(coefficients)):
        level += coefficients[i] * x.usual[i]
        for entry in range(x.starts[i], x.starts[i + 1]):
            means[x.rows[entry]] += coefficients[i] * x.departures[entry]
    for n in range(len(means)):
        means[n] += level


@_compiled
def draw_one_by_one(
    x: SparseColumns,
    prior: np.ndarray,
    coefficients: np.ndarray,
    values: np.ndarray,
    means: np.ndarray,
    variance: float,
    relaxation: float,
    random: Generator,
) -> None:
    """A relaxed draw of each coefficient given the rest, in a Normal regression of `values`. Its `means` follow.

    `prior` (2, D) holds each one's precision, and that times its mean. The cost is that of the unusual entries.
    """
    rows = len(values)
    residuals = values - means
    total = residuals.sum()
    level = 0.0  # what the usual values have added to every mean, which `residuals` leave out
    for i in range(len(coefficients)):
        usual = x.usual[i]
        departed = 0.0
        squares = 0.0
        product = 0.0
        for entry in range(x.starts[i], x.starts[i + 1]):
            departed += x.departures[entry]
            squares += x.departures[entry] ** 2
            product += x.departures[entry] * residuals[x.rows[entry]]
        product += usual * total - level * departed
        precision = (squares + usual * (2 * departed + usual * rows)) / variance + prior[0, i]
        gradient = product / variance + prior[1, i] - prior[0, i] * coefficients[i]
        step = (1 - relaxation) * gradient / precision
        step += math.sqrt((1 - relaxation**2) / precision) * random.standard_normal()
        coefficients[i] += step
        level += step * usual
        total -= step * (departed + usual * rows)
        for entry in range(x.starts[i], x.starts[i + 1]):
            residuals[x.rows[entry]] -= step * x.departures[entry]
    for n in range(rows):
        means[n] = values[n] - residuals[n] + level
