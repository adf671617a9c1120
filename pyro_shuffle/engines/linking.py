"""The engine of the built-in linking model, most of whose sites matter only through the pairings that they give."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Generator, Tensor

from pyro_shuffle.engines.general import GeneralEngine
from pyro_shuffle.infer.engine import Lengths
from pyro_shuffle.infer.kernel import Kernel
from pyro_shuffle.infer.mcmc.choice import general_kernels
from pyro_shuffle.infer.mcmc.kernels.fused_linking import FusedLinking
from pyro_shuffle.infer.mcmc.starts import require_finite_start
from pyro_shuffle.matching.starts import group_mean_matchings
from pyro_shuffle.models import mismatch
from pyro_shuffle.models.linking import CENSORING
from pyro_shuffle.program.density import Density, State
from pyro_shuffle.program.target import Target

_JITTER = 0.3
_HIDDEN = ("term_coef", "group_effect", "group_noise", "level_effect", "level_lean", "warp")
_WATCHED = ("slopes", *mismatch.SITES)


class LinkingEngine(GeneralEngine):
    takes_init = False
    fused_kernel: type[FusedLinking] = FusedLinking

    def first_state(self, density: Density, chains: int, generator: Generator, fused: bool = False) -> State:
        target = density.target
        points = torch.stack([target.first_point(_JITTER) for _ in range(chains)])
        state = State(points, group_mean_matchings(target.rows, chains, generator))
        kernel = self.fused_kernel.qualifying(density, state) if fused else None
        if kernel is not None:
            return kernel.started(state, generator)
        require_finite_start(density, state)
        return state

    def kernels(self, density: Density, state: State, fused: bool = True) -> list[Kernel]:
        kernel = self.fused_kernel.qualifying(density, state) if fused else None
        return general_kernels(density, state, identified=False) if kernel is None else [kernel]

    def lengths(self, target: Target, fused: bool, quick: bool) -> Lengths:
        if not fused:
            return Lengths(draws=1000, warmup=400, thin=1)
        return Lengths(draws=100, warmup=15, thin=1)

    def watched(self, target: Target, values: Mapping[str, Tensor], generator: Generator) -> dict[str, Tensor]:
        return {name: value for name, value in values.items() if name in _WATCHED}

    def comparable(self, target: Target, names: list[str]) -> list[str]:
        return []

    def hidden(self, target: Target) -> set[str]:
        return super().hidden(target) | {prefix + name for prefix in ("", CENSORING) for name in _HIDDEN}

    def misfit_advice(self, target: Target) -> str:
        advice = (
            "This is the linking model, on which the pairs rest. Add what else is known of the rows to the inputs' "
            "table, where it need not be among features=..., or fit unlike parts of the data apart."
        )
        if target.rows.mismatch is None and not target.rows.is_paired:
            advice += " If some outputs have no partner, build the data by Data.from_tables(..., overlap='partial')."
        return advice
