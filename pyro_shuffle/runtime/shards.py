"""One rank's share of the groups, as data of their own."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from pyro_shuffle.data import Data
from pyro_shuffle.ops.candidates import ABSENT
from pyro_shuffle.ops.groups import Groups
from pyro_shuffle.program.target import Target
from pyro_shuffle.runtime.ranks import ALONE, Ranks


class _Share(Data):
    """To a model it has the codes and the number of groups of the whole, so that a site for each group still fits."""

    _all_groups: int

    @property
    def num_groups(self) -> int:
        return self._all_groups


class Shard:
    """The groups are dealt out by size. With one rank, or too few groups, `target` is the whole and `ranks` is one."""

    def __init__(self, target: Target, ranks: Ranks) -> None:
        data, groups = target.data, target.data._groups
        self.target, self.ranks, self._rows = target, ranks if groups.count >= ranks.size else ALONE, len(data)
        if self.ranks.size == 1:
            return
        own = groups.sizes.argsort(stable=True)[ranks.rank :: ranks.size]
        codes = torch.full_like(groups.sizes, -1).index_copy(0, own, torch.arange(len(own)))
        inputs, outputs = ((codes[of] >= 0).nonzero()[:, 0] for of in (groups.of_input, groups.of_output))
        share = _Share.__new__(_Share)
        vars(share).update(vars(data._take(inputs)), _all_groups=groups.count)
        assert data._y is not None
        share._y = data._y[outputs]
        share._outputs = tree_map_only(Tensor, lambda part: part[outputs], data._outputs)
        of_input, of_output = codes[groups.of_input[inputs]], codes[groups.of_output[outputs]]
        share._groups = Groups.build(of_input, of_output, groups.ties[outputs])
        self.target, self._inputs, self._outputs = target.on(share), inputs, outputs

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
