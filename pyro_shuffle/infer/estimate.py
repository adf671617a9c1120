"""What a method hands back."""

from __future__ import annotations

from typing import NamedTuple

import pandas as pd
from torch import Tensor

from pyro_shuffle.errors import Finding
from pyro_shuffle.infer.plan import Plan
from pyro_shuffle.program.density import State
from pyro_shuffle.program.target import Target


class Estimate(NamedTuple):
    """The outcome of a fit."""

    points: Tensor  # (chain, draw, P)
    predictors: Tensor  # (E, P): the points, less their per-row sites, whose predictions are averaged
    states: State  # some whole points, each with a matching that goes with it
    plan: Plan
    history: pd.DataFrame
    findings: list[Finding]  # those that only the method can see
    pairs: tuple[Tensor, Tensor, Tensor] | None = None  # outputs, inputs, probabilities; None for a mode
    with_rows: bool = True  # whether `points` hold the per-row sites
    imputed: Tensor | None = None  # the posterior means of the missing cells, where `states` are too few to give them
    target: Target | None = None  # the model that the points belong to, if the method changed its form
    traces: dict[str, Tensor] | None = None  # for MCMC: more quantities (chain, draw, ...) on which to judge it
    derived: dict[str, Tensor] | None = None  # draws of the values that `points` are not enough to rebuild
    rivals: tuple[Tensor, Tensor] | None = None  # for a mode: where each start ended, and its log density
