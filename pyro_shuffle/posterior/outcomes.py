"""What a fit's outputs are, and the quantities of them that a reader asks about: means, or categories' chances."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Categorical, Distribution

from pyro_shuffle.data.records import input_view
from pyro_shuffle.data.rows import Rows
from pyro_shuffle.distributions.categories import OverCategories
from pyro_shuffle.distributions.family import FamilyDistribution
from pyro_shuffle.distributions.mismatch import of_true_pairs
from pyro_shuffle.distributions.mixed import Mixed
from pyro_shuffle.distributions.outputs import cells
from pyro_shuffle.models.likelihoods import Likelihood
from pyro_shuffle.models.regression import ShuffledRegression
from pyro_shuffle.posterior.fit import Fit
from pyro_shuffle.posterior.predictions import mean_of, row_chunks
from pyro_shuffle.posterior.values import evenly
from pyro_shuffle.program.isolation import isolated
from pyro_shuffle.program.points import over_points
from pyro_shuffle.program.target import Target


def likelihood_of(fit: Fit) -> Likelihood | None:
    """None for any other program than the built-in regression."""
    program = fit.target.program
    return program.likelihood if isinstance(program, ShuffledRegression) else None


def kind(fit: Fit) -> str:
    """What y holds, as in `Likelihood.outputs`."""
    likelihood = likelihood_of(fit)
    return "numbers" if likelihood is None else likelihood.outputs


def is_censored(fit: Fit) -> bool:
    """Whether y is (time, event)."""
    return kind(fit) == "censored"


def holds_trials(fit: Fit) -> bool:
    """Whether y is (successes, trials)."""
    likelihood = likelihood_of(fit)
    return likelihood is not None and likelihood.outputs == "trials" and likelihood.trials is None


def output_names(rows: Rows) -> list[Any]:
    columns = rows.names.y.columns
    shape = rows.scaling.y.mean.shape
    if columns is not None:
        return list(columns)
    return [f"y[{i}]" for i in range(shape[0])] if shape else ["y"]


def words(rows: Rows, output: int) -> list[str] | None:
    """Those for which a column of y holds codes, if it does."""
    encoding = rows.names.encoding
    name = output_names(rows)[output]
    return next((target.levels for target in encoding.targets if target.name == name), None) if encoding else None


def is_binary(rows: Rows, output: int) -> bool:
    """Whether a column of y holds only 0 and 1."""
    assert rows.y is not None
    values = rows.y.reshape(len(rows.y), -1)[:, output]
    return bool(((values == 0) | (values == 1) | values.isnan()).all())


def _some_cells(fit: Fit) -> Distribution:
    """The distribution of the cells of a few rows, at one point."""
    some = fit.rows.head(2)
    with fit.isolated():
        return cells(of_true_pairs(fit.target.for_new_rows().run(fit.estimate.predictors[0], some).fn))


def predictor_units(fit: Fit) -> np.ndarray:
    """Each output's standard deviation, or 1 where a factor model predicts it through a link."""
    fn = _some_cells(fit) if any(site.factor_model for site in fit.target.sites.values()) else None
    return (fn.columns.moments if isinstance(fn, Mixed) else fit.rows.scaling.y).sd.cpu().numpy()


def categories(fit: Fit, output: int = 0) -> dict[float, str] | None:
    """Each category's name, by its value in y. None unless the likelihood is one over categories."""
    fn = _some_cells(fit)
    if isinstance(fn, OverCategories):
        return dict(zip(fn.categories.values.tolist(), fn.categories.labels, strict=True))
    if not isinstance(fn, Categorical):
        return None
    known = words(fit.rows, output) or []
    return {float(code): known[code] if code < len(known) else str(code) for code in range(fn.probs.shape[-1])}


def binary_categories(fit: Fit, output: int) -> dict[float, str] | None:
    """The same for an output that is 0 or 1, and is not part of a censored time or of some trials."""
    if kind(fit) != "numbers" or not is_binary(fit.rows, output):
        return None
    return dict(zip((0.0, 1.0), words(fit.rows, output) or ["0", "1"], strict=True))


def response_names(fit: Fit) -> list[Any]:
    """A name for each of the leading columns of `responses`, such as income, or health=good."""
    names = output_names(fit.rows)
    if holds_trials(fit):
        return names[:1]
    if categories(fit) is None:
        return names
    return [f"{name}={label}" for place, name in enumerate(names) for label in (categories(fit, place) or {}).values()]


def responses(fn: Distribution, samples: int) -> Tensor:
    """(N, Q): the prediction of each output, or the probability of each category. A mean may take some `samples`."""
    fn = of_true_pairs(fn)
    single = cells(fn)
    if isinstance(single, OverCategories):
        values = single.probabilities
    elif isinstance(single, Categorical):
        values = single.probs
    else:
        values = single.prediction if isinstance(single, FamilyDistribution) else mean_of(fn, samples)
    return values.reshape(len(values), -1)


def category_draws(
    fit: Fit, x: Any, extras: Mapping[str, Any] | None, count: int | None = None
) -> Iterator[np.ndarray]:
    """(E, n, Q) for some new rows at a time: the categories' probabilities at each point, or `count` joint draws."""
    view = input_view(fit.rows, x, extras)
    target = fit.target.for_new_rows(means=True)
    points = fit.estimate.predictors
    if count is not None:
        points = evenly(points.repeat_interleave(-(-count // len(points)), 0), count)
    width = len(response_names(fit))
    for index, part in enumerate(row_chunks(view, len(points) * width, jointly=count is not None)):
        with isolated(view, fit.seed + index):
            found = over_points(partial(_responses_at, target, part), points, len(part) * width)
            draws = torch.cat([one["y"] for one in found])
        yield draws.cpu().numpy()


def _responses_at(target: Target, rows: Rows, point: Tensor) -> dict[str, Tensor]:
    return {"y": responses(target.run(point, rows).fn, 1)}


def scale_name(fit: Fit, shown: Sequence[Any]) -> str:
    """What some of the `response_names` measure, such as "probability of smoker=yes"."""
    names = output_names(fit.rows)
    if categories(fit) is not None:
        return f"probability of {shown[0]}" if len(shown) == 1 else f"probability of each category of {names[0]}"
    if is_censored(fit):
        parts = [f"restricted mean {name}" if name == names[0] else f"risk of {name} in follow-up" for name in shown]
        return " and the ".join(parts)
    if holds_trials(fit):
        return f"share of {names[0]}"
    if len(shown) > 1:
        return "mean of each output"
    labels = binary_categories(fit, names.index(shown[0]))
    return f"mean {shown[0]}" if labels is None else f"probability of {shown[0]}={labels[1]}"
