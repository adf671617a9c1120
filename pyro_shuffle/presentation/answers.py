"""The tables that a reader wants first: ratios, effects and factors, without what a shared page must not show."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pandas as pd

from pyro_shuffle.ncfr.engine import FactorEngine
from pyro_shuffle.posterior import effects, names, ratios
from pyro_shuffle.posterior.effects import Averages, Effect
from pyro_shuffle.posterior.fit import Fit
from pyro_shuffle.presentation import factor_tables, privacy, summaries
from pyro_shuffle.presentation.fitted import Fitted

_MOST = 80  # rows of a table
_COLUMNS = 50  # raw ones, up to which effects are worked out unasked
BUDGET = 600_000_000  # and of `Averages.cost`, which is about ten seconds
_HIDDEN = "Categories that are rare, lie in one group or have group effects are left out ({:,})."


class Answer(NamedTuple):
    title: str
    table: pd.DataFrame | None  # None if it could not be made, and then the notes say why
    notes: list[str]


def ratio_table(result: Fitted, rows: bool, prob: float, most: int | None = _MOST // 4) -> Answer | None:
    """The `most` strongest, or all. None if the model has no ratios."""
    ratio = ratios.ratio_of(result.fit.target.program, result.fit.rows)
    if ratio is None or "coef" not in result.posterior:
        return None
    coef = result.posterior["coef"]
    every = ratios.ratio_entries(result.fit, coef.shape[2:])
    allowed = np.intersect1d(every, summaries.allowed_entries(result, "coef", rows))
    if not len(allowed):
        return None
    kept = allowed[summaries.leading(np.ravel(summaries.importance(result, "coef"))[allowed], most or len(allowed))]
    notes = []
    if len(allowed) < len(every):
        notes.append(_HIDDEN.format(len(every) - len(allowed)))
    if len(kept) < len(allowed):
        notes.append(f"These are the {len(kept)} strongest of {len(allowed):,}.")
    index = [names.entry("coef", labels) for labels in summaries.coordinates(result, "coef", kept)]
    draws = ratios.exponentiated(ratio, coef.reshape(*coef.shape[:2], -1)[..., kept])
    title = ratio.name.replace("ratio", "ratios").capitalize()
    return Answer(title, ratios.with_medians(result.fit, draws, index, prob), notes)


def factor_table(result: Fitted, rows: bool, prob: float) -> Answer | None:
    """A line for each factor. None if the model is not `NCFR`."""
    if not isinstance(result.fit.engine, FactorEngine):
        return None
    found = result.factors(prob, rows=False)
    if not found.sizes["factor"]:
        return Answer("Factors", None, ["The fit found no factors."])
    private = privacy.private_features(result.fit.rows) & (not rows)
    every = factor_tables.overview(found, result.fit.rows, np.flatnonzero(~private))
    shares = {"variance_explained": "variance", "usage": "rows", "predictable": "predictable"}
    stabilities = {"stability_within": "within chains", "stability_across": "across chains"}
    table = every[list(shares)].map("{:.1%}".format).join(every[list(stabilities)].map("{:.2f}".format))
    table = table.loc[:, every[table.columns].notna().any()].rename(columns=shares | stabilities)
    table = table.join(every[["targets", "features"]]).set_axis(every.index.astype(str))
    notes = [f"Together the factors explain {float(found['variance_explained_total'].mean()):.0%} of the variance."]
    if every["rotated"].any():
        numbers = ", ".join(map(str, every.index[every["rotated"]]))
        notes.append(
            f"Nearly every row uses the factors {numbers}, so the data fix only their span. They were rotated onto "
            "its principal axes."
        )
    if private.any():
        notes.append(_HIDDEN.format(private.sum()))
    if not rows and (rare := privacy.private_factors(result)).any():
        table.loc[rare, ["targets", "features"]] = "–"
        notes.append(f"The loadings and effects of factors that under {privacy.FEWEST} rows use are left out.")
    return Answer("Factors", table, notes)


def are_effects_quick(fit: Fit) -> bool:
    """Whether the inputs have columns, and all their effects can be had in seconds."""
    if fit.rows.x.dim() != 2:
        return False
    averages = Averages(fit)
    if len(averages.inputs.names) > _COLUMNS:
        return False
    columns = [averages.inputs.column(place) for place in averages.places()]
    return averages.cost(sum(2 if column.labels is None else len(column.labels) for column in columns)) <= BUDGET


def effect_table(result: Fitted, rows: bool, prob: float) -> Answer | None:
    """None if the model has no columns."""
    title = "Average effects"
    if result.fit.rows.x.dim() != 2:
        return None
    try:
        if not are_effects_quick(result.fit):
            return Answer(title, None, ["These are slow to work out for this fit. See result.effects()."])
        averages = Averages(result.fit)
        found = [(place, averages.effects(place)) for place in averages.places()]
    except Exception as error:  # a user's model may refuse the changed rows, in any way, and quote the data
        reason = f"{type(error).__name__}: {error}" if rows else f"It raised {type(error).__name__}."
        return Answer(title, None, [f"result.effects() could not be worked out. {reason}"])
    if not found:
        return None
    shown = [one for place, every in found for one in (every if rows else _public(averages, place, every))]
    table = effects.table(averages, shown, prob, contrasts=True)
    if not rows and table.index.nlevels == 2:
        table = table[~table.index.isin(privacy.private_responses(result.fit), level="output")]
    notes = []
    if hidden := sum(len(every) for _, every in found) * len(averages.responses) - len(table):
        notes.append(_HIDDEN.format(hidden))
    if len(table) > _MOST:
        notes.append(f"These are the first {_MOST} of {len(table):,}.")
    return Answer(title, table[:_MOST], notes)


def _public(averages: Averages, place: int, found: list[Effect]) -> list[Effect]:
    column = averages.inputs.column(place)
    if column.levels is None:
        return found
    hides_baseline, *private = privacy.private_levels(averages.fit.rows, column)
    if hides_baseline:
        found = [effect._replace(contrast="against the baseline") for effect in found]
    return [effect for effect, hidden in zip(found, private, strict=True) if not hidden]
