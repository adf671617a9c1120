"""Small variations on torch's distributions, which the factor model's priors need."""

from __future__ import annotations

import math
from typing import Any

import pyro.distributions as dist
import torch
from pyro.distributions import constraints
from torch import Tensor

from pyro_shuffle.ops.noise import normal, uniform

SPIKE = 1 / 30  # the deviation of a sparse weight that is off, against that of one that is on


class BatchableNormal(dist.Normal):
    def rsample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        # torch fills a tensor in place, which cannot be batched over posterior draws.
        return self.loc + self.scale * normal(self.loc, None, *self._extended_shape(sample_shape))


class AboveFloor(dist.TransformedDistribution):
    """`floor` plus a gamma draw whose mean is `size`. With the default `shape` that is exponential."""

    def __init__(self, floor: Tensor, size: Tensor, shape: float = 1.0) -> None:
        self.gamma_shape = shape
        self.floor, self.size = torch.broadcast_tensors(floor, size)
        height = dist.Gamma(torch.full_like(self.size, shape), shape / self.size)
        super().__init__(height, [dist.transforms.AffineTransform(self.floor, 1.0)])

    def expand(self, batch_shape: tuple[int, ...], _instance: Any = None) -> AboveFloor:
        return AboveFloor(self.floor.expand(batch_shape), self.size, self.gamma_shape)

    @constraints.dependent_property(is_discrete=False, event_dim=0)
    def support(self) -> constraints.Constraint:
        return constraints.greater_than(self.floor)


def slab_and_spike(squares: Tensor, share: Tensor) -> tuple[Tensor, Tensor]:
    """The logs of the two terms of a `SparseNormal` of scale 1, times √(2π), at values that have these squares."""
    return share.log() - squares / 2, torch.log1p(-share) - squares / (2 * SPIKE**2) - math.log(SPIKE)


class SparseNormal(dist.TorchDistribution):
    """Normal(0, `scale`) with the chance `share`, and otherwise `SPIKE` times as wide."""

    arg_constraints: dict[str, Any] = {}
    support = constraints.real

    def __init__(self, share: Tensor, scale: Tensor) -> None:
        self.share, self.scale = torch.broadcast_tensors(share, scale)
        super().__init__(self.scale.shape, validate_args=False)

    def expand(self, batch_shape: tuple[int, ...], _instance: Any = None) -> SparseNormal:
        return SparseNormal(self.share, self.scale.expand(batch_shape))

    @property
    def mean(self) -> Tensor:
        return torch.zeros_like(self.scale)

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        scale = self.scale.expand(self._extended_shape(sample_shape))
        return torch.where(uniform(scale, None) < self.share, scale, SPIKE * scale) * normal(scale, None)

    def log_prob(self, value: Tensor) -> Tensor:
        terms = slab_and_spike((value / self.scale).square(), self.share)
        return torch.logaddexp(*terms) - self.scale.log() - math.log(2 * math.pi) / 2
