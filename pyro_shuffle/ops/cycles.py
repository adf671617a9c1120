"""A move of a matching along cycles of any length, which is always accepted."""

from __future__ import annotations

import torch
from torch import Generator, Tensor

from pyro_shuffle.ops.groups import invert
from pyro_shuffle.ops.noise import uniform

_LOWEST = -60.0  # log weight below an output's best, at which it is taken as 0; an underflow is slow


def flip_cycles(logits: Tensor, rounds: int, generator: Generator) -> Tensor:
    """Each input's output (..., K) after so many moves from the identity. They keep `p(π) ∝ Π exp(logits[i, π(i)])`.

    Each output draws a wish among the inputs by its column of `logits` (..., K, K), whatever the matching.
    Following each output to the one that holds its wish ends in cycles, and on those every output takes its wish.
    Exchanging wishes and inputs along the cycles keeps their joint density, and undoes itself, so no move is refused.
    """
    size = logits.shape[-1]
    shifted = (logits - logits.amax(-2, keepdim=True)).mT
    weights = shifted.clamp(min=_LOWEST).exp_().mul_(shifted > _LOWEST)
    cumulative = weights.cumsum(-1).contiguous()
    levels = uniform(cumulative, generator, *logits.shape[:-1], rounds) * cumulative[..., -1:]
    wishes = torch.searchsorted(cumulative, levels, right=True)
    holders = torch.arange(size, device=logits.device).expand(logits.shape[:-1])
    for wish in wishes.clamp(max=size - 1).unbind(-1):
        ends = invert(holders).gather(-1, wish)
        for _ in range((size - 1).bit_length()):  # after K steps every path is on its cycle
            ends = ends.gather(-1, ends)
        is_on_cycle = torch.zeros_like(wish, dtype=torch.bool).scatter(-1, ends, True)
        holders = torch.where(is_on_cycle, wish, holders)
    return invert(holders)
