"""New outputs for the rows of a linked table whose links are drawn to be wrong.

An unusual row looks like a wrong link. Leaving such rows out would leave a tidier table than the true pairs give, with
other slopes and narrower intervals. So every input stays, and as far as possible every output.
"""

from __future__ import annotations

import torch
from torch import Generator, Tensor

from pyro_shuffle.ops.noise import uniform

SIMULATIONS = 4
"""Of each row's output, for one pairing."""

_FURTHEST = 5.0  # mean squared distance of the outputs' ranks from those expected, over that of a simulation's


class Dealer:
    """For the outputs `y` (N,), in which NaN is missing. Only their order counts."""

    def __init__(self, y: Tensor) -> None:
        self._y = y
        seen = (~y.isnan()).nonzero()[:, 0]
        self._rising = seen[y[seen].argsort()]
        self._values = y[self._rising]

    def deal(self, table: Tensor, is_wrong: Tensor, simulated: Tensor, generator: Generator) -> Tensor:
        """`table` (N,), with other outputs where `is_wrong`. `simulated` (SIMULATIONS, N) come from the linking model.

        The wrong rows exchange their outputs, in the order of a simulation. That needs those outputs to be distributed
        as these inputs' own would be. If they are not, they are strangers', and the simulation takes their place.
        """
        wrong = (is_wrong & (table < len(self._y))).nonzero()[:, 0]
        wrong = wrong[~self._y[table[wrong]].isnan()]
        if not len(wrong):
            return table
        wrong = wrong[uniform(self._values, generator, len(wrong)).argsort()]  # which breaks ties at random
        outputs = table[wrong]
        ranks, order = self._ranks(self._y[outputs]).sort()
        expected, places = self._ranks(simulated[:, wrong]).sort(dim=1, stable=True)
        if (ranks - expected.mean(0)).square().mean() <= _FURTHEST * expected.var(0).mean():
            return table.index_copy(0, wrong[places[0]], outputs[order])
        nearest = torch.searchsorted(self._values[:-1], simulated[0, wrong].to(self._values))
        return table.index_copy(0, wrong, self._rising[nearest])

    def _ranks(self, values: Tensor) -> Tensor:
        values = values.to(self._values).contiguous()
        below = torch.searchsorted(self._values, values)
        return (below + torch.searchsorted(self._values, values, right=True)).double() / 2
