"""Metropolis swaps on disjoint pairs of outputs, for all groups at once."""

from collections.abc import Callable

import torch
from torch import Tensor

from pyro_shuffle.ops.groups import Groups, invert

IMPOSSIBLE = -1e12  # stands for -inf, so that a chain can leave a matching of probability zero


def swap_noise(
    groups: Groups, chains: int, rounds: int, dtype: torch.dtype, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """The uniforms that `swap` needs: (rounds, 2) for the pairings, (chains, rounds, N) for acceptance."""
    options: dict = {"dtype": dtype, "device": groups.sizes.device, "generator": generator}
    return torch.rand(rounds, 2, **options), torch.rand(chains, rounds, groups.rows, **options)


def pairings(groups: Groups, uniforms: Tensor) -> Tensor:
    """(rounds, N): each output's partner in its group, or itself. They do not depend on any matching.

    Partners lie a fixed stride apart in sorted order. The stride is log-uniform below the group's size, so
    that near swaps, which are accepted, mix with far ones, which travel.
    """
    sizes = groups.sizes[groups.of_position]
    ranks = groups.ranks
    stride = (sizes.to(uniforms.dtype).log() * uniforms[:, :1]).exp().floor()
    run = ((ranks + (2 * stride * uniforms[:, 1:]).floor()) / stride).floor().long()
    step = stride.long() * (1 - 2 * (run & 1))
    step = step * ((ranks + step >= 0) & (ranks + step < sizes))
    return groups.outputs[step + torch.arange(groups.rows, device=step.device)][:, invert(groups.outputs)]


def swap(score: Callable[[Tensor], Tensor], matching: Tensor, partners: Tensor, uniforms: Tensor) -> Tensor:
    """Move a matching by one round of swaps for each row of `partners` and of `uniforms`.

    `score(matching)` gives each input's log-likelihood, and the moves leave `exp(score.sum())` invariant.
    """
    current = score(matching).clamp(min=IMPOSSIBLE)
    for partner, threshold in zip(partners, uniforms.log(), strict=True):
        proposal = partner.gather(-1, matching)
        proposed = score(proposal).clamp(min=IMPOSSIBLE)
        gain = current.scatter(-1, matching, proposed - current)  # by output
        # Inputs i and k trade outputs a and b, so the log ratio is s(i, b) + s(k, a) - s(i, a) - s(k, b).
        # The two outputs of a pair must share one threshold; the lower-numbered one supplies it.
        accept = (proposed - current + gain.gather(-1, proposal)) > threshold.gather(-1, matching.minimum(proposal))
        matching = torch.where(accept, proposal, matching)
        current = torch.where(accept, proposed, current)
    return matching
