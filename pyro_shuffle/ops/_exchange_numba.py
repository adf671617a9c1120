"""The loops of `ops.exchange`. They have no branches, and make their own random numbers, so that they vectorise."""

import numpy as np

from pyro_shuffle.ops._jit import cached_njit
from pyro_shuffle.ops._lanes import WIDTH
from pyro_shuffle.ops._swap_lanes import fill_thresholds, wide_round
from pyro_shuffle.ops.swap_layout import Layout

_compiled = cached_njit(nogil=True, error_model="numpy")
u64 = np.uint64

_GOLDEN = 0.6180339887498949


@_compiled
def new_stream(seed: int) -> np.ndarray:
    """The state of the swaps' random numbers, filled by SplitMix64."""
    stream = np.empty((4, WIDTH), np.uint32)
    state = u64(seed)
    for n in range(stream.size):
        state += u64(0x9E3779B97F4A7C15)
        word = (state ^ (state >> u64(30))) * u64(0xBF58476D1CE4E5B9)
        word = (word ^ (word >> u64(27))) * u64(0x94D049BB133111EB)
        stream[n // WIDTH, n % WIDTH] = word >> u64(32)
    return stream


@_compiled
def thresholds(stream: np.ndarray, count: int) -> np.ndarray:
    """Logs of uniform draws, of which one in sixteen is infinite instead."""
    out = np.empty(count + WIDTH, np.float32)
    fill_thresholds(stream, out, count)
    return out[:count]


@_compiled
def _first_scale(stream: np.ndarray) -> float:
    """A uniform number. A golden-ratio sequence from there spreads the rounds' strides over all scales."""
    while True:
        log = thresholds(stream, 1)[0]
        if log < 0:
            return np.exp(np.float64(log))


@_compiled
def _round(holder: np.ndarray, slope: np.ndarray, value: np.ndarray, count: int, gap: int, stream: np.ndarray) -> None:
    """Offer each position the input of the one that lies `gap` above it. An input can travel far in one round."""
    if gap >= WIDTH:
        wide_round(stream, holder, slope, value, count, gap)
        return
    logs = thresholds(stream, count)
    for n in range(count):
        low = u64(n)
        high = u64(n + gap)
        step = u64(gap * ((value[high] - value[low]) * (slope[low] - slope[high]) > logs[low]))
        slope[low], slope[high] = slope[low + step], slope[high - step]
        holder[low], holder[high] = holder[low + step], holder[high - step]


@_compiled
def _round_with_gaps(
    holder: np.ndarray, slope: np.ndarray, value: np.ndarray, logs: np.ndarray, gap: int, extra: np.ndarray
) -> None:
    """A position scores `counts * (value * slope + level)`, or `counts * alone` if it holds a filler."""
    level = extra[0]
    counts = extra[1]
    alone = extra[2]
    for n in range(len(logs)):
        low = u64(n)
        high = u64(n + gap)
        gain = 0.0
        for own, other in ((low, high), (high, low)):
            old = value[own] * slope[own] + level[own]
            new = value[own] * slope[other] + level[other]
            gain += counts[own] * ((new if new == new else alone[own]) - (old if old == old else alone[own]))
        step = u64(gap * (gain > logs[n]))
        slope[low], slope[high] = slope[low + step], slope[high - step]
        level[low], level[high] = level[low + step], level[high - step]
        holder[low], holder[high] = holder[low + step], holder[high - step]


@_compiled
def swap_positions(
    holder: np.ndarray,
    slope: np.ndarray,
    values: np.ndarray,
    tiles: np.ndarray,
    rounds: int,
    noise: float,
    stream: np.ndarray,
) -> None:
    """Rounds of swaps among the inputs that `holder` gives by position. The arrays have room for WIDTH more.

    If `noise` is 0, strides are log-uniform below the group's size. Otherwise they span about that many standard
    deviations of the outputs, which suits a Normal noise of that size.
    """
    scale = _first_scale(stream)
    for index in range(len(tiles)):
        start = tiles[index, 0]
        size = tiles[index, 1]
        count = tiles[index, 2]
        for _ in range(rounds if size > 1 else 0):
            scale = (scale + _GOLDEN) % 1
            stride = size * min(noise, 0.75) * (0.15 + 0.6 * scale) + 0.5 if noise else size**scale
            gap = count * max(min(int(stride), size - 1), 1)
            _round(holder[start:], slope[start:], values[start:], size * count - gap, gap, stream)


@_compiled
def _swap_with_gaps(
    holder: np.ndarray,
    slope: np.ndarray,
    values: np.ndarray,
    tiles: np.ndarray,
    rounds: int,
    gaps: np.ndarray,
    stream: np.ndarray,
) -> None:
    scale = _first_scale(stream)
    for index in range(len(tiles)):
        start = tiles[index, 0]
        size = tiles[index, 1]
        count = tiles[index, 2]
        extra = np.empty((3, size * count))
        for part in range(3):
            for n in range(size * count):
                extra[part, n] = gaps[part, holder[start + n]]
        for _ in range(rounds if size > 1 else 0):
            scale = (scale + _GOLDEN) % 1
            gap = count * min(int(size**scale), size - 1)
            logs = thresholds(stream, size * count - gap)
            _round_with_gaps(holder[start:], slope[start:], values[start:], logs, gap, extra)


@_compiled
def write_matching(holder: np.ndarray, outputs: np.ndarray, before: np.ndarray, after: np.ndarray) -> float:
    """Fill `after` from each position's input. Gives the share that differs from `before`."""
    for position in range(len(outputs)):
        after[u64(holder[position])] = outputs[position]
    moved = 0
    for row in range(len(outputs)):
        moved += after[row] != before[row]
    return moved / len(outputs)


@_compiled
def swap_tiles(
    before: np.ndarray,
    slopes: np.ndarray,
    gaps: np.ndarray | None,
    layout: Layout,
    rounds: int,
    seed: int,
    after: np.ndarray,
    changed: np.ndarray,
) -> None:
    outputs, places, values, tiles, _ = layout
    stream = new_stream(seed)
    holder = np.empty(len(values), np.int32)
    slope = np.zeros(len(values))
    for chain in range(len(before)):
        for row in range(len(outputs)):
            place = u64(places[u64(before[chain, row])])
            holder[place] = row
            slope[place] = slopes[chain, row]
        if gaps is None:
            swap_positions(holder, slope, values, tiles, rounds, 0.0, stream)
        else:
            _swap_with_gaps(holder, slope, values, tiles, rounds, gaps[:, chain], stream)
        changed[chain] = write_matching(holder, outputs, before[chain], after[chain])
