"""Mini-batches of one fixed shape, so that a compiled step can take them all."""

from typing import NamedTuple

import torch
from torch import Tensor

from pyro_shuffle.ops.groups import Groups

CHUNK = 16_384
"""The rows on which a model is run at a time, where it need not see them all."""


class Batches(NamedTuple):
    """One epoch. Each field is (batches, width)."""

    rows: Tensor  # inputs; padding repeats row 0
    used: Tensor  # False for padding
    leaders: Tensor  # the column of the first row of the same group


class Batcher:
    """Deals rows into batches of about `size`: whole groups if `whole`, else single rows."""

    def __init__(self, groups: Groups, size: int, whole: bool) -> None:
        self.groups = groups
        self.whole = whole
        size = min(size, groups.rows)
        slack = 0
        if whole:
            size = max(size, groups.largest)
            if groups.count * groups.largest == groups.rows:
                size -= size % groups.largest
            else:
                slack = groups.largest - 1  # a batch's last group can overhang
        self.count = -(-groups.rows // size)
        self.size = size if whole else -(-groups.rows // self.count)
        self.width = self.size + slack

    def deal(self, generator: torch.Generator) -> Batches:
        groups = self.groups
        device = self.groups.sizes.device
        steps = torch.arange(groups.rows, device=device)
        if self.whole:
            order = torch.randperm(groups.count, generator=generator, device=device)
            sizes = groups.sizes[order]
            starts = torch.empty_like(order).scatter(0, order, sizes.cumsum(0) - sizes)[groups.of_position]
            batch = starts // self.size
            leaders = starts - batch * self.size
            rows = groups.inputs
            places = batch * self.width + leaders + groups.ranks
        else:
            rows = torch.randperm(groups.rows, generator=generator, device=device)
            places = steps
            leaders = steps % self.width

        def spread(values: Tensor) -> Tensor:
            return values.new_zeros(self.count * self.width).scatter(0, places, values).view(self.count, -1)

        return Batches(spread(rows), spread(torch.ones_like(rows, dtype=torch.bool)), spread(leaders))


def spread_rows(count: int, rows: int, device: torch.device) -> Tensor:
    """`count` positions among `rows`, by a golden-ratio sequence, which cannot fall in step with their order."""
    return (torch.arange(count, dtype=torch.float64, device=device) * 0.6180339887498949 % 1 * rows).long()
