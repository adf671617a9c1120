"""Sums, marginals and draws over all the matchings of groups whose outputs take few distinct values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch import Generator, Tensor

from pyro_shuffle.distributions.scores import PairScores
from pyro_shuffle.ops.groups import Groups
from pyro_shuffle.ops.ties.sums import log_sums_and_marginals, sample_matchings


class Tied(NamedTuple):
    """Each input's score for each distinct value in its group. It answers as `Matrices` does."""

    groups: Groups
    table: Tensor  # (..., D, N), the scores of `groups.distinct_pairs()`

    @classmethod
    def of(cls, scores: PairScores) -> Tied:
        groups = scores.groups
        return cls(groups, scores(groups.distinct_pairs()))

    def log_sums(self) -> Tensor:
        """(..., G): the log of each group's total weight."""
        return log_sums_and_marginals(self.groups, self.table)[0]

    def log_total(self, start: Tensor | float = 0.0) -> Tensor:
        """`start` plus all the `log_sums`, in float64."""
        return start + log_sums_and_marginals(self.groups, self.table.double())[0].sum()

    def marginals(self) -> tuple[Tensor, Tensor]:
        """The probability that each input has each value, laid out like the table; and `log_total`."""
        log_sums, probabilities = log_sums_and_marginals(self.groups, self.table.detach())
        return probabilities, log_sums.sum()

    def draw(self, generator: Generator, shape: Sequence[int] = ()) -> Tensor:
        """(*shape, ..., N) independent matchings."""
        return sample_matchings(self.groups, self.table.expand(*shape, *self.table.shape), generator)
