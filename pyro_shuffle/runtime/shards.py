"""One rank's share of the groups, as data of their own."""

from __future__ import annotations

import torch
from torch import Tensor

from pyro_shuffle.ops.candidates import ABSENT
from pyro_shuffle.program.target import Target
from pyro_shuffle.runtime.ranks import ALONE, Ranks


class Shard:
    """The groups are dealt out by size. With one rank, or too few groups, `target` is the whole and `ranks` is one."""

    def __init__(self, target: Target, ranks: Ranks) -> None:
        groups = target.rows.groups
        self.target = target
        self.ranks = ranks if groups.count >= ranks.size else ALONE
        self._rows = len(target.rows)
        if self.ranks.size == 1:
            return
        dealt = groups.sizes.argsort(stable=True)[ranks.rank :: ranks.size]
        self._inputs = torch.isin(groups.of_input, dealt).nonzero()[:, 0]
        self._outputs = torch.isin(groups.of_output, dealt).nonzero()[:, 0]
        self.target = target.on(target.rows.shard(self._inputs, self._outputs))

    def part(self, tables: Tensor) -> Tensor:
        """Tables of outputs (..., N), for this rank's rows and in their numbering."""
        if self.ranks.size == 1:
            return tables
        own = tables[..., self._inputs]
        return torch.where(own == ABSENT, ABSENT, torch.searchsorted(self._outputs, own.contiguous()))

    def whole(self, matchings: Tensor) -> Tensor:
        """All the ranks' matchings, joined."""
        if self.ranks.size == 1:
            return matchings
        empty = matchings.new_zeros(*matchings.shape[:-1], self._rows)
        return self.ranks.sum(empty.index_copy(-1, self._inputs, self._outputs[matchings]))
