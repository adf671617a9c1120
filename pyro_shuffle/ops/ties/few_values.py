"""Groups whose outputs take a few values, by a recursion over how many of each the first inputs hold.

If the values occur n_1, ..., n_D times there are Π (n_j + 1) such *states*, numbered in mixed radix. With no ties those
are the subsets of `_subsets_numba.py`, and the arithmetic is the same: terms that are not negative, on rescaled
weights. Groups differ in their states, so the `WIDTH` lanes take the batch.
"""

from collections.abc import Callable

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from pyro_shuffle.ops._jit import cached_njit
from pyro_shuffle.ops._lanes import WIDTH, empty, full, load, store
from pyro_shuffle.ops._weights_numba import exponentiate
from pyro_shuffle.ops.ties.prices import rescale

# No weight exceeds 1, and `sums.py` bounds the number of terms, so above this total all that underflowed is negligible.
_SAFE_TOTAL = 1e-150
_LEVEL = 32  # a state's code has a bit for each value that it holds, and above this many bits its number of inputs

_compiled = cached_njit(nogil=True, error_model="numpy")


def solve(
    scores: np.ndarray,
    inputs: np.ndarray,
    starts: np.ndarray,
    counts: np.ndarray,
    groups: np.ndarray,
    log_sums: np.ndarray,
    marginals: np.ndarray,
) -> None:
    """Fill `log_sums` (B, G) and `marginals` (B, D, N), which holds zeros, for some `groups`."""
    _safely(_solve, scores, inputs, starts, counts, groups, log_sums, marginals)
    for b, g in np.argwhere(~np.isfinite(log_sums[:, groups])):
        own = inputs[starts[groups[g]] :][: counts[groups[g]].sum()]
        marginals[b][:, own] = 0.0 if log_sums[b, groups[g]] == -np.inf else np.nan


def draw(
    scores: np.ndarray,
    inputs: np.ndarray,
    starts: np.ndarray,
    counts: np.ndarray,
    groups: np.ndarray,
    random: np.random.Generator,
    values: np.ndarray,
) -> None:
    """Fill `values` (B, N) by position, for some `groups`."""
    log_sums = np.empty((len(scores), len(counts)))
    _safely(_draw, scores, inputs, starts, counts, groups, log_sums, random.random(values.shape), values)


def _safely(
    loop: Callable[..., None],
    scores: np.ndarray,
    inputs: np.ndarray,
    starts: np.ndarray,
    counts: np.ndarray,
    groups: np.ndarray,
    log_sums: np.ndarray,
    *others: np.ndarray,
) -> None:
    """Run `loop`. The groups to which it gives NaN go through `rescale`, and run again."""
    own_counts = counts[groups]
    pairs = own_counts.sum(1).max() * counts.shape[1]
    states = (own_counts + 1).prod(1).max()
    work = (empty(pairs), empty(states), empty(pairs), np.empty(states, np.int64))
    loop(scores, inputs, starts, counts, groups, *work, log_sums, *others)
    unsafe = groups[np.isnan(log_sums[:, groups]).any(0)]
    if not len(unsafe):
        return
    scores = scores.copy()
    shifts = np.zeros_like(log_sums)
    for b, place in np.argwhere(np.isnan(log_sums[:, unsafe])):
        g = unsafe[place]
        repeats = counts[g][counts[g] > 0]
        own = inputs[starts[g] : starts[g] + repeats.sum()]
        scores[b][: len(repeats), own], shifts[b, g] = rescale(scores[b][: len(repeats), own], repeats)
    loop(scores, inputs, starts, counts, unsafe, *work, log_sums, *others)
    log_sums += shifts


@_compiled
def _number_states(counts: np.ndarray, strides: np.ndarray, codes: np.ndarray) -> tuple[int, int, int]:
    """Fill `strides` and `codes` for one group. Return its numbers of inputs, of values and of states."""
    size = 0
    kinds = 0
    states = 1
    codes[0] = 0
    for count in counts:
        if count:
            strides[kinds] = states
            for state in range(states * count):
                codes[np.uint64(states + state)] = (codes[np.uint64(state)] + (1 << _LEVEL)) | (1 << kinds)
            size += count
            kinds += 1
            states *= count + 1
    return size, kinds, states


@_compiled
def _weigh(scores: np.ndarray, inputs: np.ndarray, counts: np.ndarray, weights: np.ndarray, shifts: np.ndarray) -> None:
    """Row `k D + j` of `weights` gets that of value j at input k. `shifts[0]` is what rescaling took out."""
    size = len(inputs)
    kinds = len(counts)
    for lane in range(WIDTH):
        b = min(lane, len(scores) - 1)
        for k in range(size):
            for j in range(kinds):
                weights[k * kinds + j, lane] = scores[b, j, inputs[k]]
    exponentiate(weights, size, kinds, counts, shifts)


