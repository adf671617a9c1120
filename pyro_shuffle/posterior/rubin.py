"""Rubin's rules: one estimate and its interval from the same analysis of several imputed tables.

Over m tables, let W be the mean variance of an estimate and B the variance of the estimates. The total variance is
T = W + (1 + 1/m) B, of which the share λ = (1 + 1/m) B / T is owed to the imputation. With k degrees of freedom in
one table, those of Barnard and Rubin (1999) are given by

    1 / df = λ² / (m - 1) + (k + 3) / (k (k + 1) (1 - λ)).
"""

from __future__ import annotations

import math
import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pyro_shuffle.posterior.summary import tails
from pyro_shuffle.progress import counting
from pyro_shuffle.tables.notes import DataWarning, listed
from pyro_shuffle.threads import TURN

UNSEEN = "pyro_shuffle.unseen"
"""The entry of a frame's `attrs` that lists the columns which played no part in finding its pairs."""

_RETURN = "Return a fitted statsmodels or lifelines model, or (estimates, covariance)."


class _Answer(NamedTuple):
    """What the analysis of one table gave."""

    estimates: pd.Series
    variances: np.ndarray
    freedom: float
    outcome: str = ""  # its name, if the analysis tells


def pool(frames: Iterable[pd.DataFrame], analysis: Callable[[pd.DataFrame], Any], prob: float = 0.9) -> pd.DataFrame:
    """A row for each term of `analysis(frame)`, with `mean`, `sd`, `lower`, `upper`, `df`, `p` and `fmi`.

    The analysis returns a statsmodels fit, a lifelines fit, `(estimates, covariance)` or `(estimates, covariance, df)`.
    `p` is two-sided, for a value of 0. `fmi` is the fraction of the information that is missing.
    """
    from scipy import stats

    upper_tail = tails(prob)[1]
    if not callable(analysis):
        raise TypeError(f"analysis must be a function of one table, not {type(analysis).__name__}. {_RETURN}")
    frames = list(frames)
    if len(frames) < 2:
        raise ValueError(f"Pooling needs at least 2 tables, and has {len(frames)}. Ask for more, such as n=20.")
    unseen = list(frames[0].attrs.get(UNSEEN, ()))
    answers = [_answer(analysis(frame)) for frame in counting(frames, "tables")]
    terms = answers[0].estimates.index
    estimates, variances = np.stack([_in_order(terms, answer, place) for place, answer in enumerate(answers)], 1)
    _warn_of_unseen(unseen, [*map(str, terms), *map(str, filter(None, terms.names)), answers[0].outcome])

    count = len(frames)
    mean = estimates.mean(0)
    between = (1 + 1 / count) * (estimates - estimates[0]).var(0, ddof=1)
    total = variances.mean(0) + between
    share = np.divide(between, total, out=np.zeros_like(total), where=total > 0)
    freedom = _barnard_rubin(share, count, float(np.mean([answer.freedom for answer in answers])))
    sd = np.sqrt(total)
    half_width = stats.t.ppf(upper_tail, freedom) * sd
    with np.errstate(divide="ignore", invalid="ignore"):  # a constant has no error
        p = 2 * stats.t.sf(np.abs(mean) / sd, freedom)
    columns = {
        "mean": mean,
        "sd": sd,
        "lower": mean - half_width,
        "upper": mean + half_width,
        "df": freedom,
        "p": p,
        "fmi": share + (1 - share) * 2 / (freedom + 3),
    }
    return pd.DataFrame(columns, terms if any(terms.names) or terms.nlevels > 1 else terms.rename("parameter"))


def _barnard_rubin(share: np.ndarray, count: int, complete: float) -> np.ndarray:
    with np.errstate(divide="ignore"):
        inverse = np.square(share) / (count - 1)
        if math.isfinite(complete):
            inverse = inverse + (complete + 3) / (complete * (complete + 1) * (1 - share))
        return 1 / inverse


def _answer(found: Any) -> _Answer:
    if isinstance(found, tuple | list) and len(found) in (2, 3):
        return _of_numbers(*found)
    if not isinstance(found, pd.DataFrame | pd.Series):
        if hasattr(found, "params") and hasattr(found, "bse"):
            return _of_statsmodels(found)
        summary = getattr(found, "summary", None)
        if isinstance(summary, pd.DataFrame) and {"coef", "se(coef)"} <= set(summary):
            return _of_lifelines(found, summary)
    raise TypeError(f"The analysis returned {type(found).__name__}, which has no estimates with errors. {_RETURN}")


