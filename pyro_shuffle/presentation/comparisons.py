"""The estimates of a linear fit, beside those that other assumptions would give."""

from __future__ import annotations

import pandas as pd

from pyro_shuffle.errors import FitError
from pyro_shuffle.models.regression import ShuffledRegression
from pyro_shuffle.models.regressors import Linear
from pyro_shuffle.pooling.ignoring import ignoring_the_problem
from pyro_shuffle.presentation.fitted import Fitted

_CELLS = 2_000_000  # rows times features, up to which the model is fitted once more


def beside_ignoring(result: Fitted, shown: pd.Index) -> pd.DataFrame | None:
    """The mean and sd of the coefficients among `shown`, and the same if the problem is ignored.

    It is None unless this is a posterior of the built-in linear model, with pairs in doubt, that is quick to fit again.
    """
    fit = result.fit
    model = fit.target.program
    if not (isinstance(model, ShuffledRegression) and isinstance(model.regressor, Linear)):
        return None
    if fit.is_mode or fit.rows.is_paired or "coef" not in fit.target.sites or fit.target.has_row_sites:
        return None
    if fit.rows.x.numel() * fit.target.width > _CELLS or not fit.engine.is_identified:
        return None
    table = result.diagnosis.summary(["coef"])[["mean", "sd"]]
    try:
        draws = ignoring_the_problem(fit)["coef"]
    except (ValueError, FitError):  # such as a prior that only the user's own kernel can update
        return None
    table = table.assign(ignored_mean=draws.mean((0, 1)).ravel(), ignored_sd=draws.std((0, 1)).ravel())
    return _among(table, shown)


def between_groups(result: Fitted, shown: pd.Index) -> pd.DataFrame | None:
    """How the estimates among `shown` move with what is assumed of the groups. None if the fit does not tell."""
    table = result.diagnosis.between_groups
    return None if table is None else _among(table, shown)


def _among(table: pd.DataFrame, shown: pd.Index) -> pd.DataFrame:
    table = table[~table.index.duplicated()]
    return table.loc[shown.intersection(table.index, sort=False)]
