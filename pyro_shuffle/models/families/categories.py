"""Families for outputs that are categories."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyro.distributions as dist
import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch.distributions import Distribution, constraints

from pyro_shuffle.compat import is_deterministic
from pyro_shuffle.data import Data
from pyro_shuffle.data.rows import Rows
from pyro_shuffle.data.scaling import Moments
from pyro_shuffle.distributions import categories
from pyro_shuffle.distributions.categories import Categories
from pyro_shuffle.distributions.rising import Rising
from pyro_shuffle.errors import DataError
from pyro_shuffle.models.families import base
from pyro_shuffle.models.families.base import Family, Predictor
from pyro_shuffle.models.priors import Coordinates, Sites
from pyro_shuffle.tables.encoding import Column
from pyro_shuffle.tables.notes import listed

_MOST_CATEGORIES = 100
_CUTPOINTS = "cutpoints"


def _target(rows: Rows) -> Column:
    return base.target_columns(rows)[0]


def _categories(rows: Rows) -> Categories:
    y = base.observed_outputs(rows)
    assert y is not None
    values, counts = y.unique(return_counts=True)
    words = _target(rows).levels
    labels = [f"{value:.15g}" if words is None else words[int(value)] for value in values.tolist()]
    return Categories(values, counts.double() / len(y), labels)


def fitted_categories(rows: Rows) -> Categories:
    """The distinct values of the fitted outputs (N,), with their names."""
    return base.learned(rows, _categories)


class _OfCategories(Family):
    link = "logit"
    ratio = "odds ratio"

    def check_targets(self, rows: Rows) -> None:
        y = rows.scaling.fitted_y
        if y is None:
            raise DataError(
                f"likelihood={self.name!r} takes its categories from y. Pass some outputs, even to simulate."
            )
        if y.dim() != 1:
            raise DataError(
                f"likelihood={self.name!r} takes one column of categories, but y has shape "
                f"{(rows.num_outputs, *y.shape[1:])}. Pass target='name', or an array (N,) of codes."
            )
        count = len(fitted_categories(rows).values)
        if not 2 <= count <= _MOST_CATEGORIES:
            advice = "There is nothing to explain." if count < 2 else "Merge some, or use a likelihood for numbers."
            raise DataError(
                f"The target {_target(rows).name!r} has {count:,} distinct value(s), but likelihood={self.name!r} "
                f"takes from 2 to {_MOST_CATEGORIES}. {advice}"
            )


class _KeepRising(Messenger):
    """Restricts the prior of the cutpoints, whoever chose it, to those that rise."""

    def __init__(self, typical: Tensor) -> None:
        super().__init__()
        self._typical = typical

    def _pyro_sample(self, msg: dict[str, Any]) -> None:
        if msg["name"] == _CUTPOINTS and not is_deterministic(msg) and _is_unbounded(msg["fn"]):
            msg["fn"] = Rising(msg["fn"], self._typical)


def _is_unbounded(prior: Distribution) -> bool:
    support = prior.support
    return getattr(support, "base_constraint", support) is constraints.real


class Ordinal(_OfCategories):
    name = "ordinal"
    text = "Ordinal(P(y <= k-th category) = sigmoid(cutpoints[k] - eta))"
    has_intercept = False
    defaults = {_CUTPOINTS: "Normal(mean(x) @ coef, 5), given that they rise"}

    def describe_centre(self) -> str:
        return "0"

    def check_priors(self, priors: Mapping[str, Any]) -> None:
        prior = priors.get(_CUTPOINTS)
        if isinstance(prior, Distribution):
            if not _is_unbounded(prior) and prior.support is not dist.constraints.ordered_vector:
                raise ValueError(f"priors[{_CUTPOINTS!r}] is bounded. Use one on the whole line, such as a Normal.")
        elif prior is not None and not callable(prior):
            values = np.asarray(prior.cpu() if isinstance(prior, Tensor) else prior)
            if values.ndim != 1 or (np.diff(values) <= 0).any():
                raise ValueError(f"priors[{_CUTPOINTS!r}] is {prior!r}. Give a list of rising numbers.")

    def check_targets(self, rows: Rows) -> None:
        super().check_targets(rows)
        column = _target(rows)
        if column.levels is not None and len(column.levels) > 2 and not column.ordered:
            raise DataError(
                f"The target {column.name!r} holds the words {listed(column.levels, 8)}, whose order is not known. "
                "List them from lowest to highest, as levels=[...], or if they have no order, "
                "pass likelihood='categorical'."
            )

    def eta_moments(self, rows: Rows) -> Moments:
        return base.unit_moments(torch.zeros_like(rows.scaling.y.mean))

    def distribution(self, sites: Sites, predictor: Predictor, data: Data) -> Distribution:
        found = fitted_categories(data.rows)
        centre = predictor.centre[..., None]
        typical = centre + found.shares.cumsum(0)[:-1].logit().to(centre)
        with _KeepRising(typical):
            cutpoints = sites(_CUTPOINTS, typical.shape[-1:], dist.Normal(centre, 5.0), Coordinates(labels=("cut",)))
        return categories.Ordinal(predictor.eta, cutpoints, found)


class Categorical(_OfCategories):
    name = "categorical"
    text = "Categorical(log odds against the first category = eta)"
    outputs = "categories"

    def describe_centre(self) -> str:
        return "log(each category's count / the first's)"

    def eta_moments(self, rows: Rows) -> Moments:
        shares = fitted_categories(rows).shares
        return base.unit_moments((shares[1:] / shares[0]).log())

    def distribution(self, sites: Sites, predictor: Predictor, data: Data) -> Distribution:
        return categories.Categorical(predictor.eta, fitted_categories(data.rows))
