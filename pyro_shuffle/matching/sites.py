"""The distributions of the observed site of `shuffled`, for Pyro's own handlers and inference."""

from __future__ import annotations

import numpy as np
import torch
from pyro.distributions import constraints
from torch import Tensor

from pyro_shuffle.data.completions import refuse_unknown_features
from pyro_shuffle.distributions.grouped import GroupedDistribution
from pyro_shuffle.distributions.scores import PairScores
from pyro_shuffle.matching import limits
from pyro_shuffle.matching.exact import Matrices
from pyro_shuffle.matching.prior import MatchingPrior, log_normalisers, pair_table
from pyro_shuffle.matching.tied import Tied
from pyro_shuffle.ops.groups import invert


class ShuffledOutputs(GroupedDistribution):
    """The outputs, (..., N) or (..., N, q) in their own order, given each input's output."""

    def __init__(self, scores: PairScores, matching: Tensor) -> None:
        self.scores = scores
        self.fn = scores.fn
        self.matching = matching.long()
        lead = np.broadcast_shapes(self.fn.batch_shape[:-1], matching.shape[:-1])
        super().__init__(scores.rows.groups, lead, self.fn.event_shape)

    @constraints.dependent_property
    def support(self) -> constraints.Constraint:
        return self.fn.support

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        refuse_unknown_features(self.scores.rows)
        draws = self.fn.expand(self._rows_shape(())).sample(torch.Size(sample_shape))
        return self._reorder(draws, invert(self.matching))

    def log_prob(self, value: Tensor) -> Tensor:
        values = self._reorder(value, self.matching % self._groups.rows)
        return self._per_group(
            self._groups.sum(self.scores.with_averaged_background().log_likelihood(self.matching, values))
        )

    def _reorder(self, values: Tensor, index: Tensor) -> Tensor:
        values, index = torch.broadcast_tensors(values, index[..., None] if self.event_shape else index)
        return values.gather(-1 - len(self.event_shape), index)


class SummedOutputs(ShuffledOutputs):
    """The outputs, with the matching summed out under its prior."""

    def __init__(self, scores: PairScores) -> None:
        super().__init__(scores, scores.rows.groups.inputs)

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        matchings = MatchingPrior(self.scores).expand(self.batch_shape).sample(sample_shape)
        return ShuffledOutputs(self.scores, matchings).sample()

    def log_prob(self, value: Tensor) -> Tensor:
        groups = self._groups
        lead = max(len(self.batch_shape), value.dim() - len(self.event_shape)) - 1
        is_tied = groups.largest > limits.ON_REQUEST  # matrices take any value, and have second derivatives
        table = self._distinct_pairs(value, lead) if is_tied else pair_table(self.scores, lead)
        pairs = self.scores.with_averaged_background().log_likelihood(table, self._reorder(value, table))
        if self.scores.log_weight is not None:
            pairs = pairs + self.scores.log_prior_weight(table)
        pairs = pairs.movedim(0, -2)
        sums = Tied(groups, pairs) if is_tied else Matrices.cut(groups, pairs)
        return self._per_group(sums.log_sums() - log_normalisers(self.scores))

    def _distinct_pairs(self, value: Tensor, lead: int) -> Tensor:
        """Shaped as `pair_table` is. They stand for all the pairs only if `value` has the data's ties."""
        groups = self._groups
        firsts = groups.outputs[torch.searchsorted(groups.ties[groups.outputs], groups.ties)]
        if (self._reorder(value, firsts) != value).any():
            raise ValueError(
                f"In groups of more than {limits.ON_REQUEST} rows, the sum over the matchings relies on which of the "
                "data's outputs are equal, so it cannot score other outputs. Put those in a ps.Data of their own."
            )
        table = groups.distinct_pairs()
        return table.reshape(len(table), *(1,) * lead, -1)
