"""The prior over the matchings of each group."""

from __future__ import annotations

import torch
from pyro.distributions import constraints
from torch import Tensor

from pyro_shuffle.distributions.grouped import GroupedDistribution
from pyro_shuffle.distributions.scores import PairScores
from pyro_shuffle.matching import limits


def log_normalisers(scores: PairScores, exact_up_to: int = limits.ON_REQUEST) -> Tensor:
    """(G,): the log of the total prior weight of each group's matchings, which is log K!.

    Take it from a group's `Matrices.log_sums` to get the group's log-likelihood.
    """
    return (scores.groups.sizes + 1).to(scores.rows.dtype).lgamma()


class MatchingPrior(GroupedDistribution):
    """Within each group, all K! matchings are equally likely."""

    support = constraints.nonnegative_integer

    def __init__(self, scores: PairScores) -> None:
        self._scores = scores
        super().__init__(scores.rows.groups)

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        keys = torch.rand(self._rows_shape(sample_shape), dtype=torch.float64, device=self._groups.sizes.device)
        return self._groups.pair(self._groups.sort_inputs(keys))

    def log_prob(self, value: Tensor) -> Tensor:
        log_prob = -log_normalisers(self._scores)
        return self._per_group(torch.where(self._groups.is_matching(value.long()), log_prob, -torch.inf))
