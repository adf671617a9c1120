"""The columns of the linking model, built from everything that is known of the inputs.

Their number is bounded, apart from one slope for each feature. Where a bound leaves variables out, those stay whose
groups' means follow the outputs' most closely.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np
import pandas as pd

_WAVES = 4  # columns of a curve
_MOST_CURVES = 6
_MOST_FACTORS = 5  # features whose products are terms
_MOST_CONTEXTS = 20
_MOST_NOISE_FEATURES = 6
_MOST_NOISE_KEYS = 3
_MOST_COLUMNS = 40  # from the other variables that vary within groups, and again from those that do not
_ROWS_PER_COLUMN = 8
_RIDGE = 0.05  # keeps the whitening of collinear features mild
_CLIP = 2.5  # standard deviations, for a feature in a product or in the noise


class Term(NamedTuple):
    """Columns whose coefficients share a scale. Their variances sum to 1, so the scale is the size of the term."""

    name: str
    columns: np.ndarray
    expected_size: float  # the mean of the scale's prior, as a share of the outputs' spread


class Terms(NamedTuple):
    """For N real inputs in G groups."""

    of_rows: list[Term]  # each (N, ...); the first is the features' slopes
    of_groups: list[Term]  # each (G, ...)
    typical: np.ndarray  # (G, R): the columns of `of_rows` that a new row of each group is expected to have
    context: np.ndarray  # (G, C): each group's expected variables
    noise: np.ndarray  # (N, Q)
    slopes: np.ndarray  # (d, d): turns the first term's coefficients into slopes on the standardised features


class Grouping:
    """The groups of the real inputs. A group may be empty."""

    def __init__(self, codes: np.ndarray, count: int) -> None:
        self.codes = codes
        self.sizes = np.bincount(codes, minlength=count)
        self.used = int(np.count_nonzero(self.sizes))

    def means(self, columns: np.ndarray) -> np.ndarray:
        sums = np.zeros((len(self.sizes), columns.shape[1]))
        np.add.at(sums, self.codes, columns)
        return sums / self.sizes.clip(min=1)[:, None]

    def expected(self, columns: np.ndarray) -> np.ndarray:
        """Each group's means of centred columns, shrunk as random effects are. Chance differences shrink to about 0."""
        rows = len(self.codes)
        means = self.means(columns)
        if self.used < 2:
            return np.zeros_like(means)
        within = np.square(columns - means[self.codes]).sum(0) / max(rows - self.used, 1)
        excess = self.sizes @ np.square(means) - (self.used - 1) * within
        between = excess.clip(min=0) / (rows - self.sizes @ self.sizes / rows)
        signal = between * self.sizes[:, None]
        return means * signal / (signal + within + 1e-12)

    def is_constant(self, variable: pd.Series) -> bool:
        """Whether the variable describes groups, not rows."""
        return self.used > 1 and bool((variable.groupby(self.codes).nunique(dropna=False) <= 1).all())


