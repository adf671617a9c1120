"""Collinear features and separating ones, whose coefficients not even the true pairs would determine."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor
from torch.distributions import constraints

from pyro_shuffle.data.rows import Rows
from pyro_shuffle.data.scaling import chunks
from pyro_shuffle.distributions.family import FamilyDistribution
from pyro_shuffle.distributions.mismatch import of_true_pairs
from pyro_shuffle.distributions.outputs import cells
from pyro_shuffle.errors import Finding
from pyro_shuffle.ops.batches import spread_rows
from pyro_shuffle.posterior.fit import Fit
from pyro_shuffle.posterior.values import evenly
from pyro_shuffle.tables.notes import listed

_MOST_FEATURES, _MOST_SEPARATING, _MOST_OUTPUTS = 1000, 200, 20
_COLLINEAR = 1e-5  # the variance of a unit combination of standardised columns; it allows for a rounded copy
_SAMPLE = 5_000  # rows
_MATCHINGS = 8
_BATCH, _ROUNDS = 200, 30  # rows that join the linear program at a time, and how often
_SLACK = 1e-6
_INTERCEPTS = ("intercept", "bias")


def _has_coefficients(fit: Fit) -> bool:
    """Whether the model seems to have a coefficient for each feature, which a user would read."""
    x = fit.rows.x
    sites = fit.target.sites
    if x.dim() != 2 or not fit.engine.is_identified:
        return False
    return any(x.shape[1] in site.shape for name, site in sites.items() if name not in fit.target.per_row)


def _standardised(rows: Rows, x: Tensor) -> Tensor:
    return (x.double() - rows.scaling.x.mean) / rows.scaling.x.sd


def _as_the_priors_see(rows: Rows, x: Tensor) -> Tensor:
    """A formula's priors leave room for columns that are nearly collinear, such as `year` and its square."""
    if rows.names.design is None:
        return _standardised(rows, x)
    matrix = rows.names.design.matrix
    x = x.double()
    centred = x - rows.scaling.x.mean if matrix.intercept else x
    return centred / x.new_tensor(matrix.spreads)


def _names(rows: Rows, columns: Iterable[int]) -> str:
    labels = rows.names.x.columns
    return listed([f"x[{column}]" if labels is None else labels[column] for column in columns], 8)


def collinearity_findings(fit: Fit) -> list[Finding]:
    rows = fit.rows
    if not _has_coefficients(fit) or not 1 < rows.x.shape[1] <= _MOST_FEATURES:
        return []
    x = rows.x[: rows.num_inputs]
    # Most data are cleared by a sample. A rare category can be collinear in that alone.
    if len(x) > _SAMPLE and not _collinear(rows, x[spread_rows(_SAMPLE, len(x), x.device)]):
        return []
    if not (columns := _collinear(rows, x)):
        return []
    if not _may_have_intercept(fit) and _only_sum_to_a_constant(x[:, columns]):
        return []
    message = (
        f"The columns {_names(rows, columns)} are collinear: one is a copy of another, or a weighted sum of others. "
        "The data determine their joint effect, and the priors alone share it out. Leave one of them out."
    )
    return [Finding("unidentified", message)]


def _may_have_intercept(fit: Fit) -> bool:
    """A built-in model labels its coefficients. In another, only a constant column or a site's name can tell."""
    x = fit.rows.x[: fit.rows.num_inputs]
    has_constant = bool(((x.amax(0) == x.amin(0)) & (x[0] != 0)).any())
    sites = fit.target.sites
    return has_constant or any("x" in site.labels or name.endswith(_INTERCEPTS) for name, site in sites.items())


def _only_sum_to_a_constant(x: Tensor) -> bool:
    """As the indicators of all of a category's levels do, which then serve as the intercept."""
    scaled = x.double() / x.double().std(0)
    return bool(torch.linalg.eigvalsh(scaled.T @ scaled / len(x))[0] > _COLLINEAR)


def _collinear(rows: Rows, x: Tensor) -> list[int]:
    """The columns that take part in a linear relation. A constant one is left out: it may be the intercept."""
    varying = (x.amax(0) > x.amin(0)).nonzero()[:, 0]
    parts = (_as_the_priors_see(rows, part)[:, varying] for part in chunks(x))
    products = sum(part.T @ part for part in parts) / len(x)
    assert isinstance(products, Tensor)
    if len(varying) >= len(x) - 1:  # with so few rows there must be relations, so only copies count
        sizes = products.diagonal().sqrt()
        return varying[((products / sizes.outer(sizes)).abs() > 1 - _COLLINEAR).sum(0) > 1].tolist()
    variances, combinations = torch.linalg.eigh(products)
    return varying[combinations[:, variances < _COLLINEAR].norm(dim=1) > 0.02].tolist()


