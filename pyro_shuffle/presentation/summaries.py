"""Summaries of a posterior, and its leading entries: a table of many thousands is slow to make, and unreadable."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from pyro_shuffle.posterior import names, outcomes
from pyro_shuffle.posterior.summary import left_out, summarise
from pyro_shuffle.presentation import privacy
from pyro_shuffle.presentation.fitted import Fitted


def readable_sites(result: Fitted) -> list[str]:
    """The sites that mean something one entry at a time: not weights, values of rows, or parts of latent factors."""
    hidden = result.fit.engine.hidden(result.fit.target) | left_out(result.fit.target)
    return [name for name, value in result.posterior.items() if name not in hidden and value.size]


def coefficient_units(result: Fitted) -> tuple[np.ndarray, str] | None:
    """What makes the entries of `coef` comparable, and the unit that it leaves. None if there is no such site."""
    rows, coef = result.fit.rows, result.posterior.get("coef")
    x_sd, y_sd = rows.scaling.x.sd.cpu().numpy(), outcomes.predictor_units(result.fit)
    if coef is None or x_sd.ndim != 1 or coef.shape[2:] not in (x_sd.shape, x_sd.shape + y_sd.shape):
        return None
    if coef.ndim == 3:
        return x_sd, "sd of the feature"
    if "sigma" in result.posterior:  # the predictor is then in the outputs' units, and not those of a link
        return x_sd[:, None] / y_sd, "sd of the feature / sd of the output"
    return np.outer(x_sd, np.ones_like(y_sd)), "sd of the feature"


def importance(result: Fitted, site: str) -> np.ndarray:
    """The size of each entry's mean; for `coef`, in comparable units."""
    units = coefficient_units(result) if site == "coef" else None
    return np.abs(result.posterior[site].mean((0, 1))) * (1 if units is None else units[0])


def allowed_entries(result: Fitted, site: str, rows: bool) -> np.ndarray:
    """The flat positions in a site that may be shown, with or without single `rows`."""
    return np.arange(result.posterior[site][0, 0].size) if rows else privacy.public_entries(result, site)


def leading(sizes: np.ndarray, count: int) -> np.ndarray:
    """The flat positions of the `count` largest, largest first; or all of them in order, if there are no more."""
    sizes = np.ravel(sizes)
    return np.arange(len(sizes)) if len(sizes) <= count else np.argsort(-sizes, kind="stable")[:count]


def coordinates(result: Fitted, site: str, positions: np.ndarray) -> list[tuple[Any, ...]]:
    """The labels, one for each dimension, of some flat positions in a site."""
    shape = result.posterior[site].shape[2:]
    axes = list(names.axes(result.fit.target, site, shape).values())
    places = (np.unravel_index(position, shape) for position in positions)
    return [tuple(axis[int(i)] for axis, i in zip(axes, place, strict=False)) for place in places]


def brief_summary(
    result: Fitted, each: int, most: int, rows: bool = True, prob: float = 0.9
) -> tuple[pd.DataFrame, list[str]]:
    """`result.summary()` for up to `each` entries of a site and `most` in all, and notes on what is left out."""
    sites, lead = readable_sites(result), result.fit.estimate.points.shape[:2]
    index: list[str] = []
    parts, notes = [], []
    for place, site in enumerate(sites):
        if len(index) >= most:
            notes.append(f"{len(sites) - place:,} more sites are left out.")
            break
        allowed = allowed_entries(result, site, rows)
        sizes = np.ravel(importance(result, site))
        if len(allowed) < sizes.size:
            count = sizes.size - len(allowed)
            notes.append(f"For {site!r}, categories that are rare or lie in one group are left out ({count:,}).")
        sizes = sizes[allowed]
        kept = allowed[leading(sizes, min(each, most - len(index)))]
        if len(kept) < sizes.size:
            how = " in standard units" * (site == "coef" and coefficient_units(result) is not None)
            notes.append(f"For {site!r}, these are the {len(kept)} largest{how} of its {sizes.size:,} entries.")
        index += [names.entry(site, labels) for labels in coordinates(result, site, kept)]
        parts.append(result.posterior[site].reshape(*lead, -1)[..., kept])
    if notes:
        notes.append("result.summary() has them all.")
    if not result.fit.engine.is_identified:
        notes.append("A network's weights are not identified, so they are left out.")
    design = result.fit.rows.names.design
    for site in [f"effect_{group.name}" for group in (design.groups if design else ())]:
        if site in result.posterior:
            notes.append(f"For the single levels' effects, see result.summary(sites={site!r}).")
    return summarise(result.fit.estimate, parts, index, prob), notes
