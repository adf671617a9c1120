"""Odds, rate and hazard ratios: the coefficients of a model on a log scale, exponentiated draw by draw."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pyro_shuffle.data.rows import Rows
from pyro_shuffle.models.group_effects import level_effects
from pyro_shuffle.models.regression import ShuffledRegression
from pyro_shuffle.models.regressors import Linear
from pyro_shuffle.posterior import names
from pyro_shuffle.posterior.fit import Fit
from pyro_shuffle.posterior.summary import summarise

_BASES = {"log": math.e, "log2": 2.0, "log10": 10.0}
_INSTEAD = "For the effects in the output's own units, see result.effects()."


class Ratio(NamedTuple):
    """What `base ** coef` is."""

    name: str
    base: float = math.e


def ratio_of(model: Any, rows: Rows) -> Ratio | None:
    """None unless the model is the built-in linear one, on a log scale."""
    if not (isinstance(model, ShuffledRegression) and isinstance(model.regressor, Linear)):
        return None
    likelihood = model.likelihood
    if name := likelihood.ratio:
        return Ratio(name)
    design = rows.names.design
    bases = {_base(target) for target in design.targets} if design and likelihood.link == "identity" else {None}
    base = bases.pop()
    return None if base is None or bases else Ratio("ratio of geometric means", base)


def _base(target: str) -> float | None:
    """Of the logarithm, if the whole of a left side is one."""
    found = re.fullmatch(r"(?:np\.)?(log|log2|log10)\((.*)\)", re.sub(r"`[^`]*`|\"[^\"]*\"", "x", target))
    if found is None:
        return None
    depths = np.cumsum([(character == "(") - (character == ")") for character in found[2]])
    return _BASES[found[1]] if (depths >= 0).all() else None


def ratio_entries(fit: Fit, shape: Sequence[int]) -> np.ndarray:
    """The flat positions in `coef` of all but the pieces of splines and polynomials, which mean nothing alone."""
    is_ratio = np.ones(shape, bool)
    design = fit.rows.names.design
    if design is not None:
        is_ratio[[bool(re.search(r"\)\[\d+\](:|$)", heading)) for heading in design.matrix.headings]] = False
    return np.flatnonzero(is_ratio)


def exponentiated(ratio: Ratio, draws: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return ratio.base ** draws.astype(float)


def with_medians(fit: Fit, draws: np.ndarray, index: list[str], prob: float) -> pd.DataFrame:
    """A table for a reader, of ratios (chain, draw, entry). Their posterior is skewed, so the median comes first."""
    with np.errstate(over="ignore", invalid="ignore"):
        table = summarise(fit.estimate, [draws], index, prob).drop(columns=["ess", "r_hat"], errors="ignore")
    if not fit.is_mode:
        table.insert(0, "median", np.median(draws, (0, 1)))
    return table


def summarise_ratios(
    fit: Fit, posterior: Mapping[str, np.ndarray], sites: Sequence[str] | None, prob: float
) -> pd.DataFrame:
    """The table of `Result.summary` for the ratios of `coef`, or for the named `sites`, exponentiated."""
    ratio = _required_ratio(fit, sites)
    lead = fit.estimate.points.shape[:2]
    index = []
    parts = []
    for site in sites or ["coef"]:
        draws = posterior[site] if site in posterior else np.zeros((*lead, 0))
        labels = names.entries(fit.target, site, draws.shape[2:])
        kept = ratio_entries(fit, draws.shape[2:]) if sites is None else np.arange(len(labels))
        index += [labels[position] for position in kept]
        parts.append(exponentiated(ratio, draws.reshape(*lead, -1)[..., kept]))
    if not index:
        raise ValueError(f"The model has no coefficient that is a ratio: those of a spline are not. {_INSTEAD}")
    with np.errstate(over="ignore", invalid="ignore"):
        return summarise(fit.estimate, parts, index, prob)


def _required_ratio(fit: Fit, sites: Sequence[str] | None) -> Ratio:
    model = fit.target.program
    if not isinstance(model, ShuffledRegression):
        if sites is None:
            raise ValueError(
                "Only you know which sites of this model are on a log scale. Name them, as in "
                f"summary(sites='coef', exponentiate=True). {_INSTEAD}"
            )
        return Ratio("ratio")
    if not isinstance(model.regressor, Linear):
        raise ValueError(f"A network has no coefficients that are ratios. {_INSTEAD}")
    ratio = ratio_of(model, fit.rows)
    if ratio is None:
        raise ValueError(
            "These coefficients are differences, so their exponentials are no ratios. Ratios need a likelihood with a "
            f"log or logit link, or a formula whose left side is log(...). {_INSTEAD}"
        )
    additive = ["coef", "intercept", *level_effects(fit.rows)]
    if odd := [site for site in sites or () if site not in additive]:
        raise ValueError(f"The exponential of {odd[0]!r} is no {ratio.name}. Name sites among {additive}.")
    return ratio