def build_terms(
    x: np.ndarray, others: pd.DataFrame, grouping: Grouping, guide: np.ndarray, weights: np.ndarray | None = None
) -> Terms:
    """The terms for features `x` (N, d) and `others`, whose columns are floats with NaN or categoricals.

    `guide` (N,) is the mean score of the outputs that each input may have. It only ranks the variables. With
    survey `weights` (N,) the slopes may vary with those, or else heavy rows would get the light ones' slopes.
    """
    x = _standardised(x)
    rows = len(x)
    variances, axes = np.linalg.eigh(x.T @ x / rows)
    whitening = axes / np.sqrt(variances + _RIDGE) @ axes.T
    slopes = whitening / np.sqrt(max((x @ whitening).var(0).sum(), 1e-12))
    ranked = np.argsort(-np.abs(guide @ x), kind="stable")
    ranked = ranked[x[:, ranked].any(0)]
    tame = _standardised(x.clip(-_CLIP, _CLIP))

    of_rows = [Term("slopes", x @ slopes, 0.7)]
    curves = {feature: _curve(x[:, feature]) for feature in ranked[: 3 * _MOST_CURVES]}
    for feature in sorted([feature for feature in curves if curves[feature].size][:_MOST_CURVES]):
        of_rows.append(Term(f"curve in feature {feature}", _unit(curves[feature]), 0.12))
    products = _products(tame[:, np.sort(ranked[:_MOST_FACTORS])], x)
    if products.size:
        of_rows.append(Term("products", _unit(products), 0.08))
    if weights is not None:
        heaviness = _standardised(weights[:, None]).clip(-_CLIP, _CLIP)
        by_weight = _less_linear(heaviness * tame[:, np.sort(ranked[:_MOST_CONTEXTS])], x)
        if by_weight.size:
            of_rows.append(Term("slopes by survey weight", _unit(by_weight), 0.24))

    usable = [variable for _, variable in others.items() if _is_usable(variable, grouping)]
    is_key = [grouping.is_constant(variable) for variable in usable]
    budget = min(max(rows // _ROWS_PER_COLUMN, _WAVES + 1), _MOST_COLUMNS)
    keys = _other_terms(list(itertools.compress(usable, is_key)), guide, budget)
    varying = _other_terms(list(itertools.compress(usable, np.logical_not(is_key))), guide, budget)
    of_rows += varying

    whitened = (grouping.expected(x) @ whitening)[:, np.sort(ranked[:_MOST_CONTEXTS])]
    context = np.column_stack([whitened, grouping.expected(_first_columns(varying[:_MOST_CONTEXTS], rows))])
    context = context[:, context.any(0)] * min(np.sqrt(3 / max(context.shape[1], 1)), 1.0)
    noise = [tame[:, np.sort(ranked[:_MOST_NOISE_FEATURES])], _first_columns(keys[:_MOST_NOISE_KEYS], rows) / 2]
    return Terms(
        of_rows=of_rows,
        of_groups=[term._replace(columns=grouping.means(term.columns)) for term in keys],
        typical=grouping.expected(np.column_stack([term.columns for term in of_rows])),
        context=context,
        noise=np.column_stack(noise),
        slopes=slopes,
    )


def _is_usable(variable: pd.Series, grouping: Grouping) -> bool:
    """A category for nearly every group says no more than the groups' own effects do."""
    levels = variable.nunique(dropna=False)
    if levels < 2:
        return False
    return _is_number(variable) or not grouping.is_constant(variable) or levels <= grouping.used / 2


def _is_number(variable: pd.Series) -> bool:
    return pd.api.types.is_float_dtype(variable)


def _other_terms(variables: list[pd.Series], guide: np.ndarray, budget: int) -> list[Term]:
    """A term for each variable, with `budget` columns in all."""
    if len(variables) > budget:
        strengths = [_strength(_columns(variable, _WAVES + 1), guide) for variable in variables]
        variables = [variables[place] for place in np.argsort(strengths, kind="stable")[::-1][:budget]]
    # Variables that need few columns go first, and leave their spare ones to the rest.
    variables = sorted(variables, key=lambda variable: _WAVES if _is_number(variable) else variable.nunique())
    size = 0.24 * min(np.sqrt(3 / max(len(variables), 1)), 1.0)
    terms = []
    for place, variable in enumerate(variables):
        columns = _columns(variable, budget // (len(variables) - place))
        budget -= columns.shape[1]
        terms.append(Term(str(variable.name), _unit(columns), size))
    return terms


def _columns(variable: pd.Series, most: int) -> np.ndarray:
    """Centred columns: a number's line, whether it is missing, and its curve; or the commonest categories."""
    if not _is_number(variable):
        codes = pd.factorize(variable, use_na_sentinel=False)[0]
        counts = np.bincount(codes)
        commonest = np.argsort(-counts, kind="stable")[: 1 if len(counts) == 2 else most]
        indicators = (codes[:, None] == commonest).astype(float)
        return indicators - indicators.mean(0)
    filled = variable.fillna(variable.mean()).to_numpy(float)
    plain = _standardised(np.column_stack([filled, variable.isna()]))
    return np.column_stack([plain[:, plain.any(0)], 0.7 * _curve(plain[:, 0])])[:, :most]


def _strength(columns: np.ndarray, guide: np.ndarray) -> float:
    return float(np.abs(guide @ _standardised(columns)).max())


def _first_columns(terms: list[Term], rows: int) -> np.ndarray:
    return _standardised(np.column_stack([np.empty((rows, 0)), *(term.columns[:, 0] for term in terms)]))


def _curve(values: np.ndarray) -> np.ndarray:
    """Cosines of a variable's rank, made orthogonal to it and to each other. The k-th has a deviation of 1 / k."""
    rows = len(values)
    orders = np.arange(1, min(_WAVES, len(np.unique(values)) - 2) + 1)
    if not len(orders):
        return np.empty((rows, 0))
    ranks = (pd.Series(values).rank().to_numpy() - 0.5) / rows
    basis, triangle = np.linalg.qr(np.column_stack([np.ones(rows), values, np.cos(np.pi * np.outer(ranks, orders))]))
    return (basis * np.sign(triangle.diagonal()))[:, 2:] * np.sqrt(rows) / orders


def _products(factors: np.ndarray, x: np.ndarray) -> np.ndarray:
    """The products of pairs of `factors`, less what is linear in `x`."""
    pairs = [left * right for left, right in itertools.combinations(factors.T, 2)]
    if not pairs:
        return np.empty((len(x), 0))
    return _less_linear(np.column_stack(pairs), x)


def _less_linear(products: np.ndarray, x: np.ndarray) -> np.ndarray:
    products = products - products.mean(0)
    products -= x @ np.linalg.lstsq(x, products, rcond=1e-8)[0]
    return products[:, products.var(0) > 1e-8]


def _standardised(columns: np.ndarray) -> np.ndarray:
    """A constant column becomes zeros."""
    centred = columns - columns.mean(0)
    return centred / np.where(np.ptp(columns, axis=0) > 0, centred.std(0), np.inf)


def _unit(columns: np.ndarray) -> np.ndarray:
    return columns / np.sqrt(columns.var(0).sum())
