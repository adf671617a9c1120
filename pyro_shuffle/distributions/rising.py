"""A prior on a vector, restricted to vectors that rise."""

from __future__ import annotations

import math
from typing import Any

import torch
from pyro.distributions import TorchDistribution, constraints
from torch import Tensor
from torch.distributions import Distribution, Transform, biject_to, transform_to


class _RisingNear(constraints.Constraint):
    """All rising vectors. The sampler's coordinates are 0 at `typical`."""

    event_dim = 1

    def __init__(self, typical: Tensor) -> None:
        self.typical = typical

    def check(self, value: Tensor) -> Tensor:
        return (value.diff() > 0).all(-1)


class _FromGaps(Transform):
    """The first number moves the first entry of `typical`, and each other is the log of a factor on a gap."""

    domain = constraints.real_vector
    codomain = constraints.ordered_vector
    bijective = True

    def __init__(self, support: _RisingNear) -> None:
        super().__init__()
        self._first = support.typical[..., :1]
        self._gaps = support.typical[..., 1:] - support.typical[..., :-1]

    def _call(self, x: Tensor) -> Tensor:
        return torch.cat([self._first + x[..., :1], self._gaps * x[..., 1:].exp()], -1).cumsum(-1)

    def _inverse(self, y: Tensor) -> Tensor:
        return torch.cat([y[..., :1] - self._first, (y.diff() / self._gaps).log()], -1)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return (x[..., 1:] + self._gaps.log()).sum(-1)


biject_to.register(_RisingNear, _FromGaps)
transform_to.register(_RisingNear, _FromGaps)


class Rising(TorchDistribution):
    """The distribution `base` of a vector, given that it rises. `typical` is such a vector, near which to start.

    If the entries of `base` differ in distribution, the density lacks its constant and the draws are only sorted ones.
    """

    arg_constraints: dict[str, Any] = {}

    def __init__(self, base: Distribution, typical: Tensor) -> None:
        self._base = base
        self._typical = typical
        super().__init__(base.batch_shape, base.event_shape, validate_args=False)

    def expand(self, batch_shape: tuple[int, ...], _instance: Any = None) -> Rising:
        return Rising(self._base.expand(torch.Size(batch_shape)), self._typical)

    @constraints.dependent_property
    def support(self) -> constraints.Constraint:
        return _RisingNear(self._typical)

    def log_prob(self, value: Tensor) -> Tensor:
        return self._base.log_prob(value) + math.lgamma(self.event_shape[0] + 1)

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        return self._base.sample(torch.Size(sample_shape)).sort(-1).values
