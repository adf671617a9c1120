"""What the data say of the pairs that may be false."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class Mismatch(NamedTuple):
    """What is known of the pairs that may be false. Each field has an entry for each input row."""

    doubtful: Tensor  # (N,): False where a link is certain
    scores: Tensor  # (N, s): what predicts a wrong link, in its own units; s may be 0
    blocks: Tensor | None  # (N,) for a linked table: codes of the blocks within which links go wrong

    @classmethod
    def of_every_pair(cls, rows: int) -> Mismatch:
        """Any pair may be false, and nothing says which."""
        return cls(torch.ones(rows, dtype=torch.bool), torch.zeros(rows, 0), None)

    def map(self, function: Callable[[Tensor], Tensor]) -> Mismatch:
        """The same, with `function` applied to each tensor."""
        blocks = None if self.blocks is None else function(self.blocks)
        return Mismatch(function(self.doubtful), function(self.scores), blocks)
