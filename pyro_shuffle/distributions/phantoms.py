"""False pairs in a model with a latent layer: the output of one comes from a *phantom*, an input drawn from the table.

Such a model fits an output well at any input, so a fixed background density could not compete with it.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from pyro.distributions import TorchDistribution, constraints
from torch import Tensor
from torch.distributions import Distribution
from torch.nn.functional import logsigmoid

NO_PHANTOM = -1  # the value of a true pair


class Phantoms(TorchDistribution):
    """For each row, `NO_PHANTOM`, which is its `mean`; or with log odds `logits` (N,), one of `count` inputs."""

    arg_constraints: dict[str, Any] = {}

    def __init__(self, logits: Tensor, count: int) -> None:
        self.logits = logits
        self.count = count
        super().__init__(logits.shape[:-1], logits.shape[-1:], validate_args=False)

    @constraints.dependent_property(is_discrete=True, event_dim=1)
    def support(self) -> constraints.Constraint:
        return constraints.independent(constraints.integer_interval(NO_PHANTOM, self.count - 1), 1)

    @property
    def mean(self) -> Tensor:
        return torch.full(self.shape(), NO_PHANTOM, device=self.logits.device)

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        shape = self.shape(torch.Size(sample_shape))
        device = self.logits.device
        wrong = torch.rand(shape, device=device) < self.logits.sigmoid()
        return torch.where(wrong, torch.randint(self.count, shape, device=device), NO_PHANTOM)

    def log_prob(self, value: Tensor) -> Tensor:
        wrong = value != NO_PHANTOM
        return (logsigmoid(torch.where(wrong, self.logits, -self.logits)) - wrong * math.log(self.count)).sum(-1)


class PhantomOutputs(TorchDistribution):
    """`fn`, in a model that has given each false pair and filler row a phantom. `right` marks the true pairs."""

    arg_constraints: dict[str, Any] = {}

    def __init__(self, fn: Distribution, right: Tensor) -> None:
        self.fn = fn
        self.right = right
        super().__init__(fn.batch_shape, fn.event_shape, validate_args=False)

    def expand(self, batch_shape: tuple[int, ...], _instance: Any = None) -> PhantomOutputs:
        return PhantomOutputs(self.fn.expand(torch.Size(batch_shape)), self.right)

    @constraints.dependent_property
    def support(self) -> constraints.Constraint:
        return self.fn.support

    @property
    def mean(self) -> Tensor:
        return self.fn.mean

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        return self.fn.sample(torch.Size(sample_shape))
