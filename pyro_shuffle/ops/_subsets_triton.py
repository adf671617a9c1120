"""The subset recursion for CUDA, in log space, with one launch for each row of the matrix.

Layer n holds the sets of n columns, and a program takes a tile of its sets and of the groups. No launch reads
what it writes and there are no atomics, so threads need no synchronising and results repeat. Nothing waits for
the host. Each kernel is compiled once, whatever K and the number of groups.

Arrays are (2^K, G), by bit set. ``table[S]`` is the log permanent of the first ``|S|`` rows on the columns in S.
Its largest term is ``top[S]``, and its terms sum to ``total[S] exp(top[S])``; an unreachable S has 0 and 1 there.
"""

import functools
import math

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor as T

_MAX_CELLS = 2**24  # in each of a chunk's four float64 arrays; offsets into them are 32-bit
# How many of each one program takes
_SETS = tl.constexpr(8)
_GROUPS = tl.constexpr(32)
_DRAWS = tl.constexpr(128)
_OPTIONS = {"enable_fp_fusion": True}  # some versions warn unless told

_kernel = triton.jit(do_not_specialize=range(10))


@triton.jit
def _tile(sets: T, count: T, groups: T) -> tuple:
    """This program's bit sets (sets, 1) and groups (1, groups), and which of their pairs exist."""
    i = tl.program_id(1) * _SETS + tl.arange(0, _SETS)[:, None]
    g = tl.program_id(0) * _GROUPS + tl.arange(0, _GROUPS)[None, :]
    return tl.load(sets + i, i < count, 0), g, (i < count) & (g < groups)


@triton.jit
def _term(row: T, table: T, parent: T, b: T, g: T, groups: T, edge: T) -> T:
    """The log weight of giving the columns ``parent`` to the earlier rows, and ``b`` to this one."""
    term = tl.load(table + parent * groups + g, edge, 0.0) + tl.load(row + b * groups + g, g < groups, 0.0)
    return tl.where(edge, term, -math.inf)


@_kernel
def _forward_layer(row: T, table: T, top: T, total: T, sets: T, count: T, size: T, groups: T) -> None:
    subset, g, inside = _tile(sets, count, groups)
    largest = tl.full((_SETS, _GROUPS), -math.inf, tl.float64)
    for b in range(size):
        edge = inside & ((subset >> b) & 1 == 1)
        largest = tl.maximum(largest, _term(row, table, subset ^ (1 << b), b, g, groups, edge))
    largest = tl.where(largest == -math.inf, 0.0, largest)
    summed = tl.full((_SETS, _GROUPS), 0.0, tl.float64)
    for b in range(size):
        edge = inside & ((subset >> b) & 1 == 1)
        summed += tl.exp(_term(row, table, subset ^ (1 << b), b, g, groups, edge) - largest)
    at = subset * groups + g
    tl.store(table + at, largest + tl.log(summed), inside)
    tl.store(top + at, largest, inside)
    tl.store(total + at, tl.where(summed == 0.0, 1.0, summed), inside)


@_kernel
def _backward_layer(
    row: T, table: T, top: T, total: T, flow: T, parts: T, sets: T, count: T, size: T, groups: T
) -> None:
    """``flow[S]`` is the probability that the first rows take S, over ``total[S]``.

    ``parts`` (tiles, K, G) gets each tile's share of the row's marginals.
    """
    subset, g, inside = _tile(sets, count, groups)
    mass = tl.full((_SETS, _GROUPS), 0.0, tl.float64)
    for b in range(size):
        edge = inside & ((subset >> b) & 1 == 0)
        child = (subset | (1 << b)) * groups + g
        weight = tl.exp(_term(row, table, subset, b, g, groups, edge) - tl.load(top + child, edge, 0.0))
        probability = weight * tl.load(flow + child, edge, 0.0)
        mass += probability
        tl.store(parts + (tl.program_id(1) * size + b) * groups + g, tl.sum(probability, 0)[None, :], g < groups)
    at = subset * groups + g
    tl.store(flow + at, mass / tl.load(total + at, inside, 1.0), inside)


