"""The prior of the factors' weights in standard units, as the moves need it."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Generator, Tensor

from pyro_shuffle.distributions.simple import SPIKE, slab_and_spike
from pyro_shuffle.ops.noise import normal, uniform


class WeightPrior(NamedTuple):
    """Centred Normal weights, or with a `share` those of `SparseNormal`. Both fields broadcast with the weights.

    Which weights are in the spike is summed out, so a move of whole factors is free to propose any.
    """

    variance: Tensor
    share: Tensor | None = None

    def of_slot(self, slot: int) -> WeightPrior:
        """For weights (B, n), from that for (B, W, n)."""
        return WeightPrior(self.variance[:, slot], None if self.share is None else self.share[:, 0])

    def log_prob(self, weights: Tensor) -> Tensor:
        """Weight by weight, without its power of 2π."""
        squares = weights.square() / self.variance
        shape = -squares / 2 if self.share is None else torch.logaddexp(*slab_and_spike(squares, self.share))
        return shape - self.variance.log() / 2

    def scaled(self, noise: Tensor, generator: Generator) -> Tensor:
        """Draws, from standard Normal `noise`."""
        if self.share is not None:
            noise = torch.where(uniform(noise, generator) < self.share, noise, SPIKE * noise)
        return self.variance.sqrt() * noise

    def draw(self, like: Tensor, generator: Generator) -> Tensor:
        return self.scaled(normal(like, generator), generator)

    def draw_variances(self, weights: Tensor, generator: Generator) -> Tensor:
        """Each weight's own, by a draw of whether it is in the spike. Given those the prior is Normal."""
        if self.share is None:
            return self.variance.expand_as(weights)
        slab, spike = slab_and_spike(weights.square() / self.variance, self.share)
        return torch.where(uniform(weights, generator) < (slab - spike).sigmoid(), 1.0, SPIKE**2) * self.variance
