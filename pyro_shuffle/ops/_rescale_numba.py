"""Shift the rows and columns of logits so that their permanent cannot underflow, whatever their range."""

import numpy as np

from pyro_shuffle.ops._jit import cached_njit

_compiled = cached_njit(nogil=True, error_model="numpy")


def rescale(logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(G, K, K) to logits whose permanents are in [1, K!], and what that took out of each log permanent.

    Where that is -inf or NaN, the new logits allow the identity alone.
    """
    size = logits.shape[-1]
    reduced = np.empty(logits.shape)
    shift = np.empty(len(logits))
    _rescale(logits, reduced, shift, np.empty((3, size + 1)), np.empty((3, size + 1), np.int64))
    reduced[~(shift > -np.inf)] = np.where(np.eye(size), 0.0, -np.inf)
    return reduced, shift


@_compiled
def _rescale(logits: np.ndarray, reduced: np.ndarray, shift: np.ndarray, reals: np.ndarray, links: np.ndarray) -> None:
    for g in range(len(logits)):
        shift[g] = _by_maxima(logits[g], reduced[g])
        if shift[g] > -np.inf:
            shift[g] += _by_duals(reduced[g], reals, links)


@_compiled
def _by_maxima(logits: np.ndarray, reduced: np.ndarray) -> float:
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
def _by_duals(reduced: np.ndarray, reals: np.ndarray, links: np.ndarray) -> float:
    """Put zeros on the best matching and nothing positive elsewhere, so that the permanent is in [1, K!].

    This is the Hungarian method. It returns the total taken out, or -inf if there is no matching.
    """
    size = len(reduced)
    u = reals[0]
    v = reals[1]
    slack = reals[2]
    owner = links[0]
    came_from = links[1]
    seen = links[2]
    for b in range(size + 1):
        u[b], v[b], owner[b] = 0.0, 0.0, -1
    for row in range(size):
        for b in range(size + 1):
            slack[b], seen[b] = np.inf, 0
        column = size  # a spare column, from which the new row's augmenting path starts
        owner[column] = row
        while owner[column] >= 0:
            seen[column] = 1
            a = owner[column]
            step = np.inf
            nearest = -1
            for b in range(size):
                if not seen[b]:
                    cost = -reduced[a, b] - u[a] - v[b]
                    if cost < slack[b]:
                        slack[b], came_from[b] = cost, column
                    if slack[b] < step:
                        step = slack[b]
                        nearest = b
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
