"""Average marginal effects: how the prediction, averaged over the fitted inputs, moves with one raw column.

With m the mean output at one draw of the parameters, and weights w that sum to 1, that draw's effect is

    sum_i w_i [m(row i with the category) - m(row i with the baseline)]      for a category, and
    sum_i w_i [m(row i with x_i + h) - m(row i with x_i - h)] / 2h           for a number.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyro_shuffle.data.rows import Rows
from pyro_shuffle.posterior import outcomes, summary
from pyro_shuffle.posterior.fit import Fit
from pyro_shuffle.posterior.raw_columns import RawColumn, inputs_of, places_of
from pyro_shuffle.posterior.values import evenly
from pyro_shuffle.program.isolation import isolated
from pyro_shuffle.program.points import over_points
from pyro_shuffle.progress import counting

_CELLS = 4_000_000  # draws times rows, above which the draws are thinned
_FEWEST_DRAWS = 1000
_STEPS = {torch.float64: 1e-5, torch.float32: 1e-2}  # h, in standard deviations of the column
_WIDE_STEP = 0.25  # the same, where the mean jumps or has to be simulated
_SURVIVAL_WIDTH = 30  # numbers behind the area under one survival curve
_ROUNDS = 16  # of a mean that has to be simulated
_SAMPLES = 4000  # of each row's output in a round, over all the draws, where its mean has no formula


class Effect(NamedTuple):
    """A number's slope, or one category's contrast with the baseline."""

    name: str  # such as age, or region=South
    contrast: str  # in words
    draws: np.ndarray  # (E, Q), for each of the `outcomes.response_names`


class Averages:
    """A fit's predictions, averaged over its real inputs while one raw column is changed."""

    def __init__(self, fit: Fit, draws: int | None = None) -> None:
        rows = fit.rows
        self.fit = fit
        self.inputs = inputs_of(rows)
        self.points = evenly(fit.estimate.predictors, draws or max(_CELLS // rows.num_inputs, _FEWEST_DRAWS))
        self.responses = outcomes.response_names(fit)
        self._target = fit.target.for_new_rows(means=True)
        weights = np.ones(rows.num_inputs) if rows.weights is None else rows.weights[: rows.num_inputs].cpu().numpy()
        self._weights = weights / weights.sum(dtype=float)
        self._rounds: int | None = None

    def places(self, columns: Any = None) -> list[int]:
        return places_of(self.inputs, columns)

    def cost(self, evaluations: int) -> int:
        """About how many numbers so many averages compute."""
        width = len(self.responses) + self.fit.target.width + sum(self.fit.target.sizes) // 50
        if outcomes.is_censored(self.fit):
            width += _SURVIVAL_WIDTH
        return evaluations and evaluations * len(self.points) * self.fit.rows.num_inputs * width * self.rounds

    @property
    def rounds(self) -> int:
        """How often each average is repeated. That is once, unless the model's mean has to be simulated."""
        if self._rounds is None:
            values = self.inputs.column(0).values
            first, second = (self._sum(0, values, self._weights, self.points[:1], [seed]) for seed in (0, 1))
            self._rounds = 1 if np.allclose(first, second, rtol=1e-6, atol=0) else _ROUNDS
        return self._rounds

    def at(self, place: int, value: float) -> np.ndarray:
        """(E, Q): the average prediction if every row had one value in a column."""
        values = np.full(len(self._weights), float(value))
        average = partial(self._sum, place, values, self._weights, self.points, range(self.rounds))
        return self._remembered((place, float(value)), average)

    def effects(self, place: int) -> list[Effect]:
        """A number's one, or that of each category but the baseline."""
        column = self.inputs.column(place)
        labels = column.labels
        if labels is None:
            return [self._remembered((place, "slope"), partial(self._slope, place, column))]
        baseline = self.at(place, 0)
        found = []
        for code, label in enumerate(labels[1:], start=1):
            name = str(column.name) if column.is_binary else f"{column.name}={label}"
            found.append(Effect(name, f"{label} against {labels[0]}", self.at(place, code) - baseline))
        return found

    def _remembered(self, key: tuple[int, Any], work_out: Callable[[], Any]) -> Any:
        """A table, a report and a figure ask for the same averages."""
        known = self.fit.known_averages.setdefault(len(self.points), {})
        if key not in known:
            known[key] = work_out()
        return known[key]

    def _slope(self, place: int, column: RawColumn) -> Effect:
        step = _STEPS[self.fit.rows.x.dtype]
        if column.has_steps or self.rounds > 1 or not self._is_smooth(place, column, step):
            return self._wide_slope(place, column)
        return Effect(str(column.name), "slope", self._difference(place, column, _reach(column, step), self.points))

    def _wide_slope(self, place: int, column: RawColumn) -> Effect:
        """Whole numbers move by whole steps, since part of a step across a jump would get all of the jump."""
        values = column.values
        reach = _WIDE_STEP * values.std()
        if (values % 1).any():
            return Effect(
                str(column.name), "slope, over half an sd", self._difference(place, column, reach, self.points)
            )
        if reach >= 1:
            draws = self._difference(place, column, round(reach), self.points)
            return Effect(str(column.name), f"slope, over {2 * round(reach):,} units", draws)
        lower = np.minimum(values, values.max() - 1)
        return Effect(str(column.name), "one more", self._between(place, lower, lower + 1, self.points))

    def _is_smooth(self, place: int, column: RawColumn, step: float) -> bool:
        """A row that lies on a jump has a slope that grows as the step shrinks."""
        near, far = (
            self._difference(place, column, _reach(column, size), self.points[:1]) for size in (step, 3 * step)
        )
        level = self._sum(place, column.values, self._weights, self.points[:1], [0])
        rounding = 10 * torch.finfo(self.fit.rows.x.dtype).eps * np.abs(level) / _reach(column, step).min()
        return bool((np.abs(near - far) <= 0.02 * np.abs(near).max() + rounding).all())

    def _difference(self, place: int, column: RawColumn, reach: np.ndarray | float, points: Tensor) -> np.ndarray:
        """No row leaves the fitted range, outside which a model need not be defined."""
        values = column.values
        ends = [np.clip(values + sign * reach, values.min(), values.max()) for sign in (-1, 1)]
        lower, upper = (torch.tensor(end).to(self.fit.rows.x.dtype).double().numpy() for end in ends)
        if (upper == lower).any():
            raise ValueError(f"The column {column.name!r} varies too little for its size to have a slope. Centre it.")
        return self._between(place, lower, upper, points)

    def _between(self, place: int, lower: np.ndarray, upper: np.ndarray, points: Tensor) -> np.ndarray:
        total = partial(self._sum, weights=self._weights / (upper - lower), points=points, seeds=range(self.rounds))
        return total(place, upper) - total(place, lower)

    def _sum(
        self, place: int, values: np.ndarray, weights: np.ndarray, points: Tensor, seeds: Sequence[int]
    ) -> np.ndarray:
        """(E, Q). Every call draws the same random numbers, so they cancel from a difference."""
        total = np.zeros((len(points), len(self.responses)))
        start = 0
        for view in self.inputs.changed(place, values):
            own = torch.tensor(weights[start : start + len(view)], dtype=torch.float64, device=points.device)
            weighted = partial(self._weighted, view, own, -(-_SAMPLES // len(self.points)))
            cells = len(view) * max(self._target.width // 4, 1) + sum(self._target.sizes) // 4
            for seed in seeds:
                with isolated(view, self.fit.seed + _ROUNDS * start + seed):
                    total += torch.cat([part["y"] for part in over_points(weighted, points, cells)]).cpu().numpy()
            start += len(view)
        if not np.isfinite(total).all():
            raise ValueError(
                f"The mean output is not finite for some rows and draws once {self.inputs.names[place]!r} is changed, "
                "so it has no average. See summary() instead."
            )
        return total / len(seeds)

    def _weighted(self, view: Rows, weights: Tensor, samples: int, point: Tensor) -> dict[str, Tensor]:
        responses = outcomes.responses(self._target.run(point, view).fn, samples)
        return {"y": weights @ responses[:, : len(self.responses)].double()}  # without a column of trials


def _reach(column: RawColumn, step: float) -> np.ndarray:
    """Each row's h. It shrinks near 0 in a positive column, whose logarithm bends sharply there."""
    spread = column.values.std()
    if column.values.min() <= 0 or step > _STEPS[torch.float64] * 10:
        return np.full(len(column.values), step * spread)
    return step * column.values.clip(1e-6 * spread, spread)


def table(averages: Averages, effects: Sequence[Effect], prob: float, contrasts: bool = False) -> pd.DataFrame:
    """A row for each effect, and with several responses for each of those too."""
    ends = summary.tails(prob)
    responses = averages.responses
    draws = np.concatenate([np.zeros((len(averages.points), 0)), *(effect.draws for effect in effects)], 1)
    index = pd.Index([effect.name for effect in effects], name="column")
    if len(responses) > 1:
        index = pd.MultiIndex.from_product([index, responses], names=["column", "output"])
    found = pd.DataFrame({"mean": draws.mean(0)}, index)
    if not averages.fit.is_mode:
        lower, upper = np.quantile(draws, ends, 0) if effects else ([], [])
        found = found.assign(sd=draws.std(0), lower=lower, upper=upper)
    if contrasts:
        found.insert(0, "contrast", [effect.contrast for effect in effects for _ in responses])
    return found


def effects_table(averages: Averages, columns: Any, prob: float, contrasts: bool = False) -> pd.DataFrame:
    summary.tails(prob)  # a bad one is refused before the work
    places = counting(averages.places(columns), "columns")
    effects = [effect for place in places for effect in averages.effects(place)]
    return table(averages, effects, prob, contrasts)
