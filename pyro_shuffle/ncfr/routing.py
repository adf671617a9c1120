"""Which sweep serves a model: the compiled one on a CPU, Triton's on a GPU, or else torch's."""

from __future__ import annotations

import torch
from torch import Generator, Tensor

from pyro_shuffle.infer.kernel import Info
from pyro_shuffle.ncfr.fused import FusedSweep
from pyro_shuffle.ncfr.gpu import TritonCheck, triton_sweep
from pyro_shuffle.ncfr.options import SINGLE_ROW_BIRTHS
from pyro_shuffle.ncfr.supplies import Pooled
from pyro_shuffle.ncfr.sweep import SPARE_SLOTS, Sweep
from pyro_shuffle.ncfr.transition import Transition
from pyro_shuffle.program.capture import Captured
from pyro_shuffle.program.density import State

_SLOTS_AT_ONCE = 4  # by which a GPU's sweep widens, since each width needs a CUDA graph of its own


class Route:
    """Makes the `transition` with the quickest sweep that can stand in for torch's `reference`.

    Attributes:
        check: that of the Triton kernels, if the sweep has any.
        captured: the transition as a CUDA graph, if nothing in it waits for the host.
    """

    def __init__(self, reference: Sweep, transition: Transition, state: State) -> None:
        model = reference.model
        params = model.points.read(state.point)
        triton = triton_sweep(reference, params)
        self.sweep = FusedSweep.qualifying(reference, params) or triton or reference
        self._transition = transition
        self.check = None if triton is None else TritonCheck(triton, reference)
        self.captured = None
        if triton is not None and model.columns is None and reference.options.births not in SINGLE_ROW_BIRTHS:
            self.captured = Captured(self._on_gpu, "each sweep of NCFR")

    def __call__(self, state: State, frees_missing_cells: bool, generator: Generator) -> tuple[State, Info]:
        if self.check is not None:
            most = self.sweep.model.points.most_factors(state.point)  # the one wait comes before the graph
            most += -(most + SPARE_SLOTS) % _SLOTS_AT_ONCE
            if self.check.is_trusted(state, self.sweep.width(most)):
                with torch.cuda.device_of(state.point):
                    step = self.captured or self._on_gpu
                    point, matching, info = step(state.point, state.matching, most, frees_missing_cells, generator)
                return State(point, matching), info
            self.sweep = self.check.reference
            self.check = None
        return self._transition(self.sweep, state, None, frees_missing_cells, generator)

    def _on_gpu(
        self, point: Tensor, matching: Tensor, most: int, frees_missing_cells: bool, generator: Generator
    ) -> tuple[Tensor, Tensor, Info]:
        with Pooled(generator, len(point)):
            new, info = self._transition(self.sweep, State(point, matching), most, frees_missing_cells, generator)
        return new.point, new.matching, info
