"""Which Triton kernels serve a model on a GPU, and their check against torch's own sweep."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, cast

import torch
from torch import Generator, Tensor

from pyro_shuffle.infer.kernel import Info
from pyro_shuffle.ncfr.moves import buffet
from pyro_shuffle.ncfr.parameters import Parameters
from pyro_shuffle.ncfr.reader import Reader
from pyro_shuffle.ncfr.supplies import Dealt
from pyro_shuffle.ops._backends import has_triton
from pyro_shuffle.program.density import State
from pyro_shuffle.program.failures import first_line
from pyro_shuffle.program.fast_paths import disqualify, is_allowed

if TYPE_CHECKING:
    from pyro_shuffle.ncfr.triton_moves.sweep import TritonSweep

Sweep = Callable[[Reader, Parameters, Tensor, Tensor, Generator, "TritonKernels | None"], Info]
"""`Factors`' sweep of some slots, given the matching and their order, with these kernels or with none."""

_PATH = "Triton kernels for NCFR"
_CHECKED_CALLS = frozenset({0, *(4**power for power in range(16))})
_TOLERANCE = 1e-4  # rounding grows in a nearly singular regression, but a fault changes the first digit


class TritonKernels:
    """Make one by `qualifying`.

    Attributes:
        draw_columns: the column update.
        sweep: all the updates, if the model has the usual priors.
    """

    def __init__(self, model: Reader, sweep: TritonSweep | None) -> None:
        from pyro_shuffle.ncfr.triton_moves.columns import draw_columns

        self._model = model
        self._calls = 0
        self.draw_columns = draw_columns
        self.sweep = sweep

    @staticmethod
    def qualifying(model: Reader, params: Parameters, rotations: int, births: str) -> TritonKernels | None:
        """None on a CPU, without Triton, or if even the column update has another form."""
        if not model.x.is_cuda or not is_allowed(_PATH) or not has_triton():
            return None
        if not model.sparse or model.has("phantom") or not {"slopes", "factor_mean"} <= model.updated:
            return None
        from pyro_shuffle.ncfr.triton_moves.sweep import TritonSweep

        if births not in ("data", "none"):
            return TritonKernels(model, None)
        return TritonKernels(model, TritonSweep.qualifying(model, params, rotations, births == "data"))

    def is_trusted(self, state: State, width: int, sweep: Sweep) -> bool:
        """Ask before each sweep, and now and then it checks. If that fails, the fit begins again in plain torch."""
        fault = self._fault(state, width, sweep) if self._calls in _CHECKED_CALLS else None
        self._calls += 1
        if fault is not None:
            disqualify(_PATH, fault)  # which returns only among several ranks
        return fault is None

    def _fault(self, state: State, width: int, sweep: Sweep) -> str | None:
        expected = self.rehearse(state, width, sweep, self._calls, with_kernels=False)
        try:
            found = self.rehearse(state, width, sweep, self._calls, with_kernels=True)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Triton also fails without a C compiler, and on old cards
            return f"they raised an error ({first_line(error)})"
        wrong = [name for name, value in expected.items() if not _agree(found[name], value)]
        return f"they gave other values than torch for {', '.join(wrong)}" if wrong else None

    def rehearse(self, state: State, width: int, sweep: Sweep, seed: int, with_kernels: bool) -> dict[str, Tensor]:
        """The fields and statistics after a sweep from random numbers of its own, which leaves the chains alone."""
        model = self._model
        generator = torch.Generator(state.point.device).manual_seed(seed)
        params = model.read(state.point.clone())
        params = params.take(buffet.shuffle_slots(params, generator)[:, :width])
        order = torch.randperm(width, generator=generator, device=generator.device)
        params.factors = params.factors.contiguous()
        with Dealt(generator), torch.cuda.device_of(state.point):
            info = sweep(model, params, state.matching, order, generator, self if with_kernels else None)
            if with_kernels and self.sweep is not None:
                self.sweep.refresh_empty(params, generator)
            else:
                buffet.refresh_empty(model, params, generator)
        return vars(params) | cast(dict[str, Tensor], info)


def _agree(found: Tensor, expected: Tensor) -> bool:
    return torch.allclose(found.double(), expected.double(), _TOLERANCE, _TOLERANCE, equal_nan=True)
