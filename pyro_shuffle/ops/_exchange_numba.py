"""The loops of `ops.exchange`. They have no branches, and make their own random numbers, so that they vectorise."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.extending import intrinsic

from pyro_shuffle.ops._jit import cached_njit

_compiled = cached_njit(nogil=True, error_model="numpy")
_inlined = njit(inline="always", error_model="numpy")
u32 = np.uint32
u64 = np.uint64
f32 = np.float32


@intrinsic
def _bits(context: Any, value: Any) -> Any:
    return types.int32(types.float32), lambda _, builder, __, values: builder.bitcast(values[0], ir.IntType(32))


@intrinsic
def _float(context: Any, value: Any) -> Any:
    return types.float32(types.int32), lambda _, builder, __, values: builder.bitcast(values[0], ir.FloatType())


@_inlined
def _split_mix(state: np.uint64) -> np.uint64:
    state = (state ^ (state >> u64(30))) * u64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> u64(27))) * u64(0x94D049BB133111EB)
    return state ^ (state >> u64(31))


@intrinsic
def _scramble(context: Any, word: Any) -> Any:
    """The finaliser of MurmurHash3. Numba would widen it to 64 bits, whose vector products are far slower."""

    def build(_: Any, builder: Any, __: Any, values: Any) -> Any:
        (word,) = values
        for shift, factor in (16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1):
            word = builder.mul(builder.xor(word, builder.lshr(word, word.type(shift))), word.type(factor))
        return word

    return types.uint32(types.uint32), build


@_compiled
def thresholds(key: np.uint64, out: np.ndarray) -> None:
    """Logs of uniform draws. One in sixteen is infinite instead, or pairs that cost nothing would flip in step."""
    counter = u32(key)
    high = u32(key >> u64(32))
    for n in range(len(out)):
        word = _scramble(u32(_scramble(counter) ^ high))
        counter = u32(counter + u32(1))
        # The draw is a power of 2 times a number near 1, whose logarithm is a short series.
        bits = np.int32(_bits(f32(np.int32(word >> u32(1) | u32(1)))) - np.int32(0x3F3504F3))
        near = _float(np.int32((bits & np.int32(0x7FFFFF)) + np.int32(0x3F3504F3)))
        z = (near - f32(1)) / (near + f32(1))
        series = z * (f32(2) + z * z * (f32(2 / 3) + z * z * (f32(2 / 5) + z * z * f32(2 / 7))))
        log = series + f32(np.int32((bits >> np.int32(23)) - np.int32(31))) * f32(0.6931471805599453)
        out[n] = log if u32(word & u32(15)) else f32(np.inf)


@_inlined
def _trade(array: np.ndarray, low: np.uint64, high: np.uint64, accept: bool) -> None:
    a = array[low]
    b = array[high]
    array[low], array[high] = (b if accept else a), (a if accept else b)


@_compiled
def _round(holder: np.ndarray, slope: np.ndarray, value: np.ndarray, logs: np.ndarray, gap: int) -> None:
    """Offer each position the input of the one that lies `gap` above it. An input can travel far in one round."""
    for start in range(0, len(logs), gap):
        count = min(gap, len(logs) - start)
        if count < 8:
            for n in range(start, len(logs) if gap < 8 else start + count):
                low = u64(n)
                high = u64(n + gap)
                accept = (value[high] - value[low]) * (slope[low] - slope[high]) > logs[low]
                step = u64(gap * accept)
                slope[low], slope[high] = slope[low + step], slope[high - step]
                holder[low], holder[high] = holder[low + step], holder[high - step]
            return
        for n in range(count):
            low = u64(start + n)
            high = u64(start + gap + n)
            logs[low] = (value[high] - value[low]) * (slope[low] - slope[high]) > logs[low]
        for n in range(count):
            _trade(slope, u64(start + n), u64(start + gap + n), logs[u64(start + n)] > 0)
        for n in range(count):
            _trade(holder, u64(start + n), u64(start + gap + n), logs[u64(start + n)] > 0)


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
def swap_tiles(
    before: np.ndarray,
    slopes: np.ndarray,
    weights: np.ndarray,
    gaps: np.ndarray,
    outputs: np.ndarray,
    places: np.ndarray,
    values: np.ndarray,
    tiles: np.ndarray,
    rounds: int,
    seed: int,
    after: np.ndarray,
    changed: np.ndarray,
) -> None:
    """`outputs` and `values` are by position, and `places` by output. A tile is a start, a group size and a count."""
    rows = len(outputs)
    state = u64(seed)
    has_gaps = gaps.size > 0
    holder = np.empty(rows, np.int32)
    slope = np.empty(rows)
    logs = np.empty(rows, np.float32)
    for chain in range(len(before)):
        for row in range(rows):
            place = u64(places[u64(before[chain, row])])
            holder[place], slope[place] = row, weights[chain] * slopes[chain, row]
        for index in range(len(tiles)):
            start = tiles[index, 0]
            size = tiles[index, 1]
            count = tiles[index, 2]
            end = start + size * count
            own = holder[start:end]
            held = slope[start:end]
            value = values[start:end]
            extra = np.empty((3, len(own) * has_gaps))
            for part in range(3):
                for n in range(extra.shape[1]):
                    extra[part, n] = gaps[part, chain, own[n]]
            state += u64(0x9E3779B97F4A7C15)
            scale = (_split_mix(state) >> u64(11)) * 2.0**-53
            for _ in range(rounds if size > 1 else 0):
                # Strides are log-uniform below the size, and a golden-ratio sequence spreads them over all scales.
                state = state + u64(0x9E3779B97F4A7C15)
                scale = (scale + 0.6180339887498949) % 1
                gap = count * min(int(size**scale), size - 1)
                thresholds(_split_mix(state), logs[: len(own) - gap])
                if has_gaps:
                    _round_with_gaps(own, held, value, logs[: len(own) - gap], gap, extra)
                else:
                    _round(own, held, value, logs[: len(own) - gap], gap)
        for position in range(rows):
            after[chain, u64(holder[position])] = outputs[position]
        moved = 0
        for row in range(rows):
            moved += after[chain, row] != before[chain, row]
        changed[chain] = moved / rows