@_compiled
def _forward(weights: np.ndarray, strides: np.ndarray, codes: np.ndarray, table: np.ndarray) -> None:
    """`table[state]` is the total weight of the ways in which the first inputs can hold that state's values."""
    store(table, 0, full(1.0))
    for state in range(1, len(codes)):
        row = ((codes[state] >> _LEVEL) - 1) * len(strides)
        held = codes[state] & ((1 << _LEVEL) - 1)
        total = full(0.0)
        while held:
            j = trailing_zeros(held)
            total = total + load(weights, row + j) * load(table, state - strides[np.uint64(j)])
            held &= held - 1
        store(table, state, total)


@_compiled
def _backward(weights: np.ndarray, strides: np.ndarray, codes: np.ndarray, table: np.ndarray, sums: np.ndarray) -> None:
    """Overwrite `table` by the weight of the other inputs, over the total. Add each pair's cofactor to `sums`."""
    whole = len(codes) - 1
    for state in range(whole - 1, -1, -1):
        row = (codes[np.uint64(state)] >> _LEVEL) * len(strides)
        left = codes[np.uint64(whole - state)] & ((1 << _LEVEL) - 1)
        before = load(table, state)
        total = full(0.0)
        while left:
            j = trailing_zeros(left)
            after = load(table, state + strides[np.uint64(j)])
            total = total + load(weights, row + j) * after
            store(sums, row + j, load(sums, row + j) + before * after)
            left &= left - 1
        store(table, state, total)


@_compiled
def _solve(
    scores: np.ndarray,
    inputs: np.ndarray,
    starts: np.ndarray,
    counts: np.ndarray,
    groups: np.ndarray,
    weights: np.ndarray,
    table: np.ndarray,
    sums: np.ndarray,
    codes: np.ndarray,
    log_sums: np.ndarray,
    marginals: np.ndarray,
) -> None:
    """`log_sums` is NaN where it is not safe."""
    strides = np.empty(counts.shape[1], np.int64)
    for g in groups:
        size, kinds, states = _number_states(counts[g], strides, codes)
        own = inputs[starts[g] : starts[g] + size]
        for first in range(0, len(scores), WIDTH):
            used = min(WIDTH, len(scores) - first)
            _weigh(scores[first:], own, counts[g, :kinds], weights, sums)
            _forward(weights, strides[:kinds], codes[:states], table)
            for lane in range(used):
                total = table[states - 1, lane]
                log_sums[first + lane, g] = sums[0, lane] + np.log(total) if total >= _SAFE_TOTAL else np.nan
                table[states - 1, lane] = 1 / total
            for pair in range(size * kinds):
                store(sums, pair, full(0.0))
            _backward(weights, strides[:kinds], codes[:states], table, sums)
            for lane in range(used):
                for k in range(size):
                    for j in range(kinds):
                        marginals[first + lane, j, own[k]] = weights[k * kinds + j, lane] * sums[k * kinds + j, lane]


@_compiled
def _draw(
    scores: np.ndarray,
    inputs: np.ndarray,
    starts: np.ndarray,
    counts: np.ndarray,
    groups: np.ndarray,
    weights: np.ndarray,
    table: np.ndarray,
    sums: np.ndarray,
    codes: np.ndarray,
    log_sums: np.ndarray,
    uniforms: np.ndarray,
    values: np.ndarray,
) -> None:
    """Walk back from the last state. `log_sums` is NaN where a draw is not safe, and otherwise 0."""
    strides = np.empty(counts.shape[1], np.int64)
    for g in groups:
        size, kinds, states = _number_states(counts[g], strides, codes)
        for first in range(0, len(scores), WIDTH):
            _weigh(scores[first:], inputs[starts[g] : starts[g] + size], counts[g, :kinds], weights, sums)
            _forward(weights, strides[:kinds], codes[:states], table)
            for lane in range(min(WIDTH, len(scores) - first)):
                state = states - 1
                log_sums[first + lane, g] = 0.0 if table[state, lane] >= _SAFE_TOTAL else np.nan
                for k in range(size - 1, -1, -1):
                    remaining = uniforms[first + lane, starts[g] + k] * table[state, lane]
                    held = codes[state] & ((1 << _LEVEL) - 1)
                    chosen = trailing_zeros(held)
                    while held and remaining >= 0:
                        j = trailing_zeros(held)
                        term = weights[k * kinds + j, lane] * table[state - strides[j], lane]
                        chosen = j if term > 0 else chosen
                        remaining -= term
                        held &= held - 1
                    values[first + lane, starts[g] + k] = chosen
                    state -= strides[chosen]
