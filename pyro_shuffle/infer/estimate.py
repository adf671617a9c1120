"""What a method hands back."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import pandas as pd
import torch
from torch import Tensor

from pyro_shuffle.errors import Finding
from pyro_shuffle.infer.plan import Plan
from pyro_shuffle.matching.counts import PairProbabilities
from pyro_shuffle.program.density import State
from pyro_shuffle.program.target import Target


@dataclass(frozen=True, eq=False, kw_only=True)
class Estimate:
    """The outcome of a fit: a `Mode`, or `Draws`."""

    target: Target  # the model that the points belong to, in the form that the method gave it
    points: Tensor  # (chain, draw, P)
    with_rows: bool = True  # whether `points` hold the per-row sites
    predictors: Tensor  # (E, P): the points, less their per-row sites, whose predictions are averaged
    states: State  # some whole points, each with a matching that goes with it
    plan: Plan
    history: pd.DataFrame
    findings: list[Finding]  # those that only the method can see


class Starts(NamedTuple):
    """Where each start of a search ended."""

    points: Tensor  # (starts, P)
    log_densities: Tensor  # (starts,)


@dataclass(frozen=True, eq=False, kw_only=True)
class Mode(Estimate):
    """One point, as (1, 1, P)."""

    starts: Starts | None = None  # None if the method has only one


@dataclass(frozen=True, eq=False, kw_only=True)
class Draws(Estimate):
    """Draws from a posterior, or from an approximation to it."""

    pairs: PairProbabilities
    imputed: Tensor | None = None  # the posterior means of the missing cells, where `states` are too few to give them


@dataclass(frozen=True, eq=False, kw_only=True)
class Chains(Draws):
    """Draws from Markov chains, whose convergence can be judged. `states` hold every chain's at one draw, in turn."""

    traces: dict[str, Tensor]  # more quantities (chain, draw, ...) on which to judge it
    derived: dict[str, Tensor]  # draws of the values that `points` are not enough to rebuild

    @property
    def visits(self) -> Tensor | None:
        """(chain, draw): the number of each draw's mode, if a search found several."""
        if "mode" not in self.history:
            return None
        return self.points.new_tensor(self.history["mode"].to_numpy(), dtype=torch.long).view(len(self.points), -1)


@dataclass(frozen=True, eq=False, kw_only=True)
class Pooled(Chains):
    """A model's draws given each of the pairings that the chains of a linking model drew."""

    paired_sds: dict[str, Tensor]  # each shared value's deviation given one pairing
    contexts: Tensor | None = None  # (chain, pairing, C) the linking model's `context`, over its prior deviation
