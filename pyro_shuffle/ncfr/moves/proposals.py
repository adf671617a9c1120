"""Draws and densities that the proposals of whole factors share. The densities leave out their powers of 2π."""

from __future__ import annotations

import torch
from torch import Generator, Tensor

from pyro_shuffle.ncfr.weight_prior import WeightPrior


def log_normal(values: Tensor, variance: Tensor) -> Tensor:
    """The log density of independent centred Normal `values`, summed over the last dimension."""
    return -(values.square() / variance + variance.log()).sum(-1) / 2


def log_aimed(values: Tensor, dots: Tensor, lengths: Tensor, width: Tensor) -> Tensor:
    """The log density of `values` (B, n) under `Normal(0, width² I + aim aimᵀ)`, for each of several aims or widths.

    That is the distribution of `width * noise + t * aim`, with t standard Normal. `dots` holds the products of the
    values with the aims, and `lengths` the aims' squared lengths.
    """
    variance = width.square()
    squares = (values.square().sum(1, keepdim=True) - dots.square() / (variance + lengths)) / variance
    return -(squares + values.shape[1] * variance.log() + torch.log1p(lengths / variance)) / 2


def with_second(weights: Tensor, chains: Tensor, value: Tensor) -> Tensor:
    """Two slots' `weights` (B, 2, n), with `value` in the second for the `chains` (B,) that are marked."""
    first, second = weights.unbind(1)
    return torch.stack([first, torch.where(chains[:, None], value, second)], 1)


def with_second_from_prior(weights: Tensor, chains: Tensor, prior: WeightPrior, generator: Generator) -> Tensor:
    """The same, with a draw from the prior, which is what an emptied slot must hold."""
    return with_second(weights, chains, prior.draw(weights[:, 1], generator))
