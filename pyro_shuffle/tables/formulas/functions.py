"""The functions that a formula may call. There are no others, so neither a typed formula nor a saved one runs code.

A function that learns from the fitted rows, such as a spline with its knots, keeps what it learned in `state`. That is
plain data, which a saved fit holds, and a later call with the same `state` uses it in place of learning again.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

_MOST_COLUMNS = 100  # of one polynomial or spline

State = dict[str, Any]


class Basis(NamedTuple):
    """The several columns that a polynomial or a spline makes of one."""

    columns: np.ndarray  # (N, K)
    bounds: tuple[float, float] | None = None  # beyond which a spline extrapolates
    beyond: int = 0  # how many rows lie there


def as_columns(value: Basis | np.ndarray | pd.Categorical) -> np.ndarray:
    """(N, K): what an expression of numbers has evaluated to."""
    return value.columns if isinstance(value, Basis) else np.asarray(value)[:, None]


def _library(name: str) -> Callable[..., Any]:
    from formulaic.transforms import TRANSFORMS  # slow to import

    return TRANSFORMS[name]


def _check_count(name: str, value: Any, least: int, x: np.ndarray) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= _MOST_COLUMNS:
        raise ValueError(f"{name} must be a whole number from {least} to {_MOST_COLUMNS}")
    distinct = len(np.unique(x))
    if distinct <= value:
        raise ValueError(f"{name}={value} needs more than {value} different values, and there are {distinct}")


def _check_knots(knots: Any, x: np.ndarray) -> list[float]:
    knots = sorted(np.atleast_1d(knots).astype(float).tolist())
    if not x.min() < knots[0] <= knots[-1] < x.max():
        raise ValueError(f"the knots must lie between {x.min():g} and {x.max():g}, the least and the greatest value")
    return knots


def _quantile_knots(count: int, x: np.ndarray) -> list[float]:
    knots = np.quantile(x, np.linspace(0, 1, count + 2))
    if len(np.unique(knots)) < len(knots):
        raise ValueError("so many values are equal that two knots coincide. Lower df, or give knots=[...]")
    return knots[1:-1].tolist()


def _spline(found: Any, state: State) -> Basis:
    return Basis(np.column_stack(list(found.values())), (state["lower_bound"], state["upper_bound"]))


def scale(state: State, x: np.ndarray, center: bool = True, scale: bool = True) -> np.ndarray:
    if not state:
        middle = float(x.mean()) if center else 0.0
        spread = float(np.sqrt(np.square(x - middle).sum() / max(len(x) - 1, 1))) if scale else 1.0
        if not spread:
            raise ValueError("all the values are equal")
        state.update(center=middle, scale=spread)
    return (x - state["center"]) / state["scale"]


def center(state: State, x: np.ndarray) -> np.ndarray:
    return scale(state, x, scale=False)


def poly(state: State, x: np.ndarray, degree: int = 1, raw: bool = False) -> Basis:
    """Polynomials that are orthonormal over the fitted rows, as R's are; or plain powers if `raw`."""
    if not state:
        _check_count("degree", degree, 1, x)
        learned: State = {}
        _library("poly")(x, degree, raw, _state=learned)
        state["degree"] = degree
        state.update({key: [float(part[k]) for k in range(len(part))] for key, part in learned.items()})
    known = {key: dict(enumerate(state[key])) for key in ("alpha", "norms2") if key in state}
    return Basis(np.array(_library("poly")(x, state["degree"], raw, _state=known)))


def bs(state: State, x: np.ndarray, df: int | None = None, knots: Any = None, degree: int = 3) -> Basis:
    """B-splines, as R's: the knots lie at quantiles, and the outer pieces go on beyond the fitted range."""
    if not state:
        _check_count("degree", degree, 1, x)
        if df is not None and knots is not None:
            raise ValueError("give df or knots, not both")
        if df is not None:
            _check_count("df", df, degree, x)
        knots = _quantile_knots((df or degree) - degree, x) if knots is None else _check_knots(knots, x)
    return _spline(_library("bs")(x, knots=knots, degree=degree, extrapolation="extend", _state=state), state)


