"""All the rounds of `ops.tiled_swaps` in one launch.

A program takes one tile of one chain. It has a lane for each position, which knows that position's output and holds
an input. Lanes trade through `tl.gather` alone, and memory is written once, at the end, so there is nothing to race.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor as T

from pyro_shuffle.ops.swaps import IMPOSSIBLE

_IMPOSSIBLE = tl.constexpr(IMPOSSIBLE)


@triton.jit
def _score(scores: T, holder: T, offset: T, value: T, inside: T, BY_TABLE: tl.constexpr) -> T:
    score = tl.load(scores + offset + holder, inside, 0.0)
    return tl.where(score < _IMPOSSIBLE, _IMPOSSIBLE, score) if BY_TABLE else score * value


@triton.jit(do_not_specialize=["tiles", "rows", "width", "rounds"])
def _swap_rounds(
    scores: T,
    values: T,
    holders: T,
    pairing: T,
    uniforms: T,
    moved: T,
    bounds: T,
    outputs: T,
    ranks: T,
    sizes: T,
    tiles: T,
    rows: T,
    width: T,
    rounds: T,
    LANES: tl.constexpr,
    BY_TABLE: tl.constexpr,
) -> None:
    chain = (tl.program_id(0) // tiles).to(tl.int64)
    tile = tl.program_id(0) % tiles
    first = tl.load(bounds + tile)
    lane = tl.arange(0, LANES)
    position = first + lane
    inside = position < tl.load(bounds + tile + 1)
    output = tl.load(outputs + position, inside, 0)
    rank = tl.load(ranks + position, inside, 0)
    size = tl.load(sizes + position, inside, 1)  # a spare lane is a group of one
    holder = tl.load(holders + chain * rows + output, inside, 0).to(tl.int32)
    value = tl.load(values + output, inside, 0.0)
    offset = (chain * width + rank) * rows if BY_TABLE else chain * rows
    current = _score(scores, holder, offset, value, inside, BY_TABLE)

    for turn in range(rounds):
        # The partners are those of `ops.swaps.pairings`.
        scale = tl.load(pairing + 2 * turn)
        length = tl.maximum(tl.floor(tl.exp(tl.log(size.to(scale.dtype)) * scale)), 1.0)
        shift = tl.floor(2 * length * tl.load(pairing + 2 * turn + 1)).to(tl.int32)
        stride = length.to(tl.int32)
        step = tl.where(((rank + shift) // stride) % 2 == 0, stride, -stride)
        partner = lane + tl.where((rank + step >= 0) & (rank + step < size), step, 0)

        offered = tl.gather(holder, partner, 0)
        proposed = _score(scores, offered, offset, value, inside, BY_TABLE)
        gain = proposed - current
        threshold = tl.log(tl.load(uniforms + (chain * rounds + turn) * rows + position, inside, 1.0))
        is_likely = (gain + tl.gather(gain, partner, 0) > threshold).to(tl.int32)
        accept = tl.gather(is_likely, tl.minimum(lane, partner), 0) == 1  # the lower lane decides for both
        holder = tl.where(accept, offered, holder)
        current = tl.where(accept, proposed, current)
    tl.store(moved + chain * rows + holder, output.to(tl.int64), inside)


def _options(lanes: int) -> dict[str, int]:
    """With no fused multiply and add, it rounds as the reference does."""
    return {"num_warps": max(lanes // 256, 4), "enable_fp_fusion": False}


def swap_rounds(
    scores: Tensor,
    values: Tensor,
    holders: Tensor,
    pairing: Tensor,
    uniforms: Tensor,
    layout: tuple[Tensor, ...],
    lanes: int,
) -> Tensor:
    """The new matchings. All the tensors are contiguous, and `layout` is the bounds, outputs, ranks and sizes."""
    chains, rounds, rows = uniforms.shape
    tiles = len(layout[0]) - 1
    moved = torch.empty_like(holders)
    with torch.cuda.device_of(scores):
        _swap_rounds[(chains * tiles,)](
            *(scores, values, holders, pairing, uniforms, moved, *layout),
            *(tiles, rows, scores.shape[1], rounds),
            LANES=lanes,
            BY_TABLE=scores.dim() == 3,
            **_options(lanes),
        )
    return moved
