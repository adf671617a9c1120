"""The subset recursion for the CPU, in linear space on rescaled weights.

``table[S]`` is the permanent of the first ``|S|`` rows on the columns in the bit set ``S``. Only non-negative
terms are added, so nothing cancels; rescaling keeps the result away from underflow.
"""

import functools

import numpy as np
from numba import njit
from numba.cpython.unsafe.numbers import trailing_zeros

# No weight exceeds 1, so above this permanent all that underflowed is less than 1e-100 of the total.
_SAFE_PERMANENT = 1e-150

_compiled = njit(cache=True, nogil=True, error_model="numpy")
_compiled_sums = njit(cache=True, nogil=True, error_model="numpy", fastmath={"reassoc", "contract"})


@functools.cache
def subsets_by_size(size: int) -> tuple[np.ndarray, np.ndarray]:
    """All bit sets, and bounds such that those with n members are ``sets[bounds[n]:bounds[n + 1]]``."""
    members = np.zeros(1, dtype=np.uint8)
    for _ in range(size):
        members = np.concatenate([members, members + 1])
    bounds = np.concatenate([[0], np.bincount(members).cumsum()])
    return members.argsort(kind="stable").astype(np.uint32), bounds


def log_permanent_and_marginals(logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Contiguous float64 (G, K, K) to (G,) and (G, K, K)."""
    log_z, marginals = np.empty(len(logits)), np.zeros(logits.shape)
    sets, bounds = subsets_by_size(logits.shape[-1])
    _marginals(logits, sets, bounds, np.empty((2, *logits.shape[1:])), np.empty(len(sets)), log_z, marginals)
    return log_z, marginals


def sample_matchings(logits: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
    """Contiguous float64 (G, K, K) and uniforms (S, G, K) to matchings (S, G, K)."""
    draws = np.empty(uniforms.shape, dtype=np.int64)
    sets, bounds = subsets_by_size(logits.shape[-1])
    _sample(logits, sets, bounds, np.empty((2, *logits.shape[1:])), np.empty(len(sets)), uniforms, draws)
    return draws


@_compiled
def _rescale_by_maxima(logits: np.ndarray, reduced: np.ndarray) -> float:
    """Give each row and column a maximum of 0, and return the total taken out, if that is finite."""
    size = len(logits)
    shift = 0.0
    for a in range(size):
        top = -np.inf
        for b in range(size):
            if not logits[a, b] < np.inf:
                return np.nan
            top = max(top, logits[a, b])
        for b in range(size):
            reduced[a, b] = logits[a, b] - top
        shift += top
    if shift == -np.inf:
        return shift
    for b in range(size):
        top = -np.inf
        for a in range(size):
            top = max(top, reduced[a, b])
        for a in range(size):
            reduced[a, b] -= top
        shift += top
    return shift


@_compiled
def _rescale_by_duals(reduced: np.ndarray) -> float:
    """Put zeros on the best matching and nothing positive elsewhere, so that the permanent is in [1, K!].

    This is the Hungarian method. It returns the total taken out, or -inf if there is no matching.
    """
    size = len(reduced)
    u, v, slack = np.empty(size + 1), np.empty(size + 1), np.empty(size + 1)
    owner, came_from, seen = np.empty((3, size + 1), np.int64)
    for b in range(size + 1):
        u[b], v[b], owner[b] = 0.0, 0.0, -1
    for row in range(size):
        for b in range(size + 1):
            slack[b], seen[b] = np.inf, 0
        column = size  # a spare column, from which the new row's augmenting path starts
        owner[column] = row
        while owner[column] >= 0:
            seen[column] = 1
            a, step, nearest = owner[column], np.inf, -1
            for b in range(size):
                if not seen[b]:
                    cost = -reduced[a, b] - u[a] - v[b]
                    if cost < slack[b]:
                        slack[b], came_from[b] = cost, column
                    if slack[b] < step:
                        step, nearest = slack[b], b
            if nearest < 0:
                return -np.inf
            for b in range(size + 1):
                if seen[b]:
                    u[owner[b]] += step
                    v[b] -= step
                else:
                    slack[b] -= step
            column = nearest
        while column != size:
            owner[column] = owner[came_from[column]]
            column = came_from[column]
    shift = 0.0
    for b in range(size):
        shift += reduced[owner[b], b]
        for a in range(size):
            reduced[a, b] = 0.0 if a == owner[b] else min(reduced[a, b] + u[a] + v[b], 0.0)
    return shift


@_compiled_sums
def _fill(reduced: np.ndarray, sets: np.ndarray, bounds: np.ndarray, weights: np.ndarray, table: np.ndarray) -> None:
    size = len(reduced)
    table[0] = 1.0
    for a in range(size):
        for b in range(size):
            weights[a, b] = np.exp(reduced[a, b])
        for i in range(bounds[a + 1], bounds[a + 2]):
            subset = rest = np.uint64(sets[np.uint64(i)])
            total = 0.0
            while rest:
                others = rest & (rest - np.uint64(1))
                total += weights[a, trailing_zeros(rest)] * table[subset ^ rest ^ others]
                rest = others
            table[subset] = total


@_compiled
def _forward(logits: np.ndarray, sets: np.ndarray, bounds: np.ndarray, work: np.ndarray, table: np.ndarray) -> float:
    """One group's log permanent. Where it is finite, ``work[1]`` holds the weights that made ``table``."""
    shift = _rescale_by_maxima(logits, work[0])
    if not shift > -np.inf:
        return shift
    _fill(work[0], sets, bounds, work[1], table)
    if table[-1] < _SAFE_PERMANENT:
        shift += _rescale_by_duals(work[0])
        if shift == -np.inf:
            return shift
        _fill(work[0], sets, bounds, work[1], table)
    return shift + np.log(table[-1])


@_compiled
def _marginals(
    logits: np.ndarray,
    sets: np.ndarray,
    bounds: np.ndarray,
    work: np.ndarray,
    table: np.ndarray,
    log_z: np.ndarray,
    marginals: np.ndarray,
) -> None:
    size, weights, full = logits.shape[-1], work[1], np.uint64(len(table) - 1)
    for g in range(len(logits)):
        log_z[g] = _forward(logits[g], sets, bounds, work, table)
        if not log_z[g] > -np.inf:
            if np.isnan(log_z[g]):
                marginals[g] = np.nan
            continue
        # Going back, table[S] is overwritten by the permanent of the other rows and columns, over the total.
        table[full] = 1.0 / table[full]
        for a in range(size - 1, -1, -1):
            row = marginals[g, a]
            for i in range(bounds[a], bounds[a + 1]):
                subset = np.uint64(sets[np.uint64(i)])
                before, rest, total = table[subset], full ^ subset, 0.0
                while rest:
                    b, others = trailing_zeros(rest), rest & (rest - np.uint64(1))
                    after = weights[a, b] * table[subset ^ rest ^ others]
                    row[b] += before * after
                    total += after
                    rest = others
                table[subset] = total


@_compiled
def _sample(
    logits: np.ndarray,
    sets: np.ndarray,
    bounds: np.ndarray,
    work: np.ndarray,
    table: np.ndarray,
    uniforms: np.ndarray,
    draws: np.ndarray,
) -> None:
    size, weights = logits.shape[-1], work[1]
    for g in range(len(logits)):
        feasible = _forward(logits[g], sets, bounds, work, table) > -np.inf
        for s in range(len(uniforms)):
            subset = len(table) - 1
            for a in range(size - 1, -1, -1):
                chosen = a
                if feasible:
                    remaining = uniforms[s, g, a] * table[subset]
                    for b in range(size):
                        term = weights[a, b] * table[subset ^ (1 << b)] if subset >> b & 1 else 0.0
                        if term > 0.0:
                            chosen = b
                            remaining -= term
                            if remaining < 0.0:
                                break
                draws[s, g, a] = chosen
                subset ^= 1 << chosen