@_kernel
def _walk_back(rows: T, table: T, top: T, total: T, uniforms: T, draws: T, count: T, size: T, groups: T) -> None:
    i = tl.program_id(0).to(tl.int64) * _DRAWS + tl.arange(0, _DRAWS)
    g = i % groups
    inside = i < count
    subset = tl.full((_DRAWS,), 0, tl.int32) + (1 << size) - 1
    feasible = tl.load(table + subset * groups + g) > -math.inf
    for step in range(size):
        a = size - 1 - step
        largest = tl.load(top + subset * groups + g, feasible, 0.0)
        remaining = tl.load(uniforms + i * size + a, inside, 0.0) * tl.load(total + subset * groups + g, feasible, 0.0)
        chosen = tl.full((_DRAWS,), 0, tl.int32) + a
        for b in range(size):
            edge = feasible & ((subset >> b) & 1 == 1)
            weight = tl.exp(_term(rows + a * size * groups, table, subset ^ (1 << b), b, g, groups, edge) - largest)
            chosen = tl.where((weight > 0.0) & (remaining >= 0.0), b, chosen)
            remaining -= weight
        tl.store(draws + i * size + a, chosen.to(tl.int64), inside)
        subset ^= 1 << chosen


@functools.cache
def _layers(size: int, device: torch.device) -> list[Tensor]:
    """The bit sets with 0, 1, ..., K members."""
    members = np.zeros(1, dtype=np.uint8)
    for _ in range(size):
        members = np.concatenate([members, members + 1])
    return [torch.from_numpy(np.flatnonzero(members == n)).int().to(device) for n in range(size + 1)]


def _grid(sets: Tensor, groups: int) -> tuple[int, int]:
    return triton.cdiv(groups, _GROUPS.value), triton.cdiv(len(sets), _SETS.value)


def _forward(logits: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The logits as (K, K, G), ``table``, ``top`` and ``total``."""
    groups, size, _ = logits.shape
    rows = logits.permute(1, 2, 0).contiguous()
    table, top, total = (logits.new_empty(2**size, groups) for _ in range(3))
    table[0].fill_(0.0)
    total[0].fill_(1.0)
    for row, sets in zip(rows, _layers(size, logits.device)[1:], strict=True):
        _forward_layer[_grid(sets, groups)](row, table, top, total, sets, len(sets), size, groups, **_OPTIONS)
    return rows, table, top, total


def _chunks(logits: Tensor) -> list[slice]:
    step = _MAX_CELLS >> logits.shape[-1]
    return [slice(start, start + step) for start in range(0, len(logits), step)]


def _solve(logits: Tensor) -> tuple[Tensor, Tensor]:
    groups, size, _ = logits.shape
    rows, table, top, total = _forward(logits)
    flow = torch.empty_like(table)
    marginals = torch.empty_like(rows)
    torch.reciprocal(total[-1], out=flow[-1])
    for a in reversed(range(size)):
        sets = _layers(size, logits.device)[a]
        grid = _grid(sets, groups)
        parts = logits.new_empty(grid[1], size, groups)
        _backward_layer[grid](rows[a], table, top, total, flow, parts, sets, len(sets), size, groups, **_OPTIONS)
        torch.sum(parts, 0, out=marginals[a])
    return table[-1], marginals.permute(2, 0, 1)


def log_permanent_and_marginals(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Float64 (G, K, K) to (G,) and (G, K, K)."""
    log_z = logits.new_empty(len(logits))
    marginals = logits.new_empty(logits.shape)
    with torch.cuda.device_of(logits):
        for chunk in _chunks(logits):
            log_z[chunk], marginals[chunk] = _solve(logits[chunk])
    return log_z, marginals


def sample_matchings(logits: Tensor, uniforms: Tensor) -> Tensor:
    """Float64 (G, K, K) and uniforms (S, G, K) to matchings (S, G, K)."""
    draws = uniforms.new_empty(uniforms.shape, dtype=torch.long)
    with torch.cuda.device_of(logits):
        for chunk in _chunks(logits) if len(uniforms) else ():
            part = uniforms[:, chunk].contiguous()
            samples, groups, size = part.shape
            found = torch.empty_like(part, dtype=torch.long)
            grid = (triton.cdiv(samples * groups, _DRAWS.value),)
            _walk_back[grid](*_forward(logits[chunk]), part, found, samples * groups, size, groups, **_OPTIONS)
            draws[:, chunk] = found
    return draws
