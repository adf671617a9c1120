"""The moves in their order, which is that of `Factors`."""

from __future__ import annotations

import torch
from torch import Generator, Tensor

from pyro_shuffle.infer.kernel import Info
from pyro_shuffle.ncfr.layout import Layout
from pyro_shuffle.ncfr.moves.buffet import draw_rates
from pyro_shuffle.ncfr.moves.columns import Observations
from pyro_shuffle.ncfr.moves.regressions import factor_regression
from pyro_shuffle.ncfr.parameters import Parameters
from pyro_shuffle.ncfr.reader import Reader
from pyro_shuffle.ncfr.triton_moves import births, buffet, columns, gates, regressions, rotations, scales, splits
from pyro_shuffle.ncfr.triton_moves.setting import Setting
from pyro_shuffle.ncfr.triton_moves.two_factors import PairMoves
from pyro_shuffle.ncfr.usual_priors import usual_priors

_LONGEST = 4096  # of the inputs or the outputs, which one program holds at once
_MOST_ROWS = 30_000_000  # CUDA allows 65,535 tiles


class TritonSweep:
    """Sweeps of all the sites but the matching, with `rotations` and perhaps `jumps`. Make one by `qualifying`."""

    def __init__(self, setting: Setting, layout: Layout, rotations: int, jumps: bool) -> None:
        self._setting = setting
        self.layout = layout
        self._rotations = rotations
        self._jumps = jumps

    @staticmethod
    def qualifying(model: Reader, params: Parameters, rotations: int, jumps: bool) -> TritonSweep | None:
        """The sweep, if it has this model's form and priors. `params` gives the values of the sites that are fixed."""
        if model.columns is not None or model.slots < 2 or model.num_rows > _MOST_ROWS:
            return None
        if max(len(model.x_unit), len(model.y_unit)) > _LONGEST:
            return None
        priors = usual_priors(model, params)
        if priors is None:
            return None
        layout = Layout(model, params, model.x.new_tensor(priors.floor))
        return TritonSweep(Setting(model, priors), layout, rotations, jumps) if layout.is_right() else None

    def __call__(self, params: Parameters, matching: Tensor, order: Tensor, generator: Generator) -> Info:
        """Update `params`. Their empty slots are left to `refresh_empty`."""
        setting = self._setting
        model = setting.model
        info = Info()
        y, observed = model.outputs(params, matching, generator)
        if params.gated:
            info["gates_moved"] = gates.draw_gates(setting, params, generator)
        else:
            draw_rates(model, params, generator)

        moves = PairMoves(setting, params, y, observed)
        if self._rotations:
            accepted = [rotations.rotate(moves, generator) for _ in range(self._rotations)]
            info["rotated"] = torch.stack(accepted).sum(0, dtype=torch.float64)
        if self._jumps:
            info["split_or_merged"] = splits.split_or_merge(moves, generator)
            info["born_or_died"] = births.birth_or_death(moves, generator)

        rows = Observations.of(params, model.x, y, observed)
        regression = factor_regression(model, params)
        columns.draw_columns(model, params, rows, regression, order, generator, moves.shifts)
        regressions.draw_slopes(setting, params, rows.means, regression, generator)
        if observed is not None:
            y, _ = model.outputs(params, matching, generator)
        regressions.draw_outputs(setting, params, y, generator)
        scales.rescale(setting, params, generator)
        buffet.draw_parameters(setting, params, generator)
        return info

    def refresh_empty(self, params: Parameters, generator: Generator) -> None:
        buffet.refresh_empty(self._setting, params, generator)
