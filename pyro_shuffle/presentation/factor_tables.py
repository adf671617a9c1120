"""The aligned factors of `NCFR` under the user's labels: as a Dataset, and as flat tables."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from pyro_shuffle.data.rows import Rows
from pyro_shuffle.ncfr.aligned import Aligned
from pyro_shuffle.ncfr.scores import row_scores
from pyro_shuffle.posterior.fit import Fit
from pyro_shuffle.posterior.matches import labelled
from pyro_shuffle.posterior.summary import tails

if TYPE_CHECKING:
    from xarray import Dataset

_MEANINGS = {
    "variance_explained": "share of the targets' variance, averaged over the targets",
    "variance_explained_by_target": "share of the target's variance",
    "variance_explained_total": "share of the target's variance from all the factors together",
    "usage": "share of the rows that use the factor",
    "predictable": "share of the factor's variance that the features explain",
    "rotated": "whether nearly every row uses the factor, so that a rule chose its rotation",
    "presence": "share of the draws that have the factor",
    "stability": "share of the draws that have it within a cosine of 0.9 of its mean loadings",
    "stability_within": "the same within each chain, among the draws that have it",
    "stability_across": "mean cosine between two chains' loadings, where a chain without it counts as 0",
    "loading": "change in the target for one unit of score",
    "standardised_loading": "the loading in standard deviations of the target",
    "effect": "average change in the score for one standard deviation of the feature, by both slope and gate",
    "slope": "change in the score for one unit of the feature, in a row that uses the factor",
    "gate": "change in the log odds of using the factor for one unit of the feature",
    "score": "posterior mean of the row's value of the factor",
    "score_sd": "posterior standard deviation of that value",
    "chance": "probability that the row uses the factor",
}
_WITH_INTERVALS = ("loading", "effect", "slope", "gate")
_NAMED = 3  # targets or features of each factor, in an overview


def dataset(fit: Fit, aligned: Aligned, prob: float, rows: bool) -> Dataset:
    """What `Result.factors` returns."""
    import xarray

    levels = tails(prob)
    unknown = np.full(aligned.found.shape[1], np.nan)
    by_factor = {
        "variance_explained": aligned.explained.mean(1),
        "usage": aligned.usage.mean(0),
        "predictable": aligned.mean(aligned.predictable),
        "rotated": aligned.consensus.rotated,
        "presence": aligned.found.mean(0),
        "stability": unknown if fit.is_mode else aligned.stability,
        "stability_within": unknown if fit.is_mode else aligned.stability_within,
        "stability_across": aligned.stability_across,
    }
    variables: dict[str, Any] = {name: (("factor",), value) for name, value in by_factor.items()}
    variables["variance_explained_by_target"] = (("factor", "target"), aligned.explained)
    variables["variance_explained_total"] = (("target",), aligned.total_explained.mean(0))
    standardised = aligned.loadings / np.sqrt(aligned.output_variances)[:, None]
    variables["standardised_loading"] = (("factor", "target"), aligned.mean(standardised))
    for name, side, draws in (
        ("loading", "target", aligned.loadings * aligned.y_unit),
        ("effect", "feature", aligned.effects),
        ("slope", "feature", aligned.slopes / aligned.x_unit),
        ("gate", "feature", aligned.gates / aligned.x_unit),
    ):
        lower, upper = aligned.quantiles(draws, levels) * (np.nan if fit.is_mode else 1)
        for suffix, value in (("", aligned.mean(draws)), ("_lower", lower), ("_upper", upper)):
            variables[name + suffix] = (("factor", side), value)

    names = fit.rows.names
    coordinates = {
        "factor": np.arange(len(unknown)),
        "target": _labels(names.y.columns, len(aligned.y_unit)),
        "feature": _labels(names.x.columns, len(aligned.x_unit)),
    }
    if rows:
        scores = zip(("score", "score_sd", "chance"), row_scores(fit, aligned), strict=True)
        variables |= {name: (("row", "factor"), value) for name, value in scores}
        coordinates["row"] = _labels(names.x.rows, fit.rows.num_inputs)
    found = xarray.Dataset(variables, coordinates, {"prob": prob})
    for name in _MEANINGS.keys() & variables.keys():
        found[name].attrs["description"] = _MEANINGS[name]
    return found


def _labels(labels: pd.Index | None, count: int) -> np.ndarray:
    return labelled(np.arange(count), labels, count).to_numpy()


def overview(factors: Dataset, rows: Rows, features: np.ndarray) -> pd.DataFrame:
    """A row for each factor, with its leading targets, and those among the positions `features` that move it most."""
    table = factors[[name for name in factors if factors[name].dims == ("factor",)]].to_dataframe()
    table["targets"] = _leading(factors, "loading", factors["standardised_loading"], rows.names.y.columns, "y")
    shown = factors.isel(feature=features)
    table["features"] = _leading(shown, "effect", shown["effect"], rows.names.x.columns, "x")
    return table


def _leading(factors: Dataset, name: str, sizes: Any, labels: pd.Index | None, side: str) -> list[str]:
    """Each factor's largest entries whose intervals leave out 0, such as "age (+), dose (−)"."""
    entries = factors[sizes.dims[1]].to_numpy()
    is_clear = ~(factors[f"{name}_lower"] * factors[f"{name}_upper"] <= 0).to_numpy()
    texts = []
    for values, clear in zip(sizes.to_numpy(), is_clear, strict=True):
        places = [place for place in np.argsort(-np.abs(values)) if clear[place]][:_NAMED]
        words = [f"{side}[{entries[place]}]" if labels is None else entries[place] for place in places]
        signs = ["+" if values[place] > 0 else "−" for place in places]
        texts.append(", ".join(f"{word}\N{NO-BREAK SPACE}({sign})" for word, sign in zip(words, signs, strict=True)))
    return texts


def long_table(factors: Dataset) -> pd.DataFrame:
    """All but the rows' values, one number a line: `factor`, `quantity`, `column`, `mean`, `lower` and `upper`."""
    parts = []
    for name in _MEANINGS:
        if name not in factors or "row" in factors[name].dims:
            continue
        ends = {f"{name}_lower": "lower", f"{name}_upper": "upper"} if name in _WITH_INTERVALS else {}
        part = factors[[name, *ends]].to_dataframe(factors[name].dims).reset_index()
        part = part.rename(columns={name: "mean", "target": "column", "feature": "column"} | ends)
        parts.append(part.astype(dict.fromkeys(part.columns.intersection(["column"]), object) | {"mean": float}))
        parts[-1]["quantity"] = name
    table = pd.concat(parts).reindex(columns=["factor", "quantity", "column", "mean", "lower", "upper"])
    return table.astype({"factor": "Int64"}).sort_values("factor", kind="stable", ignore_index=True)


def score_table(factors: Dataset) -> pd.DataFrame:
    """A line for each row and factor: `row`, `factor`, `score`, `score_sd` and `chance`."""
    return factors[["score", "score_sd", "chance"]].to_dataframe(("row", "factor")).reset_index()
