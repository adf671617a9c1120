"""The completion model for a fit that needs one, or the reason why that fit cannot be made."""

from __future__ import annotations

from typing import Any

from pyro_shuffle.data.completions import what_is_unknown
from pyro_shuffle.engine_choice import choose_engine
from pyro_shuffle.infer.engine import Method
from pyro_shuffle.infer.mcmc.driver import MCMC
from pyro_shuffle.infer.mcmc.kernels.hmc import HMC
from pyro_shuffle.infer.mcmc.kernels.nuts import NUTS
from pyro_shuffle.models.completion import CompletionModel
from pyro_shuffle.models.regression import ShuffledRegression
from pyro_shuffle.program.target import Target


def completion_model(linking: Any, target: Target, method: Method) -> CompletionModel:
    if (obstacle := _obstacle(linking, target, method)) is not None:
        raise ValueError(
            f"In these data {what_is_unknown(target.rows)}. A built-in model draws those values, and yours is fitted "
            f"to each draw. {obstacle} Or use only features that lie complete in the inputs' table."
        )
    model = target.program
    return CompletionModel(isinstance(model, ShuffledRegression) and model.likelihood.outputs == "categories")


def _obstacle(linking: Any, target: Target, method: Method) -> str | None:
    """What stands in the way, and the way out."""
    model = target.program
    if linking == "joint":
        return "With linking='joint' nothing would describe those columns, so leave it out."
    if callable(linking):
        return "Another linking model cannot draw them, so leave out linking=."
    if not isinstance(method, MCMC):
        return f"ps.{type(method).__name__}() cannot do that, so fit by ps.MCMC()."
    if any(type(kernel) not in (HMC, NUTS) for kernel in method.kernels or ()):
        return "Only ps.kernels.HMC and NUTS can do that, so leave the others out of kernels=."
    if target.has_row_sites or not choose_engine(target).is_identified:
        return "That cannot serve a network, or a latent value for each row, so use a model with neither."
    if discrete := [name for name, site in target.sites.items() if site.discrete is not None]:
        return f"That takes HMC, which cannot update the discrete site {discrete[0]!r}, so sum it out."
    if target.weighs_pairs:
        return "The built-in model would not see your log_weight, so leave that out."
    trials = model.likelihood.trials if isinstance(model, ShuffledRegression) else None
    if isinstance(trials, str) and not target.rows.is_paired:
        return "It could pair an output with too few trials, so give the trials as a second target."
    return None
