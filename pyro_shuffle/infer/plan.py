"""What a method hands back: its points, and a record of what ran."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import pandas as pd
from torch import Tensor

from pyro_shuffle.errors import Finding
from pyro_shuffle.infer.compiled import Compiled
from pyro_shuffle.infer.density import State
from pyro_shuffle.infer.target import Target


class Step(NamedTuple):
    """One update, the sites that it ran on, and whether it is free of any approximation."""

    sites: tuple[str, ...]
    update: str
    exact: bool


@dataclass
class Plan:
    """Which update ran on which site, and whether it is exact. Print it."""

    method: str
    steps: list[Step] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def __repr__(self) -> str:
        steps = [
            f"  {', '.join(step.sites)}: {step.update} [{'exact' if step.exact else 'approximate'}]"
            for step in self.steps
            if step.sites
        ]
        return "\n".join([self.method, *steps, *(f"  - {note}" for note in self.notes)])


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


def back_end(*functions: Compiled | None) -> str:
    """A note on how the model was run."""
    for function in functions:
        if function is not None and function.refusal is not None:
            return f"the model ran eagerly, which is slower, because it could not be compiled: {function.refusal}"
    return "the model ran as a compiled graph, checked against the eager model"
