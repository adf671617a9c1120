"""Sums of the products of columns. At these sizes BLAS takes twice as long, and longer still to start."""

import numpy as np
from numba.extending import register_jitable

from pyro_shuffle.ops._draws_numba import compiled
from pyro_shuffle.ops._lanes import WIDTH, full, load, store

BLOCK = 64
"""Rows that are multiplied together, while they are in the processor's cache."""


@register_jitable
def padded(width: int) -> int:
    return -(-width // WIDTH) * WIDTH


@compiled
def add_products(total: np.ndarray, rows: np.ndarray, count: int, width: int, sign: float) -> None:
    """Add `sign` times RᵀR to the lower triangle of `total`, where R is the first `count` of the `rows`.

    Both have the same `padded` number of columns. Those of R from `width` on must be 0.
    """
    stride = rows.shape[1] // WIDTH
    totals = total.reshape(len(total) * stride, WIDTH)
    parts = rows.reshape(len(rows) * stride, WIDTH)
    for start in range(0, count, BLOCK):
        for i in range(0, width, 4):
            for part in range(i // WIDTH + 1):
                first = second = third = fourth = full(0.0)
                for row in range(start, min(start + BLOCK, count)):
                    others = load(parts, row * stride + part)
                    own = rows[np.uint64(row)]  # unsigned, or each index would be tested for its sign
                    first = first + full(own[i]) * others
                    second = second + full(own[i + 1]) * others
                    third = third + full(own[i + 2]) * others
                    fourth = fourth + full(own[i + 3]) * others
                place = i * stride + part
                store(totals, place, load(totals, place) + full(sign) * first)
                store(totals, place + stride, load(totals, place + stride) + full(sign) * second)
                store(totals, place + 2 * stride, load(totals, place + 2 * stride) + full(sign) * third)
                store(totals, place + 3 * stride, load(totals, place + 3 * stride) + full(sign) * fourth)
