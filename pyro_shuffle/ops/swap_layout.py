"""The order in which the compiled swaps hold the outputs."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyro_shuffle.ops.groups import Groups, invert

_TILE = 1024  # positions that stay in the cache through all the rounds
_SPARE = 8  # positions that a vector instruction may read beyond the last: `_lanes.WIDTH`, whose import needs numba


class Layout(NamedTuple):
    """Groups of one size lie side by side in tiles, rank by rank, so that vector instructions take several at once."""

    outputs: np.ndarray  # by position
    places: np.ndarray  # each output's position
    values: np.ndarray  # by position, with spare room at the end
    tiles: np.ndarray  # each one's start, its groups' size, and their number
    spread: float  # the values' standard deviation within groups

    @classmethod
    def of(cls, groups: Groups, values: Tensor) -> Layout:
        """For outputs that have the `values` (N,)."""
        values = values.double()
        parts = []
        tiles = []
        start = 0
        squares = 0.0
        for size, block in groups.blocks.items():
            squares += float(values[block.outputs].var(1, correction=0).sum()) * size
            for outputs in block.outputs.split(max(_TILE // size, 1)):
                parts.append(outputs.T.flatten())
                tiles.append((start, size, len(outputs)))
                start += outputs.numel()
        outputs = torch.cat(parts)
        padded = torch.nn.functional.pad(values[outputs], (0, _SPARE)).numpy()
        spread = math.sqrt(squares / max(groups.rows - groups.count, 1))
        return cls(outputs.int().numpy(), invert(outputs).int().numpy(), padded, np.array(tiles), spread)
