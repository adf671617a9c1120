"""The prior over the matchings of each group: `p(π) = Π_k w[k, π(k)] / per(w)`.

Unless the model gives weights, w is 1 and its permanent is K!.
"""

from __future__ import annotations

import torch
from pyro.distributions import constraints
from torch import Generator, Tensor

from pyro_shuffle.distributions.grouped import GroupedDistribution
from pyro_shuffle.distributions.scores import PairScores
from pyro_shuffle.matching import limits
from pyro_shuffle.matching.exact import Matrices


def log_normalisers(scores: PairScores, exact_up_to: int = limits.ON_REQUEST) -> Tensor:
    """(G,): the log of the total prior weight of each group's matchings. With weights, see `Matrices.log_sums`.

    Take it from the `log_sums` of the whole scores to get each group's log-likelihood.
    """
    groups = scores.rows.groups
    if scores.log_weight is None:
        return (groups.sizes + 1).to(scores.rows.dtype).lgamma()
    return Matrices.cut(groups, _weight_table(scores)).log_sums(exact_up_to)


def pair_table(scores: PairScores, lead: int = 0) -> Tensor:
    """`groups.all_pairs()` as (K, 1, ..., N), with room for the dimensions of sites that Pyro has batched.

    That is `lead` of them, or as many as the weights have.
    """
    groups = scores.rows.groups
    if scores.log_weight is not None:
        lead = max(lead, scores.log_prior_weight(groups.any_matching).dim() - 1)
    return groups.all_pairs().reshape(groups.largest, *(1,) * lead, -1)


def _weight_table(scores: PairScores) -> Tensor:
    """(..., K, N)."""
    return scores.log_prior_weight(pair_table(scores)).movedim(0, -2)


class MatchingPrior(GroupedDistribution):
    """The distribution of the matching's site."""

    support = constraints.nonnegative_integer

    def __init__(self, scores: PairScores) -> None:
        self._scores = scores
        super().__init__(scores.rows.groups)

    def sample(self, sample_shape: tuple[int, ...] = (), generator: Generator | None = None) -> Tensor:
        groups = self._groups
        self._scores.refuse_candidates()
        if self._scores.log_weight is None:
            shape = self._rows_shape(sample_shape)
            keys = torch.rand(shape, generator=generator, dtype=torch.float64, device=groups.sizes.device)
            return groups.pair(groups.sort_inputs(keys))
        self._require_small_groups()
        table = _weight_table(self._scores).expand(*self.batch_shape[:-1], groups.largest, groups.rows)
        return Matrices.cut(groups, table).draw(generator, sample_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        self._scores.refuse_candidates()
        self._require_small_groups()
        matching = value.long()
        log_prob = self._groups.sum(self._scores.log_prior_weight(matching)) - log_normalisers(self._scores)
        return self._per_group(torch.where(self._groups.is_matching(matching), log_prob, -torch.inf))

    def _require_small_groups(self) -> None:
        if self._scores.log_weight is not None:
            what = "Drawing from or normalising a prior with log_weight"
            limits.require_exact(self._scores.rows, what, "ps.fit needs neither, and takes any size.")
