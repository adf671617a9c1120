"""Whole sweeps of the completion model, which do not run the model. They serve on a CPU."""

from __future__ import annotations

import numpy as np
import torch

from pyro_shuffle.data import Data
from pyro_shuffle.distributions.mismatch import of_true_pairs
from pyro_shuffle.distributions.sequential import SequentialOutputs
from pyro_shuffle.infer.kernel import Kernel
from pyro_shuffle.infer.mcmc.kernels.fused_linking import FusedLinking, FusedLinkingState
from pyro_shuffle.infer.mcmc.kernels.linking_reader import Unsuited
from pyro_shuffle.models.completion_design import completion_design
from pyro_shuffle.models.primitive import matching_site
from pyro_shuffle.program.density import Density

_SWEEPS = 12  # in a call, if pairs are swapped
_UNSHUFFLED_SWEEPS = 4
_MANY_ROWS = 30_000  # from which a call makes half as many


class FusedCompletion(FusedLinking):
    """Runs `ops.linking.completion`, and is checked against the model as the linking model's sweep is."""

    kernel_state: FusedLinkingState

    def __init__(self, density: Density, point: torch.Tensor) -> None:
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
        self.sweeps = _SWEEPS if rows.groups.largest > 1 else _UNSHUFFLED_SWEEPS
        if len(rows) > _MANY_ROWS:
            self.sweeps //= 2
