"""Pairs that may be false: wrong links, and outputs of people who are not among the inputs."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from pyro.distributions import TorchDistribution, constraints
from torch import Tensor
from torch.distributions import Distribution

from pyro_shuffle.data.rows import Rows
from pyro_shuffle.distributions.background import WithBackground
from pyro_shuffle.distributions.phantoms import PhantomOutputs


class Mismatched(TorchDistribution):
    """Each input's output comes from `fn`, or with log odds `logits` from the outputs at large.

    A share `locality` of the false pairs have outputs like those of their own group.

    Only `PairScores` can score it, since that background density is known at the data's outputs alone. Its `mean` is
    that of `fn`, which is what a true pair would give.
    """

    arg_constraints: dict[str, Any] = {}

    def __init__(self, fn: Distribution, logits: Tensor, rows: Rows, locality: Tensor | None = None) -> None:
        assert rows.mismatch is not None
        self.fn = fn
        self.logits = logits
        self.locality = locality
        self._rows = rows
        batch_shape = torch.Size(np.broadcast_shapes(fn.batch_shape, logits.shape))
        super().__init__(batch_shape, fn.event_shape, validate_args=False)

    def expand(self, batch_shape: tuple[int, ...], _instance: Any = None) -> Mismatched:
        return Mismatched(self.fn.expand(torch.Size(batch_shape)), self.logits, self._rows, self.locality)

    @constraints.dependent_property
    def support(self) -> constraints.Constraint:
        return self.fn.support

    @property
    def mean(self) -> Tensor:
        return self.fn.mean

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        links = self._rows.mismatch
        assert links is not None
        true = self._sample_true(sample_shape)
        shape = (*sample_shape, *self.batch_shape)
        is_false = links.doubtful & (torch.rand(shape, device=true.device) < self.logits.sigmoid())
        if isinstance(self.fn, WithBackground):
            return self._choose(is_false, self.fn.sample_background(sample_shape), true)
        pool = self._complete_outputs()
        false = pool[torch.randint(len(pool), shape, device=true.device)].to(true.dtype)
        if self.locality is not None and self._rows.group_codes is not None:  # another input of the group stands in
            codes = self._rows.group_codes if links.blocks is None else links.blocks
            is_local = torch.rand(shape, device=true.device) < self.locality
            local = self._sample_true(sample_shape).index_select(-1 - len(self.event_shape), _next_in_group(codes))
            false = self._choose(is_local, local, false)
        return self._choose(is_false, false, true)

    def _sample_true(self, sample_shape: tuple[int, ...]) -> Tensor:
        return self.fn.expand(self.batch_shape).sample(torch.Size(sample_shape))

    def _complete_outputs(self) -> Tensor:
        """The data's outputs that have the fewest missing cells."""
        outputs = self._rows.outputs
        assert outputs is not None
        if outputs.observed is None:
            return outputs.values
        seen = outputs.observed.reshape(len(outputs.values), -1).sum(1)
        return outputs.values[seen == seen.max()]

    def _choose(self, by_row: Tensor, chosen: Tensor, otherwise: Tensor) -> Tensor:
        return torch.where(by_row[..., None] if self.event_shape else by_row, chosen, otherwise)


def _next_in_group(codes: Tensor) -> Tensor:
    """For each row, the next with the same code, or after the last of them the first."""
    ordered, order = codes.sort(stable=True)
    following = torch.where(ordered == ordered.roll(-1), order.roll(-1), order[torch.searchsorted(ordered, ordered)])
    return torch.empty_like(order).scatter(0, order, following)


def of_true_pairs(fn: Distribution) -> Distribution:
    return fn.fn if isinstance(fn, Mismatched | PhantomOutputs) else fn
