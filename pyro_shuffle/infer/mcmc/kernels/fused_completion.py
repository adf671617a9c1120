"""Whole sweeps of the completion model, which do not run the model. They serve on a CPU."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Generator, Tensor

from pyro_shuffle.data import Data
from pyro_shuffle.distributions.mismatch import of_true_pairs
from pyro_shuffle.distributions.sequential import SequentialOutputs
from pyro_shuffle.infer.kernel import Kernel
from pyro_shuffle.infer.mcmc.kernels.fused_linking import FusedLinking, FusedLinkingState
from pyro_shuffle.infer.mcmc.kernels.fused_links import FusedLinks
from pyro_shuffle.infer.mcmc.kernels.linking_reader import Unsuited
from pyro_shuffle.infer.mcmc.kernels.links import LinksState
from pyro_shuffle.matching.links import as_ratios
from pyro_shuffle.models.completion_design import completion_design
from pyro_shuffle.models.primitive import matching_site
from pyro_shuffle.ops.exchange import host_seed
from pyro_shuffle.ops.groups import invert
from pyro_shuffle.program.density import Density, State

_FEWEST_SWEEPS = 6  # in a call; larger groups and false pairs slow the chains, and get more
_MOST_SWEEPS = 24
_BETWEEN_DRAWS = 100  # rounds of swaps, for further matchings at one point
_MANY_ROWS = 30_000  # from which there are at most the fewest sweeps


class FusedCompletion(FusedLinking):
    """Runs `ops.linking.completion`, and is checked against the model as the linking model's sweep is."""

    kernel_state: FusedLinkingState

    def __init__(self, density: Density, point: Tensor) -> None:
        from pyro_shuffle.infer.mcmc.kernels.completion_reader import CompletionReader  # numba is slow to import
        from pyro_shuffle.ops.linking.completion import ROUNDS

        target = density.target
        rows = target.rows
        Kernel.__init__(self, [*target.sites, matching_site(target.name)])
        self.density = density
        run = target.sample()[0].run(point)
        if type(of_true_pairs(run.fn)) is not SequentialOutputs:
            raise Unsuited
        self.reader = CompletionReader(target, completion_design(Data.from_rows(rows)), run)
        self.sampler = self.reader.sampler()
        # Here an output's position is its own number.
        self._outputs = self._positions = np.arange(len(rows))
        self._log_shares = self.reader.log_shares()
        self._rounds = ROUNDS
        typical_size = float(rows.groups.sizes.square().sum()) / len(rows)
        sweeps = _FEWEST_SWEEPS + round(1.4 * (typical_size - 1)) + 8 * (rows.mismatch is not None)
        self.sweeps = min(sweeps, _MOST_SWEEPS if len(rows) <= _MANY_ROWS else _FEWEST_SWEEPS)

    def matchings(self, state: State, count: int, generator: Generator) -> Tensor:
        """(count, N): the matching of one chain's `state` (1, ...), and then more that go with its point."""
        from pyro_shuffle.ops.linking.completion_moves import swap

        random = np.random.default_rng(host_seed(generator))
        vectors, holders = self._unpack(state)
        weigher = self.sampler.weigher(self.reader.values(vectors[0], holders[0]))
        holders = holders.repeat(count, 0)
        for draw in range(1, count):
            holders[draw] = holders[draw - 1]
            swap(weigher, holders[draw], _BETWEEN_DRAWS, random)
        return invert(torch.from_numpy(holders))


class FusedCompletionLinks(FusedLinks):
    """The same model on a linker's candidate pairs."""

    kernel_state: LinksState
    whole_kernel = FusedCompletion

    def _given_links(self, whole: FusedLinking) -> Any:
        from pyro_shuffle.ops.linking.completion import CompletionGivenLinks  # numba is slow to import

        return CompletionGivenLinks(whole.sampler)

    def _ratios(self, values: Any, pairs: np.ndarray) -> np.ndarray:
        return as_ratios(np.log(super()._ratios(values, pairs).clip(min=1e-300)))
