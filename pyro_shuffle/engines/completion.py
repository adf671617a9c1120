"""The engine of the completion model, which draws the pairs where features are carried or missing."""

from __future__ import annotations

from collections.abc import Mapping

from torch import Generator, Tensor

from pyro_shuffle.engines.linking import LinkingEngine
from pyro_shuffle.infer.engine import Matchings
from pyro_shuffle.infer.mcmc.kernels.fused_completion import FusedCompletion
from pyro_shuffle.models import mismatch
from pyro_shuffle.models.completion import MISSING
from pyro_shuffle.program.density import Density, State
from pyro_shuffle.program.target import Target

_HIDDEN = (".term_coef", ".group_effect", ".group_noise", ".level_effect", ".level_lean", ".warp")


class CompletionEngine(LinkingEngine):
    fused_kernel = FusedCompletion

    def quick_matchings(self, target: Target, state: State) -> Matchings | None:
        kernel = FusedCompletion.qualifying(Density(target), state) if target.rows.candidates is None else None
        return kernel.matchings if isinstance(kernel, FusedCompletion) else None

    def watched(self, target: Target, values: Mapping[str, Tensor], generator: Generator) -> dict[str, Tensor]:
        return {name: value for name, value in values.items() if name.endswith(".slopes") or name in mismatch.SITES}

    def hidden(self, target: Target) -> set[str]:
        return {MISSING, *(name for name in target.sites if name.endswith(_HIDDEN))}

    def misfit_advice(self, target: Target) -> str:
        advice = (
            "This is the model that draws the pairs and the missing values. Add what else is known of the rows to the "
            "features, or fit unlike parts of the data apart."
        )
        if target.rows.mismatch is None and not target.rows.is_paired:
            advice += " If some outputs have no partner, build the data by Data.from_tables(..., overlap='partial')."
        return advice
