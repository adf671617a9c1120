"""Running counts of the pairs in a stream of matchings."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_shuffle.ops.groups import Groups, invert
from pyro_shuffle.ops.sums import index_add

_KEPT = 256  # inputs counted for each output
_DENSE = 16_000_000  # counts, if every pair has one
_SPARSE = 1_000_000  # counts, if only the commonest pairs have one


class PairProbabilities(NamedTuple):
    """A sparse table: `outputs[i]` belongs to `inputs[i]` with `probabilities[i]`. Input N stands for a false pair."""

    outputs: Tensor
    inputs: Tensor
    probabilities: Tensor


@dataclass
class Tallies:
    """What `PairCounts` has counted so far."""

    table: Tensor  # a count for every pair of the small groups
    codes: Tensor  # the commonest pairs of the other groups, as output * N + input
    counts: Tensor  # and their counts
    alone: Tensor  # how often each output's pair was false
    waiting: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # codes and weights that are yet to be merged
    draws: int = 0


class PairCounts:
    """Running counts of the pairs in a stream of matchings, whose size does not grow with the stream.

    Small groups have a count for every pair. In the others, each output keeps only its commonest inputs.
    """

    def __init__(self, groups: Groups) -> None:
        self._groups = groups
        self._places = groups.ranks[invert(groups.outputs)]
        sizes, counts = groups.sizes.unique(return_counts=True)
        small = (sizes <= _KEPT) & ((counts * sizes.square()).cumsum(0) <= _DENSE)
        widths = (sizes * small)[torch.searchsorted(sizes, groups.sizes)][groups.of_input]
        self._starts = widths.cumsum(0) - widths
        self._small = widths.nonzero()[:, 0]
        self._large = (widths == 0).nonzero()[:, 0]
        self.is_dense = not len(self._large)
        self._kept = min(_KEPT, max(1, _SPARSE // max(len(self._large), 1)))
        table = widths.new_zeros(int(widths.sum()), dtype=torch.float32)
        self.state = Tallies(table, widths.new_zeros(0), table.new_zeros(0), table.new_zeros(groups.rows))

    def add(self, matchings: Tensor, right: Tensor | None = None) -> None:
        """Count matchings (chains, N), each pair by its probability of being `right`."""
        state = self.state
        weights = state.table.new_ones(matchings.shape) if right is None else right.float()
        if right is not None:
            state.alone += torch.zeros_like(weights).scatter_(1, matchings, (1 - right).float()).sum(0)
        state.draws += len(matchings)
        small = slice(None) if self.is_dense else self._small
        places = self._places.expand_as(matchings).gather(1, matchings[:, small]).add_(self._starts[small])
        if right is None or places.is_cpu:
            state.table.scatter_add_(0, places.flatten(), weights[:, small].flatten())
        else:  # a GPU's atomics would add these fractions in any order
            state.table.index_put_((places.flatten(),), weights[:, small].flatten(), accumulate=True)
        for chain in range(0 if self.is_dense else len(matchings)):
            codes = matchings[chain, self._large] * self._groups.rows + self._large
            state.waiting.append((codes, weights[chain, self._large]))
            if len(state.waiting) >= self._kept:
                self._merge()

    def _merge(self) -> None:
        state = self.state
        codes, weights = map(torch.cat, zip((state.codes, state.counts), *state.waiting, strict=True))
        codes, inverse = codes.unique(return_inverse=True)
        counts = index_add(weights.new_zeros(len(codes)), 0, inverse, weights)
        keep = top_by_output(codes // self._groups.rows, counts, self._kept)
        state.codes = codes[keep]
        state.counts = counts[keep]
        state.waiting = []

    def pairs(self) -> PairProbabilities:
        """How often each pair was seen."""
        self._merge()
        state = self.state
        groups = self._groups
        alone = state.alone.nonzero()[:, 0]
        found = state.table.nonzero()[:, 0]
        counts = torch.cat([state.table[found], state.counts, state.alone[alone]])
        inputs = torch.searchsorted(self._starts, found, right=True).sub_(1)
        found = groups.outputs[found.add_((groups.starts[groups.of_input] - self._starts)[inputs])]
        found = torch.cat([found, state.codes // groups.rows, alone])
        inputs = torch.cat([inputs, state.codes % groups.rows, torch.full_like(alone, groups.rows)])
        return PairProbabilities(found, inputs, counts.double().div_(state.draws))


def most_kept(rows: int) -> int:
    """How many inputs a table of exact probabilities keeps for each output."""
    return min(_KEPT, max(_DENSE // rows, 1))


def top_by_output(outputs: Tensor, weights: Tensor, count: int) -> Tensor:
    """Indices of each output's `count` heaviest entries, by output and then by falling weight."""
    order = weights.argsort(descending=True, stable=True)
    ranked, by_output = outputs[order].sort(stable=True)
    places = torch.arange(len(order), device=order.device) - torch.searchsorted(ranked, ranked)
    return order[by_output][places < count]
