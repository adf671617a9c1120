"""Pairs that may be false: wrong links, and outputs of people who are not among the inputs."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from pyro.distributions import TorchDistribution, constraints
from torch import Tensor
from torch.distributions import Distribution
from torch.nn.functional import logsigmoid

from pyro_shuffle.data.rows import Rows
from pyro_shuffle.distributions.phantoms import PhantomOutputs


class Mismatched(TorchDistribution):
    """Each input's output comes from `fn`, or with log odds `logits` from the outputs at large.

    A share `locality` of the false pairs have outputs like those of their own group.

    Only `pair_log_prob` can score it, since that background density is known at the data's outputs alone. Its `mean` is
    that of `fn`, which is what a true pair would give.
    """

    arg_constraints: dict[str, Any] = {}

    def __init__(self, fn: Distribution, logits: Tensor, rows: Rows, locality: Tensor | None = None) -> None:
        assert rows.mismatch is not None
        self.locality, self._blocks = locality, rows.mismatch.blocks
        self.fn, self.logits, self._rows, self._doubtful = fn, logits, rows, rows.mismatch.doubtful
        super().__init__(
            torch.Size(np.broadcast_shapes(fn.batch_shape, logits.shape)), fn.event_shape, validate_args=False
        )

    def expand(self, batch_shape: tuple[int, ...], _instance: Any = None) -> Mismatched:
        return Mismatched(self.fn.expand(torch.Size(batch_shape)), self.logits, self._rows, self.locality)

    @constraints.dependent_property
    def support(self) -> constraints.Constraint:
        return self.fn.support

    @property
    def mean(self) -> Tensor:
        return self.fn.mean

    def background(self, table: Tensor) -> Tensor:
        """The log density of the outputs `table` if they have no partner."""
        rows, outputs = self._rows, self._rows.outputs
        assert outputs is not None and outputs.background is not None
        pooled = rows.cast(outputs.background)[table]
        if self.locality is None or outputs.local is None:
            return pooled
        return pooled + (1 - self.locality + self.locality * rows.cast(outputs.local).clamp(-60, 60).exp()[table]).log()

    def weigh(self, own: Tensor, background: Tensor) -> tuple[Tensor, Tensor]:
        """The log densities of being a true pair and a false one, given each output's under `fn` and at large."""
        if self._rows.real is not None:
            own = torch.where(self._rows.real, own, background)
        right = torch.where(self._doubtful, logsigmoid(-self.logits), 0.0)
        return right + own, torch.where(self._doubtful, logsigmoid(self.logits), -torch.inf) + background

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        draws, outputs = self.fn.expand(self.batch_shape).sample(torch.Size(sample_shape)), self._rows.outputs
        assert outputs is not None
        shape, device = (*sample_shape, *self.batch_shape), draws.device
        wrong = self._doubtful & (torch.rand(shape, device=device) < self.logits.sigmoid())
        pool = outputs.values
        if outputs.observed is not None:
            seen = outputs.observed.reshape(len(pool), -1)
            pool = pool[seen.sum(1) == seen.sum(1).max()]
        others = pool[torch.randint(len(pool), shape, device=device)].to(draws.dtype)
        if self.locality is not None and self._rows.group_codes is not None:  # another input of the group stands in
            codes = self._rows.group_codes if self._blocks is None else self._blocks
            near = torch.rand(shape, device=device) < self.locality
            fresh = self.fn.expand(self.batch_shape).sample(torch.Size(sample_shape))
            fresh = fresh.index_select(-1 - len(self.event_shape), _next_in_group(codes))
            others = torch.where(near[..., None] if self.event_shape else near, fresh, others)
        return torch.where(wrong[..., None] if self.event_shape else wrong, others, draws)


def _next_in_group(codes: Tensor) -> Tensor:
    """For each row, the next with the same code, or after the last of them the first."""
    ordered, order = codes.sort(stable=True)
    following = torch.where(ordered == ordered.roll(-1), order.roll(-1), order[torch.searchsorted(ordered, ordered)])
    return torch.empty_like(order).scatter(0, order, following)


def of_true_pairs(fn: Distribution) -> Distribution:
    return fn.fn if isinstance(fn, Mismatched | PhantomOutputs) else fn
