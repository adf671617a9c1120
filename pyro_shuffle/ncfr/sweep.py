"""The sweep in torch, which takes every form of the model: steps 1 to 6 in docs/mathematics_ncfr.md."""

from __future__ import annotations

import torch
from torch import Generator, Tensor

from pyro_shuffle.infer.kernel import Info
from pyro_shuffle.ncfr.moves import births, buffet, regressions, rotations, scales, singletons, splits
from pyro_shuffle.ncfr.moves.columns import Observations, Regression, draw_columns
from pyro_shuffle.ncfr.moves.gates import draw_gate_median, draw_gates
from pyro_shuffle.ncfr.options import SINGLE_ROW_BIRTHS, Options
from pyro_shuffle.ncfr.pace import Pace
from pyro_shuffle.ncfr.parameters import Parameters
from pyro_shuffle.ncfr.reader import Reader

SPARE_SLOTS = 2  # one for a split, and one for a birth
_LAST_PENALTY = 10  # on the log acceptance ratio of an annealed birth, as warm-up ends

Order = list[int] | Tensor
"""Of the slots' turns: on the host for torch's loop, and on the device for Triton's."""


def on_host(order: Order) -> list[int]:
    return order if isinstance(order, list) else order.tolist()


class Sweep:
    """Updates all the sites but the pairs, given Normal outputs. The quicker sweeps replace some of its methods."""

    def __init__(self, model: Reader, options: Options, pace: Pace) -> None:
        self.model = model
        self.options = options
        self.pace = pace

    def describe_factors(self) -> str:
        return "Gibbs, one factor at a time for all rows at once"

    def describe_gates(self) -> str:
        return "HMC given the switches, all factors at once"

    def width(self, most: int) -> int:
        """W: slots enough for whatever one sweep can make of `most` factors, so that leaving out the rest is exact."""
        if self.options.births in SINGLE_ROW_BIRTHS:
            return self.model.slots
        return min(most + SPARE_SLOTS, self.model.slots)

    def __call__(self, model: Reader, params: Parameters, matching: Tensor, order: Order, generator: Generator) -> Info:
        """Update `params`, but for their empty slots. This `model` has the chains' phantoms and working outputs."""
        info = Info()
        y, observed = model.outputs(params, matching, generator)
        rows = Observations.of(params, model.x, y, observed)
        if params.gated:
            info["gates_moved"] = draw_gates(model, params, generator)
        elif model.sparse:
            buffet.draw_rates(model, params, generator)
        if model.sparse:
            info |= self.move_factors(params, rows, generator)
        regression = regressions.factor_regression(model, params)
        self.draw_columns(params, rows, regression, order, generator)
        regressions.draw_slopes(model, params, rows.means, regression, generator)
        if observed is not None:  # rows with no outputs were integrated out above
            y, _ = model.outputs(params, matching, generator)
        regressions.draw_outputs(model, params, y, generator)
        scales.rescale(model, params, generator)
        if model.sparse:
            buffet.draw_parameters(model, params, generator)
        if "gate_median" in model.updated:
            draw_gate_median(model, params, generator)
        return info

    def move_factors(self, params: Parameters, rows: Observations, generator: Generator) -> Info:
        """Step 3: the moves of whole factors."""
        model = self.model
        options = self.options
        info = Info()
        has_two_slots = params.usage.shape[1] > 1
        if has_two_slots and options.rotations and {"loadings", "slopes", "factor_mean"} <= model.updated:
            accepted = [rotations.rotate(model, params, rows, generator) for _ in range(options.rotations)]
            info["rotated"] = torch.stack(accepted).double().sum(0)
        if has_two_slots and options.births == "data":
            # The split comes first, since it needs the slots in random order, which a death spoils.
            info["split_or_merged"] = splits.split_or_merge(model, params, rows, generator)
            info["born_or_died"] = births.birth_or_death(model, params, rows, generator)
        elif params.gated and options.births == "data":  # single-row births assume constant gates
            info["born_or_died"] = births.birth_or_death_in_one_slot(model, params, rows, generator)
        elif options.births != "none":
            spike = 0.0
            if options.births == "spike_and_slab":
                spike = min(singletons.SPIKES / model.num_rows, 0.5)
            penalty = 0.0
            if options.births == "annealed" and self.pace.calls < options.warmup:
                penalty = _LAST_PENALTY * self.pace.calls / options.warmup
            info["born_or_died"] = singletons.replace_singletons(params, rows, spike, penalty, generator) > 0
        return info

    def draw_columns(
        self, params: Parameters, rows: Observations, regression: Regression, order: Order, generator: Generator
    ) -> None:
        """Step 4."""
        draw_columns(params, rows, self.model.sparse, generator, regression, order=on_host(order))

    def refresh_empty(self, params: Parameters, generator: Generator) -> None:
        """`params` hold all the slots."""
        if self.model.sparse:
            buffet.refresh_empty(self.model, params, generator)
