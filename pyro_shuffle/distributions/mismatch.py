"""Pairs that may be false: wrong links, and outputs of people who are not among the inputs."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from pyro.distributions import TorchDistribution, constraints
from torch import Tensor
from torch.distributions import Distribution
from torch.nn.functional import logsigmoid

from pyro_shuffle.data import Data
from pyro_shuffle.distributions.phantoms import Haunted


class Mismatched(TorchDistribution):
    """Each input's output comes from `fn`, or with log odds `logits` from the outputs at large.

    Only `pair_log_prob` can score it, since that background density is known at the data's outputs alone. Its `mean` is
    that of `fn`, which is what a true pair would give.
    """

    arg_constraints: dict[str, Any] = {}

    def __init__(self, fn: Distribution, logits: Tensor, data: Data) -> None:
        assert data._mismatch is not None
        self.fn, self.logits, self._data, self._doubtful = fn, logits, data, data._mismatch.doubtful
        super().__init__(
            torch.Size(np.broadcast_shapes(fn.batch_shape, logits.shape)), fn.event_shape, validate_args=False
        )

    def expand(self, batch_shape: tuple[int, ...], _instance: Any = None) -> Mismatched:
        return Mismatched(self.fn.expand(torch.Size(batch_shape)), self.logits, self._data)

    @constraints.dependent_property
    def support(self) -> constraints.Constraint:
        return self.fn.support

    @property
    def mean(self) -> Tensor:
        return self.fn.mean

    def weigh(self, own: Tensor, background: Tensor) -> tuple[Tensor, Tensor]:
        """The log densities of being a true pair and a false one, given each output's under `fn` and at large."""
        right = torch.where(self._doubtful, logsigmoid(-self.logits), 0.0)
        return right + own, torch.where(self._doubtful, logsigmoid(self.logits), -torch.inf) + background

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        draws, outputs = self.fn.expand(self.batch_shape).sample(torch.Size(sample_shape)), self._data._outputs
        assert outputs is not None
        shape, device = (*sample_shape, *self.batch_shape), draws.device
        wrong = self._doubtful & (torch.rand(shape, device=device) < self.logits.sigmoid())
        pool = outputs.values
        if outputs.observed is not None:
            seen = outputs.observed.reshape(len(pool), -1)
            pool = pool[seen.sum(1) == seen.sum(1).max()]
        others = pool[torch.randint(len(pool), shape, device=device)].to(draws.dtype)
        return torch.where(wrong[..., None] if self.event_shape else wrong, others, draws)


def of_true_pairs(fn: Distribution) -> Distribution:
    return fn.fn if isinstance(fn, Mismatched | Haunted) else fn
