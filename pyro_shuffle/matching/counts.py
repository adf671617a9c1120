"""Running counts of the pairs in a stream of matchings."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from pyro_shuffle.ops.groups import Groups, invert

_KEPT = 256  # inputs counted for each output
_DENSE, _SPARSE = 16_000_000, 1_000_000  # counts of every pair, and of the commonest


class PairProbabilities(NamedTuple):
    """A sparse table: `outputs[i]` belongs to `inputs[i]` with `probabilities[i]`. Input N stands for a false pair."""

    outputs: Tensor
    inputs: Tensor
    probabilities: Tensor


class PairCounts:
    """Running counts of the pairs in a stream of matchings, whose size does not grow with the stream.

    Small groups have a count for every pair. In the others, each output keeps only its commonest inputs.
    """

    def __init__(self, groups: Groups) -> None:
        self._groups, self._places, self.draws = groups, groups.ranks[invert(groups.outputs)], 0
        sizes, counts = groups.sizes.unique(return_counts=True)
        small = (sizes <= _KEPT) & ((counts * sizes.square()).cumsum(0) <= _DENSE)
        widths = (sizes * small)[torch.searchsorted(sizes, groups.sizes)][groups.of_input]
        self._starts, self._small, self._large = (
            widths.cumsum(0) - widths,
            widths.nonzero()[:, 0],
            (widths == 0).nonzero()[:, 0],
        )
        self.is_dense, self._table = not len(self._large), widths.new_zeros(int(widths.sum()), dtype=torch.float32)
        self._codes, self._counts, self._alone = (
            widths.new_zeros(0),
            self._table.new_zeros(0),
            self._table.new_zeros(groups.rows),
        )
        self._waiting: list[tuple[Tensor, Tensor]] = []
        self._kept = min(_KEPT, max(1, _SPARSE // max(len(self._large), 1)))

    def add(self, matchings: Tensor, right: Tensor | None = None) -> None:
        """Count matchings (chains, N), each pair by its probability of being `right`."""
        weights = self._table.new_ones(matchings.shape) if right is None else right.float()
        if right is not None:
            self._alone += torch.zeros_like(weights).scatter_(1, matchings, (1 - right).float()).sum(0)
        self.draws += len(matchings)
        small = slice(None) if self.is_dense else self._small
        places = self._places.expand_as(matchings).gather(1, matchings[:, small]).add_(self._starts[small])
        self._table.scatter_add_(0, places.flatten(), weights[:, small].flatten())
        for chain in range(0 if self.is_dense else len(matchings)):
            codes = matchings[chain, self._large] * self._groups.rows + self._large
            self._waiting.append((codes, weights[chain, self._large]))
            if len(self._waiting) >= self._kept:
                self._merge()

    def _merge(self) -> None:
        codes, weights = map(torch.cat, zip((self._codes, self._counts), *self._waiting, strict=True))
        codes, inverse = codes.unique(return_inverse=True)
        counts = weights.new_zeros(len(codes)).index_add(0, inverse, weights)
        keep = top_by_output(codes // self._groups.rows, counts, self._kept)
        self._codes, self._counts, self._waiting = codes[keep], counts[keep], []

    def pairs(self) -> PairProbabilities:
        """How often each pair was seen."""
        self._merge()
        groups, alone, found = self._groups, self._alone.nonzero()[:, 0], self._table.nonzero()[:, 0]
        counts = torch.cat([self._table[found], self._counts, self._alone[alone]])
        inputs = torch.searchsorted(self._starts, found, right=True).sub_(1)
        found = groups.outputs[found.add_((groups.starts[groups.of_input] - self._starts)[inputs])]
        found = torch.cat([found, self._codes // groups.rows, alone])
        inputs = torch.cat([inputs, self._codes % groups.rows, torch.full_like(alone, groups.rows)])
        return PairProbabilities(found, inputs, counts.double().div_(self.draws))


def top_by_output(outputs: Tensor, weights: Tensor, count: int) -> Tensor:
    """Indices of each output's `count` heaviest entries, by output and then by falling weight."""
    order = weights.argsort(descending=True, stable=True)
    ranked, by_output = outputs[order].sort(stable=True)
    places = torch.arange(len(order), device=order.device) - torch.searchsorted(ranked, ranked)
    return order[by_output][places < count]
