"""Sums, marginals and draws over all the matchings of small groups."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Generator, Tensor

from pyro_shuffle.distributions.scores import PairScores
from pyro_shuffle.matching import limits
from pyro_shuffle.matching.tied import Tied
from pyro_shuffle.ops.bethe import bethe_log_permanent_and_marginals
from pyro_shuffle.ops.groups import Groups
from pyro_shuffle.ops.permanent import log_permanent, log_permanent_and_marginals, sample_matchings


class Matrices(NamedTuple):
    """The scores of all pairs, as a square matrix for each group. Leading dimensions, such as chains, are kept."""

    groups: Groups
    by_size: dict[int, Tensor]  # (..., g, K, K), inputs by outputs, for the g groups of `groups.blocks[K]`

    @classmethod
    def of(cls, scores: PairScores, up_to: int | None = None) -> Matrices:
        """For all the groups, or for those of `up_to` rows or fewer."""
        groups = scores.groups
        sizes = [size for size in groups.blocks if up_to is None or size <= up_to]
        return cls.cut(groups, scores(groups.all_pairs(max(sizes, default=1))), sizes)

    @classmethod
    def cut(cls, groups: Groups, table: Tensor, sizes: Sequence[int] | None = None) -> Matrices:
        """From the scores (..., K, N) of `groups.all_pairs()`, for all the groups or for those of some `sizes`."""
        sizes = list(groups.blocks) if sizes is None else sizes
        return cls(groups, {size: groups.blocks[size].logits(table) for size in sizes})

    @classmethod
    def with_remainder(cls, scores: PairScores) -> tuple[Matrices, Tensor | float]:
        """The cheapest matrices to compute, and what they leave out of the total score of every matching."""
        groups = scores.groups
        outputs = scores.rows.outputs
        assert outputs is not None
        # The terms of a product cancel, which single precision cannot afford.
        suits = scores.rows.dtype == torch.float64 and not scores.has_gaps
        product = scores.as_product() if suits else None
        if product is None:
            return cls.of(scores), 0.0
        values = outputs.values - product.centre
        by_size = {
            size: product.slopes[block.inputs][..., None] * values[block.outputs][:, None]
            for size, block in groups.blocks.items()
        }
        matching = groups.any_matching
        return cls(groups, by_size), (scores(matching) - product.slopes * values[matching]).sum()

    def log_sums(self, exact_up_to: int = limits.ON_REQUEST) -> Tensor:
        """(..., G): the log of each group's total weight, `Σ_π exp(Σ_k score[k, π(k)])`, in the groups' order.

        Groups above `exact_up_to` take Bethe's lower bound, which has no gradient.
        """
        sums = [
            log_permanent(matrices) if size <= exact_up_to else bethe_log_permanent_and_marginals(matrices)[0]
            for size, matrices in self.by_size.items()
        ]
        numbers = torch.cat([self.groups.blocks[size].groups for size in self.by_size])
        return torch.cat(sums, -1)[..., numbers.argsort()]

    def log_total(self, start: Tensor | float = 0.0) -> Tensor:
        """`start` plus all the `log_sums`, in float64."""
        first, *others = (log_permanent(matrices).sum(dtype=torch.float64) for matrices in self.by_size.values())
        return sum(others, start + first)

    def marginals(self) -> tuple[Tensor, Tensor]:
        """The probability of each pair, laid out (K, N) like `groups.all_pairs(K)`; and `log_total`.

        The table holds 0 in the places that only pad it, and for groups that are left out.
        """
        like = next(iter(self.by_size.values()))
        table = like.new_zeros(max(self.by_size), self.groups.rows)
        total = like.new_zeros(())
        for size, matrices in self.by_size.items():
            log_sums, probabilities = log_permanent_and_marginals(matrices)
            table[:size, self.groups.blocks[size].inputs] = probabilities.movedim(-1, 0)
            total += log_sums.sum()
        return table, total

    def draw(self, generator: Generator | None, shape: Sequence[int] = ()) -> Tensor:
        """(*shape, ..., N) independent matchings. A group that is left out gets its rows in any fixed order."""
        like = next(iter(self.by_size.values()))
        matchings = self.groups.inputs.new_empty((*shape, *like.shape[:-3], self.groups.rows))
        for size, block in self.groups.blocks.items():
            if size in self.by_size:
                columns = sample_matchings(self.by_size[size], shape, generator)
                matchings[..., block.inputs] = block.outputs_at(columns)
            else:
                matchings[..., block.inputs] = block.outputs
        return matchings


def cheapest_sums(scores: PairScores) -> tuple[Matrices | Tied, Tensor | float]:
    """The cheaper way to sum over all the groups, and what it leaves out of the total score of every matching."""
    if limits.can_sum_ties(scores.groups):
        return Tied.of(scores), 0.0
    return Matrices.with_remainder(scores)
