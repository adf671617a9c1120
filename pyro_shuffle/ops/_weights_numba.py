"""Turn a table of logits into weights, for the recursions that take `WIDTH` tables at a time."""

import numpy as np

from pyro_shuffle.ops._jit import cached_njit
from pyro_shuffle.ops._lanes import exp, full, load, store


@cached_njit(nogil=True, error_model="numpy")
def exponentiate(weights: np.ndarray, rows: int, columns: int, counts: np.ndarray | None, shifts: np.ndarray) -> None:
    """Replace the logits, row by row in `weights`, with weights whose largest is 1 in each row and column.

    `shifts[0]` gets what that takes from a matching's log weight. It uses each column once, or `counts` times.
    """
    shift = full(0.0)
    for a in range(rows):
        top = load(weights, a * columns)
        for b in range(1, columns):
            top = max(top, load(weights, a * columns + b))
        for b in range(columns):
            store(weights, a * columns + b, load(weights, a * columns + b) - top)
        shift = shift + top
    for b in range(columns):
        top = load(weights, b)
        for a in range(1, rows):
            top = max(top, load(weights, a * columns + b))
        for a in range(rows):
            store(weights, a * columns + b, exp(load(weights, a * columns + b) - top))
        shift = shift + top * full(1.0 if counts is None else float(counts[b]))
    store(shifts, 0, shift)