def _of_statsmodels(fit: Any) -> _Answer:
    estimates = _as_series(fit.params)
    model = getattr(fit, "model", None)
    names = getattr(model, "exog_names", None)
    if isinstance(fit.params, np.ndarray) and names is not None and len(names) == len(estimates):
        estimates.index = pd.Index(names)
    # With errors that are robust to clusters, the first of these counts the clusters.
    freedom = getattr(fit, "df_resid_inference", None) or getattr(fit, "df_resid", None) or math.inf
    variances = np.square(np.asarray(fit.bse, float)).ravel()
    return _Answer(estimates, variances, freedom, str(getattr(model, "endog_names", "")))


def _of_lifelines(fit: Any, summary: pd.DataFrame) -> _Answer:
    """The degrees of freedom are the events, less the parameters."""
    events = getattr(fit, "event_observed", None)
    freedom = math.inf if events is None else max(int(np.count_nonzero(events)) - len(summary), 1)
    outcome = " ".join(str(getattr(fit, name, None) or "") for name in ("duration_col", "event_col"))
    return _Answer(summary["coef"], np.square(summary["se(coef)"].to_numpy(float)), freedom, outcome)


def _of_numbers(estimates: Any, covariance: Any, freedom: Any = math.inf) -> _Answer:
    if not (isinstance(freedom, Real) and float(freedom) > 0):
        raise ValueError(f"The analysis returned {freedom!r} degrees of freedom. Give a positive number.")
    shape = np.shape(estimates)
    is_cross_table = len(shape) == 2 and np.shape(covariance) == shape
    estimates = _as_series(estimates)
    terms = estimates.index
    if is_cross_table or isinstance(covariance, Mapping):
        covariance = _as_series(covariance)
    if isinstance(covariance, pd.Series | pd.DataFrame) and terms.is_unique and set(covariance.index) == set(terms):
        covariance = covariance.reindex(terms)
        if isinstance(covariance, pd.DataFrame) and set(covariance.columns) == set(terms):
            covariance = covariance.reindex(columns=terms)
    values = np.atleast_1d(np.asarray(covariance, float))
    if values.shape not in ((len(terms),), (len(terms), len(terms))):
        raise ValueError(
            f"The analysis returned {len(terms)} estimates and a covariance of shape {values.shape}. Give a square "
            "matrix with a row for each estimate, or the variances in the estimates' own shape."
        )
    return _Answer(estimates, values if values.ndim == 1 else values.diagonal(), float(freedom))


def _as_series(values: Any) -> pd.Series:
    """The cells of a table go row by row, under the labels of their row and column."""
    if isinstance(values, pd.Series | Mapping):
        return pd.Series(values, dtype=float)
    if np.ndim(values) != 2:
        return pd.Series(np.ravel(values), dtype=float)
    table = pd.DataFrame(values)
    cells = pd.MultiIndex.from_product([table.index.to_flat_index(), table.columns.to_flat_index()])
    return pd.Series(table.to_numpy(float).ravel(), cells)


def _in_order(terms: pd.Index, answer: _Answer, place: int) -> np.ndarray:
    """The estimates and their variances, (2, terms). `place` is the table's number."""
    own = answer.estimates.index
    if own.has_duplicates:
        raise ValueError(f"The analysis names the term {own[own.duplicated()][0]!r} twice. Give each its own name.")
    if differing := [term for term in terms if term not in own] + [term for term in own if term not in terms]:
        raise ValueError(
            f"The analysis gives different terms for tables 0 and {place}: only one of them has {listed(differing)}. "
            "Every table must give the same terms. Merge rare categories, and select no variables inside the analysis."
        )
    found = np.stack([answer.estimates.to_numpy(float), answer.variances])[:, own.get_indexer(terms)]
    is_bad = ~np.isfinite(found).all(0) | (found[1] < 0)
    if is_bad.any():
        estimate, variance = found[:, is_bad.argmax()]
        raise ValueError(
            f"For table {place}, the analysis gives {terms[is_bad.argmax()]!r} the estimate {estimate:g} and the "
            f"variance {variance:g}. Look for missing cells, collinear columns or a fit that did not converge."
        )
    return found


def _warn_of_unseen(unseen: list[str], texts: list[str]) -> None:
    """`texts` name the analysis's terms and its outcome. What stands in brackets is a category, and no column."""
    text = re.sub(r"\[[^]]*\]", " ", " ".join(texts))
    if used := [name for name in unseen if re.search(rf"(?<!\w){re.escape(name)}(?!\w)", text)]:
        message = (
            f"The analysis uses {listed(used)}, which played no part in finding the pairs. Associations of such a "
            "column with the other table's are pulled towards 0, and their intervals are wrong. Fit again with it "
            "among the features or, if it came with the outputs, as the target."
        )
        with TURN:
            warnings.warn(message, DataWarning, stacklevel=4)
