"""Shift one group's scores so that its sum cannot underflow, whatever their range.

Each value gets a *price*, which is added to its scores. At the right prices, each input can have a value that it scores
highest. They are the duals of a transport problem. `_rescale_numba.py` would find them in time K³, and this takes K for
each input that the commonest value does not get.
"""

import numpy as np

from pyro_shuffle.ops._jit import cached_njit

_MARGIN = 1e-9  # so that inputs which are alike begin with the commonest value

_compiled = cached_njit(nogil=True, error_model="numpy")


def rescale(scores: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, float]:
    """(D, K) to scores that are 0 on the best matching and nowhere above; and what that took out of the log sum.

    Where that is -inf or NaN, the new scores are all 0.
    """
    if not (scores < np.inf).all():
        return np.zeros_like(scores), np.nan
    if (scores.max(0) == -np.inf).any():
        return np.zeros_like(scores), -np.inf
    commonest = counts.argmax()
    with np.errstate(invalid="ignore"):
        gains = np.nan_to_num(scores - scores[commonest], posinf=0.0, neginf=0.0)
    prices = -np.sort(gains)[np.arange(len(counts)), -counts]
    prices[commonest] = _MARGIN * (1 + abs(prices).max())
    held = (scores + prices[:, None]).argmax(0)
    if not _balance(np.ascontiguousarray(scores), np.bincount(held, minlength=len(counts)) - counts, prices, held):
        return np.zeros_like(scores), -np.inf
    best = scores[held, np.arange(len(held))]
    return np.minimum((scores - best) + (prices[:, None] - prices[held]), 0.0), best.sum()


@_compiled
def _balance(scores: np.ndarray, excess: np.ndarray, prices: np.ndarray, held: np.ndarray) -> bool:
    """Pass inputs on from the values that too many hold, by the cheapest chains. False if there is no matching."""
    kinds = len(prices)
    comer = np.empty(kinds, np.int64)  # for each value that a chain has reached, the input that would take it
    for source in range(kinds):
        while excess[source] > 0:
            comer[:] = -1
            comer[source] = len(held)
            value = source
            while excess[value] >= 0:
                loss, value, mover = _cheapest_move(scores, prices, held, comer)
                if mover < 0:
                    return False
                for j in range(kinds):
                    prices[j] -= loss if comer[j] >= 0 else 0.0
                comer[value] = mover
            excess[source] -= 1
            excess[value] += 1
            while value != source:
                mover = comer[value]
                held[mover], value = value, held[mover]
    return True


@_compiled
def _cheapest_move(scores: np.ndarray, prices: np.ndarray, held: np.ndarray, comer: np.ndarray) -> tuple:
    """The least loss with which an input can leave the values reached; its new value; and that input, or -1."""
    least = np.inf
    value = -1
    mover = -1
    for k in range(len(held)):
        own = held[k]
        if comer[own] >= 0:
            for j in range(len(prices)):
                loss = (scores[own, k] - scores[j, k]) + (prices[own] - prices[j])
                if comer[j] < 0 and loss < least:
                    least = loss
                    value = j
                    mover = k
    return least, value, mover
