"""A finished fit, as the diagnostics, the pictures and the saved file see it."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyro_shuffle.data.records import input_view
from pyro_shuffle.data.rows import Rows
from pyro_shuffle.infer.engine import Engine
from pyro_shuffle.infer.estimate import Chains, Draws, Estimate, Mode
from pyro_shuffle.matching.counts import PairProbabilities
from pyro_shuffle.matching.probabilities import pair_probabilities
from pyro_shuffle.posterior import predictions
from pyro_shuffle.posterior.owners import with_owners
from pyro_shuffle.posterior.values import evenly, site_values
from pyro_shuffle.program.isolation import isolated, own_stream
from pyro_shuffle.program.target import Target
from pyro_shuffle.progress import working


@dataclass(eq=False)
class Fit:
    """An estimate, with the engine and the seed that answer questions to it. Each gets the same answer every time."""

    estimate: Estimate
    engine: Engine
    seed: int
    known_pairs: PairProbabilities | None = None  # `pairs`, once it has been worked out
    linking: Fit | None = None  # that of the linking model, if the estimate has two stages
    known_averages: dict[Any, Any] = field(default_factory=dict)  # those of `effects.Averages` so far

    @property
    def target(self) -> Target:
        return self.estimate.target

    @property
    def rows(self) -> Rows:
        return self.estimate.target.rows

    @property
    def spare_columns(self) -> list[Hashable]:
        """The inputs' columns that helped to find the pairs without being named. Only a built-in linker reads any."""
        is_built_in = any(site.linking for site in self.linker.target.sites.values())
        return list(self.rows.auxiliary) if is_built_in and self.rows.auxiliary is not None else []

    @property
    def linker(self) -> Fit:
        """The fit that draws the pairs."""
        return self.linking or self

    @property
    def is_mode(self) -> bool:
        return isinstance(self.estimate, Mode)

    def isolated(self) -> AbstractContextManager[None]:
        """The scope in which to run the model."""
        return isolated(self.rows, self.seed)

    def generator(self) -> torch.Generator:
        return own_stream(self.rows, self.seed)

    def posterior(self) -> dict[str, np.ndarray]:
        """Each site's draws (chain, draw, ...), in the data's units."""
        estimate = self.estimate
        with self.isolated():
            values = site_values(self.target, estimate.points, estimate.with_rows)
        if isinstance(estimate, Chains):
            values |= estimate.derived
        return {name: value.cpu().numpy() for name, value in values.items()}

    @property
    def pairs(self) -> PairProbabilities:
        """How likely each input is to be each output's partner."""
        if self.linking is not None:
            return self.linking.pairs
        if self.known_pairs is None:
            with working("weighing the pairs"), self.isolated():
                self.known_pairs = self._find_pairs()
        return self.known_pairs

    def _find_pairs(self) -> PairProbabilities:
        states = self.estimate.states
        generator = self.generator()
        if isinstance(self.estimate, Draws):
            pairs = self.estimate.pairs
        else:
            pairs = pair_probabilities(self.target.run(states.point[0]).pairs, states.matching[0], generator)
        if self.rows.is_linked:
            return with_owners(self.target, self.engine, states.point, pairs, generator)
        return pairs

    def row_draws(
        self,
        x: Any,
        extras: Mapping[str, Any] | None,
        noise: bool,
        count: int | None = None,
        points: Tensor | None = None,
        jointly: bool = False,
    ) -> Iterator[np.ndarray]:
        """For some new rows at a time, `count` draws that are spread evenly over the points, or one for each.

        Only if they are drawn `jointly` do all the rows of a new level share its effects.
        """
        view = input_view(self.rows, x, extras)
        target = self.target.for_new_rows(means=not noise)
        points = self.estimate.predictors if points is None else points
        count = count or len(points)
        if count < len(points):
            points = evenly(points, count)
        elif self.target.has_row_sites or predictions.has_new_levels(view):  # each draw needs its own of those
            points = points.repeat(-(-count // len(points)), 1)
        for index, part in enumerate(predictions.row_chunks(view, count, jointly)):
            with isolated(view, self.seed + index):
                found = predictions.row_draws(target, points, part, noise, -(-count // len(points)))
            yield found[np.linspace(0, len(found) - 1, count).round().astype(int)].cpu().numpy()
