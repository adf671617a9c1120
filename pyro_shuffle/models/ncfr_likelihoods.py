"""The likelihoods of `NCFR`: which column has which, the checks of its values, and their sites."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.nn.functional import pad

from pyro_shuffle.data.rows import Rows
from pyro_shuffle.data.scaling import Moments
from pyro_shuffle.distributions.mixed import CATEGORIES, COUNTS, LOG_RATES, NOISE_SITES, NORMAL_SHARE, Columns, Scores
from pyro_shuffle.distributions.noises import Noise
from pyro_shuffle.distributions.simple import AboveFloor, BatchableNormal
from pyro_shuffle.errors import DataError
from pyro_shuffle.models.families.base import learned, refuse_values, target_columns
from pyro_shuffle.models.priors import COORDINATES, Coordinates, Sites
from pyro_shuffle.tables.notes import listed

Choice = str | Mapping[Any, str]

FORMULAS = {
    "normal": "Normal(eta, sigma)",
    "student_t": "StudentT(df, eta, sigma)",
    "bernoulli": "Bernoulli(Phi(eta))",
    "ordinal": "Ordinal(P(y <= k-th category) = Phi(k-th cutpoint - eta)), whose first cutpoint is 0",
    "poisson": "Poisson(exp(log_rates)), log_rates ~ Normal(eta, sigma)",
    "negative_binomial": (
        "NegativeBinomial(mean = exp(log_rates), dispersion), "
        f"log_rates ~ Normal(eta, sqrt({NORMAL_SHARE} log(1 + dispersion + 1 / (1 + mean(y)))))"
    ),
}
DEFAULTS = {
    "df": "~ Gamma(2, 0.1)",
    "dispersion": "~ LogNormal(log(0.3), 1.5)",
    "category_width": "~ LogNormal(log(the width of its share on a standard Normal), 1)",
}
_MOST_CATEGORIES = 30
_OUTLIERS = 0.02  # the share at each end of a Student-t output that does not set its unit


def checked_choice(choice: Choice) -> str | dict[Any, str]:
    """The argument `likelihood`, once it is known to name only likelihoods that `NCFR` has."""
    names = list(choice.values()) if isinstance(choice, Mapping) else [choice]
    for name in names:
        if not (isinstance(name, str) and name in FORMULAS):
            raise ValueError(
                f"likelihood has {name!r}, which NCFR does not take. Choose from {list(FORMULAS)}, or give "
                "{column: name} for columns that differ."
            )
    if isinstance(choice, str):
        return choice
    for column in choice:
        if not isinstance(column, str | Integral):
            raise ValueError(f"likelihood names the column {column!r}. Give a name, or a position if y has no names.")
    return {column if isinstance(column, str) else int(column): name for column, name in choice.items()}


def named_in(choice: Choice) -> list[str]:
    """The likelihoods that some column may have. A mapping leaves the columns that it does not name Normal."""
    named = {choice} if isinstance(choice, str) else {"normal", *choice.values()}
    return [name for name in FORMULAS if name in named]


def possible_sites(choice: Choice) -> set[str]:
    return {site for site, likelihoods in NOISE_SITES.items() if {*likelihoods} & {*named_in(choice)}}


def describe(choice: Choice, eta: str) -> dict[str, str]:
    """The lines of `print(model)` for the outputs, whose predictor is `eta`."""
    names = named_in(choice)
    if names == ["normal"]:
        return {"y": f"~ Normal({eta}, sigma)"}
    if isinstance(choice, str):
        lines = {"y": f"~ {FORMULAS[choice]}"}
    else:
        columns = {name: [str(column) for column in choice if choice[column] == name] for name in names[1:]}
        lines = {f"y[{', '.join(columns[name])}]": f"~ {FORMULAS[name]}" for name in columns}
        lines["any other y"] = f"~ {FORMULAS['normal']}"
    lines["eta"] = f"= {eta}"
    if linked := [name for name in names if name in (*CATEGORIES, *COUNTS)]:
        lines["eta"] += f". For {', '.join(linked)}, read 1 for sd(y) below, and the link of the mean for mean(y)"
    return lines


def sigma_floor_note(choice: Choice) -> str:
    if "poisson" not in named_in(choice):
        return ""
    return f", and for counts is sqrt({NORMAL_SHARE} log(1 + 1 / (1 + mean(y))))"


def columns_of(choice: Choice, rows: Rows) -> Columns | None:
    """None if every column is Normal."""
    if named_in(choice) == ["normal"]:
        if not isinstance(choice, str):
            learned(rows, _Layout(tuple(choice.items())))  # which checks the columns' names
        return None
    return learned(rows, _Layout(choice if isinstance(choice, str) else tuple(choice.items())))


def _labels(rows: Rows) -> list[Hashable]:
    names = rows.names.y.columns
    return list(range(len(rows.scaling.y.mean))) if names is None else names.tolist()


@dataclass(frozen=True)
class _Layout:
    """From the fitted rows to their `Columns`. Equal choices are equal, so that `learned` keeps one result."""

    choice: str | tuple[tuple[Any, str], ...]

    def __call__(self, rows: Rows) -> Columns:
        assert rows.scaling.fitted_y is not None
        y = rows.scaling.fitted_y.double()
        likelihoods = self._likelihoods(_labels(rows))
        _check_words(rows, likelihoods)
        places = {
            name: torch.tensor([place for place, own in enumerate(likelihoods) if own == name], device=y.device)
            for name in FORMULAS
            if name in likelihoods
        }
        means = rows.scaling.y.mean.double()
        centre = means.clone()
        unit = rows.scaling.y.sd.double().clone()
        lowest = y.nan_to_num(torch.inf).amin(0)
        highest = y.nan_to_num(-torch.inf).amax(0)
        scores = {}
        for name, own in places.items():
            if name == "student_t":
                lowest[own], highest[own] = _ends_without_outliers(y[:, own], lowest[own], highest[own])
                centre[own], unit[own] = Moments.of(y[:, own].clamp(lowest[own], highest[own]))
            elif name in COUNTS:
                centre[own] = means[own].clamp(min=0.5 / rows.num_outputs).log()
                unit[own] = 1.0
            elif name in CATEGORIES:
                scores[name], centre[own] = _scores(name, y[:, own], [_labels(rows)[place] for place in own.tolist()])
                unit[own] = 1.0
        order = torch.cat(list(places.values())).argsort()
        columns = Columns(likelihoods, places, order, Moments(centre, unit), means, lowest, highest, scores)
        _check_values(rows, columns)
        return columns

    def _likelihoods(self, labels: list[Hashable]) -> tuple[str, ...]:
        if isinstance(self.choice, str):
            return (self.choice,) * len(labels)
        named = dict(self.choice)
        if unknown := [column for column in named if column not in labels]:
            raise DataError(
                f"likelihood names the column {unknown[0]!r}, but the outputs are {listed(labels, 8)}. Name those."
            )
        return tuple(named.get(label, "normal") for label in labels)


def _ends_without_outliers(y: Tensor, lowest: Tensor, highest: Tensor) -> tuple[Tensor, Tensor]:
    """They stay as they are in a column that would have no spread left."""
    ends = torch.stack([column.nanquantile(y.new_tensor([_OUTLIERS, 1 - _OUTLIERS])) for column in y.T], 1)
    varies = ends[0] < ends[1]
    return ends[0].where(varies, lowest), ends[1].where(varies, highest)


def _scores(likelihood: str, y: Tensor, labels: list[Hashable]) -> tuple[Scores, Tensor]:
    """And where each predictor would lie."""
    found = []
    widths = []
    centres = []
    for label, column in zip(labels, y.T, strict=True):
        column = column[~column.isnan()]
        values = y.new_tensor([0.0, 1.0]) if likelihood == "bernoulli" else column.unique()
        if not 2 <= len(values) <= _MOST_CATEGORIES:
            advice = "Leave it out." if len(values) < 2 else "Merge some, or give it a likelihood for numbers."
            raise DataError(
                f"The target {label!r} has {len(values):,} distinct value(s), but likelihood='ordinal' takes from 2 to "
                f"{_MOST_CATEGORIES}. {advice}"
            )
        counts = (column[:, None] == values).sum(0).to(y).clamp(min=0.5)
        below = counts.cumsum(0) / counts.sum()
        cutpoints = torch.special.ndtri(below[:-1])
        middles = torch.special.ndtri(below - counts / counts.sum() / 2) - cutpoints[0]
        found.append((values, middles, counts))
        widths.append(cutpoints.diff())
        centres.append(-cutpoints[0])
    most = max(len(values) for values, _, _ in found)

    def padded(row: Tensor) -> Tensor:
        return pad(row, (0, most - len(row)), value=float(row[-1]))

    values, middles, counts = (torch.stack([padded(row) for row in rows]) for rows in zip(*found, strict=True))
    return Scores(values, middles, values[:, 1:-1] < values[:, 2:], torch.cat(widths), counts), torch.stack(centres)


def _check_words(rows: Rows, likelihoods: tuple[str, ...]) -> None:
    for column, likelihood in zip(target_columns(rows), likelihoods, strict=False):
        count = len(column.levels or ())
        if not count or (likelihood in CATEGORIES and count <= 2) or (likelihood == "ordinal" and column.ordered):
            continue
        advice = "Give it the likelihood 'bernoulli'."
        if count > 2:
            advice = "Give it the likelihood 'ordinal', and their order by levels=[...] or as an ordered categorical."
        raise DataError(
            f"The target {column.name!r} holds the words {listed(column.levels or [], 6)}, which its likelihood, "
            f"{likelihood}, cannot take as they are. {advice}"
        )


def _check_values(rows: Rows, columns: Columns) -> None:
    assert rows.scaling.fitted_y is not None
    is_bad = ~columns.allows(rows.scaling.fitted_y)
    for name in columns.places:
        own = torch.tensor([likelihood == name for likelihood in columns.likelihoods], device=is_bad.device)
        allowed = "whole numbers from 0" if name in COUNTS else "0 or 1"
        advice = f"Outputs whose likelihood is {name} must be {allowed}. Correct it, or mark it as missing."
        refuse_values(rows, is_bad & own, advice)


def sample_noises(sites: Sites, columns: Columns, rows: Rows, like: Tensor) -> dict[str, Noise]:
    """Sample the sites that the likelihoods have, and give each one's `Noise`."""
    labels = _labels(rows)
    values = {}

    def sample(name: str, prior: dist.Distribution, size: Tensor, entries: list[Any] | None = None) -> None:
        if entries is None:
            entries = [labels[place] for place in columns.having(NOISE_SITES[name])]
        coordinates = Coordinates(scale=size, labels=("y",))
        if entries != labels:
            coordinates = Coordinates(scale=size, labels=("entry",), entries=tuple(entries))
        values[name] = sites(name, tuple(size.shape), prior, coordinates)

    if places := columns.having(NOISE_SITES["sigma"]):
        unit = columns.moments.sd
        floor = rows.scaling.noise_floor * unit
        if "poisson" in columns.places:
            own = columns.places["poisson"]
            floor = floor.index_copy(0, own, (NORMAL_SHARE * (1 / (1 + columns.means[own])).log1p()).sqrt())
        size = unit[columns.index(places)].to(like)
        sample("sigma", AboveFloor(floor[columns.index(places)].to(like), size), size)
    if "student_t" in columns.places:
        one = like.new_ones(len(columns.places["student_t"]))
        sample("df", dist.Gamma(2 * one, 0.1 * one), 10 * one)
    if "negative_binomial" in columns.places:
        size = like.new_full((len(columns.places["negative_binomial"]),), 0.3)
        sample("dispersion", dist.LogNormal(size.log(), 1.5), size)
    if "ordinal" in columns.places and len(columns.scores["ordinal"].widths):
        scores = columns.scores["ordinal"]
        size = scores.widths.to(like)
        names = [labels[place] for place in columns.having(("ordinal",))]
        entries = [f"{names[column]}, category {rank + 2}" for column, rank in scores.inner_places]
        sample("category_width", dist.LogNormal(size.log(), 1.0), size, entries)
    return {name: columns.noise(name, values) for name in columns.places}


def refuse_unused_priors(columns: Columns, priors: Mapping[str, Any]) -> None:
    for name, likelihoods in NOISE_SITES.items():
        is_absent = not columns.having(likelihoods)
        if name == "category_width" and not is_absent:
            is_absent = not len(columns.scores["ordinal"].widths)
        if name in priors and is_absent:
            raise ValueError(f"priors names {name!r}, but no column of these outputs has that site. Leave it out.")


def sample_log_rates(columns: Columns, noises: Mapping[str, Noise], eta: Tensor) -> Tensor | None:
    """(N, counts): each count's own log rate. None if there are no counts."""
    places = columns.having(COUNTS)
    if not places:
        return None
    # `Mixed.prediction` sums them out itself, so their means can stand in as if the outputs were linear in them.
    coordinates = Coordinates(labels=("row", "entry"), unlabelled=True, linear=True)
    parts = (part.index_select(-1, columns.index(places)) for part in (eta, columns.sigma(noises, eta)))
    fn = BatchableNormal(*parts).to_event(2)
    return pyro.sample(LOG_RATES, fn, infer={COORDINATES: coordinates})
