"""Torch's sweep with Triton kernels: for its column update, or for all its moves."""

from __future__ import annotations

import torch
from torch import Generator, Tensor

from pyro_shuffle.infer.kernel import Info
from pyro_shuffle.ncfr.moves.buffet import draw_rates
from pyro_shuffle.ncfr.moves.columns import Observations, Regression
from pyro_shuffle.ncfr.moves.regressions import factor_regression
from pyro_shuffle.ncfr.options import SINGLE_ROW_BIRTHS
from pyro_shuffle.ncfr.parameters import Parameters
from pyro_shuffle.ncfr.reader import Reader
from pyro_shuffle.ncfr.sweep import Order, Sweep
from pyro_shuffle.ncfr.triton_moves import births, buffet, columns, gates, regressions, rotations, scales, splits
from pyro_shuffle.ncfr.triton_moves.setting import Setting
from pyro_shuffle.ncfr.triton_moves.two_factors import PairMoves
from pyro_shuffle.ncfr.usual_priors import usual_priors

_LONGEST = 4096  # of the inputs or the outputs, which one program holds at once
_MOST_ROWS = 30_000_000  # CUDA allows 65,535 tiles


class TritonColumns(Sweep):
    """For a buffet with no phantoms, whose factors' regression has its usual priors."""

    def describe_factors(self) -> str:
        return f"{super().describe_factors()}, with checked Triton kernels for this update"

    def draw_columns(
        self, params: Parameters, rows: Observations, regression: Regression, order: Order, generator: Generator
    ) -> None:
        columns.draw_columns(self.model, params, rows, regression, torch.as_tensor(order), generator)


class TritonSweep(Sweep):
    """The moves of `reference`, in the same order. Make one by `qualifying`."""

    def __init__(self, reference: Sweep, setting: Setting) -> None:
        super().__init__(reference.model, reference.options, reference.pace)
        self._setting = setting

    @staticmethod
    def qualifying(reference: Sweep, params: Parameters) -> TritonSweep | None:
        """The sweep, if it has this model's form and priors. `params` gives the values of the sites that are fixed."""
        model = reference.model
        if model.columns is not None or model.slots < 2 or reference.options.births in SINGLE_ROW_BIRTHS:
            return None
        if model.num_rows > _MOST_ROWS or max(len(model.x_unit), len(model.y_unit)) > _LONGEST:
            return None
        priors = usual_priors(model, params)
        return None if priors is None else TritonSweep(reference, Setting(model, priors))

    def describe_factors(self) -> str:
        return f"{super().describe_factors()}, with checked Triton kernels for every update"

    def __call__(self, model: Reader, params: Parameters, matching: Tensor, order: Order, generator: Generator) -> Info:
        setting = self._setting
        info = Info()
        y, observed = model.outputs(params, matching, generator)
        if params.gated:
            info["gates_moved"] = gates.draw_gates(setting, params, generator)
        else:
            draw_rates(model, params, generator)

        moves = PairMoves(setting, params, y, observed)
        if self.options.rotations:
            accepted = [rotations.rotate(moves, generator) for _ in range(self.options.rotations)]
            info["rotated"] = torch.stack(accepted).sum(0, dtype=torch.float64)
        if self.options.births == "data":
            info["split_or_merged"] = splits.split_or_merge(moves, generator)
            info["born_or_died"] = births.birth_or_death(moves, generator)

        rows = Observations.of(params, model.x, y, observed)
        regression = factor_regression(model, params)
        columns.draw_columns(model, params, rows, regression, torch.as_tensor(order), generator, moves.shifts)
        regressions.draw_slopes(setting, params, rows.means, regression, generator)
        if observed is not None:
            y, _ = model.outputs(params, matching, generator)
        regressions.draw_outputs(setting, params, y, generator)
        scales.rescale(setting, params, generator)
        buffet.draw_parameters(setting, params, generator)
        return info

    def refresh_empty(self, params: Parameters, generator: Generator) -> None:
        buffet.refresh_empty(self._setting, params, generator)
