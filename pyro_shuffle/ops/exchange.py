"""Metropolis swaps on a CPU, for likelihoods in which an output meets an input only through one product.

In an exponential family, `log f(y | input) = y * slope[input] + level[input] + h(y)`. A swap's ratio then needs no
table and no exponential, whatever the size of the group.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Generator, Tensor

from pyro_shuffle.ops.groups import Groups
from pyro_shuffle.ops.swap_layout import Layout


class Gaps(NamedTuple):
    """What swaps must know if some outputs or inputs do not count. Each is (chains, N), by input."""

    levels: Tensor  # NaN for a filler
    counts: Tensor  # 0 if the input's output is missing or a stranger's, and else 1
    alone: Tensor  # that output's log density at a filler, less h(y)


def host_seed(generator: Generator) -> int:
    return int(torch.randint(2**62, (), generator=generator, device=generator.device))


def default_rounds(largest: int) -> int:
    return min(largest.bit_length() + largest // 3, 32) if largest > 2 else 2


class Exchange:
    """Swaps within `groups`, whose outputs have the `values` (N,)."""

    def __init__(self, groups: Groups, values: Tensor) -> None:
        self._layout = Layout.of(groups, values)

    def __call__(
        self, slopes: np.ndarray, matching: Tensor, rounds: int, seed: int, gaps: Gaps | None = None
    ) -> tuple[Tensor, Tensor]:
        """New matchings (chains, N), and the share of each that changed. The `slopes` (chains, N) are float64."""
        from pyro_shuffle.ops._exchange_numba import swap_tiles

        before = matching.contiguous().numpy()
        extra = None if gaps is None else torch.stack(gaps).numpy()
        after = np.empty_like(before)
        changed = np.empty(len(before), np.float32)
        swap_tiles(before, slopes, extra, self._layout, rounds, seed, after, changed)
        return torch.from_numpy(after), torch.from_numpy(changed)
