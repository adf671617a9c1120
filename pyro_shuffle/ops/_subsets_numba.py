"""The subset recursion for the CPU, in linear space on rescaled weights, for ``WIDTH`` groups at a time.

``table[S]`` is the permanent of the first ``|S|`` rows on the columns in the bit set ``S``. Only non-negative
terms are added, so nothing cancels. Giving each row and column a largest weight of 1 keeps most permanents away
from underflow. The other groups, and those with NaN or no matching, go through ``rescale`` and run again.
"""

import numpy as np
from numba import njit
from numba.cpython.unsafe.numbers import trailing_zeros

from pyro_shuffle.ops._jit import cached_njit
from pyro_shuffle.ops._lanes import WIDTH, count_bits, empty, full, load, store
from pyro_shuffle.ops._rescale_numba import rescale
from pyro_shuffle.ops._weights_numba import exponentiate

# No weight exceeds 1, so above this permanent all that underflowed is less than 1e-100 of the total.
_SAFE_PERMANENT = 1e-150

_compiled = cached_njit(nogil=True, error_model="numpy")


def log_permanent_and_marginals(logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Contiguous float64 (G, K, K) to (G,) and (G, K, K)."""
    log_z = np.empty(len(logits))
    marginals = np.empty(logits.shape)
    work = _workspace(logits.shape[-1])
    _marginals(logits, *work, log_z, marginals)
    if len(unsafe := np.isnan(log_z).nonzero()[0]):
        reduced, shift = rescale(logits[unsafe])
        rest = np.empty(len(unsafe))
        probs = np.empty(reduced.shape)
        _marginals(reduced, *work, rest, probs)
        probs[shift == -np.inf], probs[np.isnan(shift)] = 0.0, np.nan
        log_z[unsafe], marginals[unsafe] = shift + rest, probs
    return log_z, marginals


def sample_matchings(logits: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
    """Contiguous float64 (G, K, K) and uniforms (S, G, K) to matchings (S, G, K)."""
    draws = np.empty(uniforms.shape, np.int64)
    totals = np.empty(len(logits))
    work = _workspace(logits.shape[-1])
    _sample(logits, *work, uniforms, totals, draws)
    if len(unsafe := (~(totals >= _SAFE_PERMANENT)).nonzero()[0]):
        again = draws.take(unsafe, 1)
        _sample(rescale(logits[unsafe])[0], *work, uniforms.take(unsafe, 1), totals, again)
        draws[:, unsafe] = again
    return draws


def _workspace(size: int) -> tuple[np.ndarray, ...]:
    """``weights``, ``table`` and ``sums``. In the first and the last, row ``a K + b`` is a pair's."""
    rows = empty(2 * size * size + 2**size)
    pairs = size * size
    return rows[:pairs], rows[2 * pairs :], rows[pairs : 2 * pairs]


@njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
def _forward(
    logits: np.ndarray,
    first: int,
    weights: np.ndarray,
    table: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Fill ``weights`` and ``table`` for the groups from ``first`` on. ``sums[0]`` is what rescaling took out."""
    size = logits.shape[-1]
    for lane in range(WIDTH):
        g = np.uint64(first + lane if first + lane < len(logits) else first)
        for a in range(size):
            for b in range(size):
                weights[np.uint64(a * size + b), lane] = logits[g, a, b]
    exponentiate(weights, size, size, None, sums)
    store(table, 0, full(1.0))
    for subset in range(1, len(table)):
        row = (count_bits(subset) - 1) * size
        rest = subset
        total = full(0.0)
        while rest:
            others = rest & (rest - 1)
            total = total + load(weights, row + trailing_zeros(rest)) * load(table, subset ^ rest ^ others)
            rest = others
        store(table, subset, total)


@_compiled
def _marginals(
    logits: np.ndarray,
    weights: np.ndarray,
    table: np.ndarray,
    sums: np.ndarray,
    log_z: np.ndarray,
    marginals: np.ndarray,
) -> None:
    """``log_z`` is NaN for the groups that are not safe."""
    size = logits.shape[-1]
    whole = len(table) - 1
    for first in range(0, len(logits), WIDTH):
        used = WIDTH if first + WIDTH < len(logits) else len(logits) - first
        _forward(logits, first, weights, table, sums)
        for lane in range(used):
            permanent = table[whole, lane]
            log_z[first + lane] = sums[0, lane] + np.log(permanent) if permanent >= _SAFE_PERMANENT else np.nan
            table[whole, lane] = 1.0 / permanent
        for pair in range(size * size):
            store(sums, pair, full(0.0))
        # Going back, table[S] is overwritten by the permanent of the other rows and columns, over the total.
        for subset in range(whole - 1, -1, -1):
            row = count_bits(subset) * size
            rest = whole ^ subset
            before = load(table, subset)
            total = full(0.0)
            while rest:
                pair = row + trailing_zeros(rest)
                others = rest & (rest - 1)
                after = load(table, subset ^ rest ^ others)
                total = total + load(weights, pair) * after
                store(sums, pair, load(sums, pair) + before * after)
                rest = others
            store(table, subset, total)
        for pair in range(size * size):
            store(weights, pair, load(weights, pair) * load(sums, pair))
        for lane in range(used):
            for a in range(size):
                for b in range(size):
                    marginals[np.uint64(first + lane), a, b] = weights[np.uint64(a * size + b), lane]


@_compiled
def _sample(
    logits: np.ndarray,
    weights: np.ndarray,
    table: np.ndarray,
    sums: np.ndarray,
    uniforms: np.ndarray,
    totals: np.ndarray,
    draws: np.ndarray,
) -> None:
    """``totals`` gets the rescaled permanents. The draws of a group that is not safe mean nothing."""
    size = logits.shape[-1]
    whole = len(table) - 1
    for first in range(0, len(logits), WIDTH):
        _forward(logits, first, weights, table, sums)
        for lane in range(WIDTH if first + WIDTH < len(logits) else len(logits) - first):
            g = np.uint64(first + lane)
            totals[g] = table[whole, lane]
            for s in range(len(uniforms)):
                subset = whole
                for a in range(size - 1, -1, -1):
                    remaining = uniforms[s, g, a] * table[np.uint64(subset), lane]
                    rest = subset
                    chosen = trailing_zeros(rest)
                    while rest:  # with no early exit, whose branch could not be predicted
                        b = trailing_zeros(rest)
                        others = rest & (rest - 1)
                        term = weights[np.uint64(a * size + b), lane] * table[np.uint64(subset ^ rest ^ others), lane]
                        chosen += (b - chosen) * ((term > 0.0) & (remaining >= 0.0))
                        remaining = remaining - term
                        rest = others
                    draws[s, g, a] = chosen
                    subset ^= 1 << chosen
