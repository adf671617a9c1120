"""Which Triton kernels serve a model on a GPU, and their check against torch's own sweep."""

from __future__ import annotations

from typing import cast

import torch
from torch import Tensor

from pyro_shuffle.ncfr.moves import buffet
from pyro_shuffle.ncfr.parameters import Parameters
from pyro_shuffle.ncfr.supplies import Dealt
from pyro_shuffle.ncfr.sweep import Sweep
from pyro_shuffle.ops._backends import has_triton
from pyro_shuffle.program.density import State
from pyro_shuffle.program.failures import first_line
from pyro_shuffle.program.fast_paths import disqualify, is_allowed

_PATH = "Triton kernels for NCFR"
_CHECKED_CALLS = frozenset({0, *(4**power for power in range(16))})
_TOLERANCE = 1e-4  # rounding grows in a nearly singular regression, but a fault changes the first digit


def triton_sweep(reference: Sweep, params: Parameters) -> Sweep | None:
    """None on a CPU, without Triton, or if even the column update has another form."""
    model = reference.model
    if not model.x.is_cuda or not is_allowed(_PATH) or not has_triton():
        return None
    if not model.sparse or model.has("phantom") or not {"slopes", "factor_mean"} <= model.updated:
        return None
    from pyro_shuffle.ncfr.triton_moves.sweep import TritonColumns, TritonSweep

    return TritonSweep.qualifying(reference, params) or TritonColumns(model, reference.options, reference.pace)


class TritonCheck:
    """Compares a `sweep` that has Triton kernels with torch's `reference`."""

    def __init__(self, sweep: Sweep, reference: Sweep) -> None:
        self.sweep = sweep
        self.reference = reference
        self._calls = 0

    def is_trusted(self, state: State, width: int) -> bool:
        """Ask before each sweep, and now and then it checks. If that fails, the fit begins again in plain torch."""
        fault = self._fault(state, width) if self._calls in _CHECKED_CALLS else None
        self._calls += 1
        if fault is not None:
            disqualify(_PATH, fault)  # which returns only among several ranks
        return fault is None

    def _fault(self, state: State, width: int) -> str | None:
        expected = rehearse(self.reference, state, width, self._calls)
        try:
            found = rehearse(self.sweep, state, width, self._calls)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Triton also fails without a C compiler, and on old cards
            return f"they raised an error ({first_line(error)})"
        wrong = [name for name, value in expected.items() if not _agree(found[name], value)]
        return f"they gave other values than torch for {', '.join(wrong)}" if wrong else None


def rehearse(sweep: Sweep, state: State, width: int, seed: int) -> dict[str, Tensor]:
    """The fields and statistics after a sweep from random numbers of its own, which leaves the chains alone."""
    generator = torch.Generator(state.point.device).manual_seed(seed)
    params = sweep.model.points.read(state.point.clone())
    params = params.take(buffet.shuffle_slots(params, generator)[:, :width])
    order = torch.randperm(width, generator=generator, device=generator.device)
    params.factors = params.factors.contiguous()
    with Dealt(generator), torch.cuda.device_of(state.point):
        info = sweep(sweep.model, params, state.matching, order, generator)
        sweep.refresh_empty(params, generator)
    return vars(params) | cast(dict[str, Tensor], info)


def _agree(found: Tensor, expected: Tensor) -> bool:
    return torch.allclose(found.double(), expected.double(), _TOLERANCE, _TOLERANCE, equal_nan=True)
