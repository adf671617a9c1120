"""Swaps of shuffled output rows, each of which takes its factors with it."""

from __future__ import annotations

import torch
from torch import Generator, Tensor

from pyro_shuffle.infer.factors.parameters import Parameters
from pyro_shuffle.infer.factors.reader import Reader
from pyro_shuffle.ops.groups import invert
from pyro_shuffle.ops.swaps import pairings, swap, swap_noise


def rematch(model: Reader, at: Parameters, matching: Tensor, generator: Generator) -> Tensor:
    """New matchings (B, N). `at.factors` move to their outputs' new inputs.

    With the factors left beside the inputs, no swap would ever be accepted: many outputs pin them down.
    """
    groups, held = model.target.data._groups, invert(matching)
    factors = at.factors.gather(2, held[:, None].expand_as(at.factors))
    weights = (factors != 0) / at.factor_variance[..., None]
    precisions = at.sigma.square().reciprocal()[..., None] * (1 if model.missing is None else ~model.missing)
    means, linear = at.factor_means(model.x), at.linear_part(model.x)
    # A pair's log density is the product of a vector for the output and one for the input, up to a constant.
    outputs = [factors * weights, -weights / 2, (model.y - at.loadings.mT @ factors) * precisions]
    inputs = [means, means.square(), linear]
    if model.missing is not None:
        outputs, inputs = [*outputs, -precisions / 2], [*inputs, linear.square()]
    left, right = (torch.cat(parts, 1).mT.contiguous() for parts in (outputs, inputs))
    chains = torch.arange(len(matching), device=matching.device)[:, None]

    rounds = min(groups.largest, 16)
    pairing, uniforms = swap_noise(groups, len(matching), rounds, left.dtype, generator)
    partners = pairings(groups, pairing)[:, None].expand(-1, len(matching), -1)
    moved = swap(
        lambda table: torch.linalg.vecdot(left[chains, table], right), matching, partners, uniforms.transpose(0, 1)
    )
    at.factors = factors.gather(2, moved[:, None].expand_as(factors))
    return moved