def separation_findings(fit: Fit) -> list[Finding]:
    """For binary outputs; for counts that are 0 wherever a feature says so; and for the like in other families."""
    rows = fit.rows
    states = fit.estimate.states
    if not _has_coefficients(fit) or fit.target.is_unlabelled or rows.x.shape[1] > _MOST_SEPARATING:
        return []
    assert rows.y is not None
    fn = cells(of_true_pairs(fit.target.sample()[0].run(states.point[0]).fn))
    matchings = evenly(states.matching, _MATCHINGS if rows.groups.largest > 1 else 1)
    is_binary = fn.support is constraints.boolean
    if is_binary:
        kinds = "the 0s from the 1s"
        extremities = [rows.y[matching].reshape(len(rows), -1) for matching in matchings]
    elif fn.support is constraints.nonnegative_integer:
        kinds = "rows whose counts are all 0 from the others"
        extremities = [rows.y[matching].reshape(len(rows), -1).clamp(max=0.5) for matching in matchings]
    elif isinstance(fn, FamilyDistribution) and fn.separated:
        kinds = fn.separated
        fn = cells(of_true_pairs(fit.target.run(states.point[0]).fn))  # its trials must be those of all the rows
        extremities = [_extremity(fn, rows.y[matching]) for matching in matchings]
    else:
        return []
    x = _standardised(rows, rows.x[: rows.num_inputs]).cpu().numpy()
    for place in range(min(extremities[0].shape[1], _MOST_OUTPUTS)):
        columns = _always_separating(x, [part[: len(x), place].cpu().numpy() for part in extremities])
        if not columns and is_binary and rows.groups.largest > 1 and rows.y.dim() == 1 and rows.candidates is None:
            columns = _separating_when_sorted(fit, x)
        if columns:
            subject = "column {} separates" if len(columns) == 1 else "columns {} together separate"
            message = (
                f"The {subject.format(_names(rows, columns))} {kinds}, in all of the rows or in one category. The "
                "likelihood then keeps rising as a coefficient grows, so its size comes from the prior alone. Report "
                "only its sign, merge rare categories, or leave out a column that restates the output."
            )
            return [Finding("unidentified", message)]
    return []


def _extremity(fn: FamilyDistribution, y: Tensor) -> Tensor:
    is_missing = y.isnan().any(-1) if fn.event_shape else y.isnan()
    return fn.extremity(y).masked_fill(is_missing.reshape(len(y), -1), torch.nan)


def _always_separating(x: np.ndarray, outputs: list[np.ndarray]) -> list[int]:
    """The columns that separate each of the `outputs`. One matching may separate a rare category by chance."""
    columns = set(range(x.shape[1]))
    for y in outputs:
        columns &= set(_separating(x, y))
        if not columns:
            break
    return sorted(columns)


def _separating_when_sorted(fit: Fit, x: np.ndarray) -> list[int]:
    """The columns that separate all the outputs once each group's 1s go to its likeliest inputs.

    The prior keeps the coefficients finite, so the drawn matchings swap some pairs near the boundary.
    """
    rows = fit.rows
    groups = rows.groups
    assert rows.y is not None
    if rows.real is not None or rows.y.isnan().any():
        return []
    ones = rows.y.argmax().expand(len(rows))
    scores = sum(fit.target.pairs(point, ones) for point in evenly(fit.estimate.states.point, _MATCHINGS))
    assert isinstance(scores, Tensor)
    y = np.empty(len(x))
    y[np.lexsort((scores.cpu().numpy(), groups.of_input.cpu().numpy()))] = rows.y[groups.outputs].cpu().numpy()
    return _separating(x, y, strictly=True)


def _separating(x: np.ndarray, y: np.ndarray, strictly: bool = False) -> list[int]:
    """The columns of a linear predictor that is at most 0 where `y` is 0, at least 0 where it is 1, and 0 between.

    It must differ from 0 in some row, or with `strictly` in all of them.
    """
    if not (y < 1).any() or not (y > 0).any() or not ((y == 0) | (y == 1)).any():
        return []
    design = np.c_[x, np.ones(len(x))]
    sides = np.concatenate([-design[y < 1], design[y > 0]])
    direction = _direction(sides, strictly)
    if direction is None:
        return []
    # The widest margin draws on more columns than separation needs.
    kept = list(range(x.shape[1]))
    for column in np.argsort(np.abs(direction[:-1])).tolist():
        others = [other for other in kept if other != column]
        if abs(direction[column]) < _SLACK or (others and _direction(sides[:, [*others, -1]], strictly) is not None):
            kept = others
    return kept


def _direction(sides: np.ndarray, strictly: bool) -> np.ndarray | None:
    """A vector b with `sides @ b` nowhere below 0, and somewhere above it; or with `strictly`, everywhere above it.

    The linear program starts with a few rows and takes in those that its answer fails, so many rows cost little.
    """
    from scipy.optimize import linprog

    floor = 100 * _SLACK if strictly else 0.0
    active = np.arange(0, len(sides), max(len(sides) // _BATCH, 1))
    for _ in range(_ROUNDS):
        answer = linprog(-sides.sum(0), -sides[active], np.full(len(active), -floor), bounds=(-1, 1))
        if not answer.success or -answer.fun < 1000 * _SLACK:
            return None
        margins = sides @ answer.x - floor
        if margins.min() > -_SLACK:
            return answer.x
        active = np.union1d(active, np.argsort(margins)[:_BATCH])
    return None