def _cubic(kind: str, state: State, x: np.ndarray, df: int | None, knots: Any, **bounds: float | None) -> Basis:
    """Centred, so that the columns do not span the intercept."""
    if not state:
        if (df is None) == (knots is None):
            raise ValueError("give df or knots, but not both")
        if df is not None:
            _check_count("df", df, 1, x)
    own = {**state, "constraints": np.asarray(state["constraints"])} if state else {}  # formulaic needs an array
    found = _library(kind)(x, df=df, knots=knots, constraints="center", _state=own, **bounds)
    state.update(own, constraints=np.asarray(own["constraints"]).tolist())
    return _spline(found, state)


def cr(state: State, x: np.ndarray, df: int | None = None, knots: Any = None) -> Basis:
    """Natural cubic splines, as mgcv's: the knots lie at quantiles of the distinct values."""
    return _cubic("cr", state, x, df, knots if state or knots is None else _check_knots(knots, x))


def ns(state: State, x: np.ndarray, df: int | None = None, knots: Any = None) -> Basis:
    """Natural cubic splines with the knots of R's `ns`, and so with its fitted curves, in another basis."""
    if not state and df is not None and knots is None:
        _check_count("df", df, 2, x)
        return cr(state, x, knots=_quantile_knots(df - 1, x))
    return cr(state, x, df, knots)


def cc(
    state: State,
    x: np.ndarray,
    df: int | None = None,
    knots: Any = None,
    lower_bound: float | None = None,
    upper_bound: float | None = None,
) -> Basis:
    """Cubic splines that join up, with the period `upper_bound - lower_bound`."""
    return Basis(_cubic("cc", state, x, df, knots, lower_bound=lower_bound, upper_bound=upper_bound).columns)


def _unary(function: np.ufunc, x: np.ndarray) -> np.ndarray:
    return function(x)


def _binary(function: np.ufunc, x: np.ndarray, other: np.ndarray) -> np.ndarray:
    return function(x, other)


def _ifelse(test: np.ndarray, yes: np.ndarray, no: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(test), np.nan, np.where(test != 0, yes, no))


LEARNING: dict[str, Callable[..., Any]] = {
    function.__name__: function for function in (scale, center, poly, bs, ns, cr, cc)
}
"""Each takes its state, a column, and options that are constants."""

_UNARY = ("log", "log2", "log10", "log1p", "exp", "sqrt", "abs", "sin", "cos", "floor")
PLAIN: dict[str, Callable[..., np.ndarray]] = {
    **{name: partial(_unary, getattr(np, name)) for name in _UNARY},
    "I": partial(_unary, np.positive),
    "pmin": partial(_binary, np.minimum),
    "pmax": partial(_binary, np.maximum),
    "ifelse": _ifelse,
}
"""Each takes columns or numbers, and works row by row."""

CATEGORIES = ("C", "factor", "as.factor", "relevel")
"""Each takes one column as categories, whatever it holds."""

_SPLINE = "For a smooth curve, write ns(age, df=4)."
_CLUSTER = "For rows that are alike, add a group effect, as + (1 | clinic)."
_ORDER = "Name the column alone. To order a target's words, pass levels=[...]."
INSTEAD = {
    **dict.fromkeys(("s", "te", "rcs", "pspline"), _SPLINE),
    **dict.fromkeys(("cluster", "frailty"), _CLUSTER),
    **dict.fromkeys(("ordered", "as.ordered"), _ORDER),
    "strata": "All rows share one baseline hazard. Add factor(column) as a term, or fit each stratum alone.",
    "mean": "To subtract a column's mean, write center(age).",
    "sd": "To standardise a column, write scale(age).",
    "interaction": "Write factor(a):factor(b).",
    "cut": "For one cut write I(age > 60). For several, add the bands to the table as a column.",
}
"""What to write for those of R's usual functions that a formula lacks."""
