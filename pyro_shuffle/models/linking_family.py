"""The linking model for outputs that ranks cannot describe: categories with no order, and successes in varying trials."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from pyro_shuffle.data import Data
from pyro_shuffle.data.rows import Rows
from pyro_shuffle.distributions import categories
from pyro_shuffle.models import mismatch
from pyro_shuffle.models.families.base import Likelihood, learned
from pyro_shuffle.models.families.categories import Categorical, fitted_categories
from pyro_shuffle.models.families.counts import Binomial
from pyro_shuffle.models.likelihoods import chosen_likelihood
from pyro_shuffle.models.linking import CONTEXT
from pyro_shuffle.models.linking_design import Design, fitted_rows, linking_design
from pyro_shuffle.models.primitive import shuffled
from pyro_shuffle.models.priors import Coordinates, Sites, check_priors, describe

SLOPE_COEF = "slope_coef"
"""The site that marks this model."""

_WIDEST_UNIT = 2.0  # in log odds: about the spread of a logistic variable, which the outputs of single trials stand for
_NARROWEST_UNIT = 0.1
_FEW_FALSE = 6.0  # the background fits the outputs at no cost in sites, so the prior leans the other way

_FORMULA = {
    "eta": "= m + u * (intercept + terms + context . mean x of g + group_scale * group_effect[g] + effects)",
    "terms": "= slopes with slope_coef; curves, products, the key and the other columns with term_scale * term_coef",
    "effects": "= level_scale * level_effect for the row's levels, times its columns, if a formula has group effects",
    "m, u": "= the outputs' overall log odds, and a unit of up to 2 that follows their spread",
}
_DEFAULTS = {
    "intercept": "~ Normal(0, 1)",
    "slope_scale": "~ Gamma(4, 4 / 0.7)",
    SLOPE_COEF: "~ Normal(0, slope_scale)",
    "term_scale": "~ Exponential with a mean of 0.08 to 0.24",
    "term_coef": "~ Normal(0, 1)",
    CONTEXT: "~ Normal(0, 0.17), if the groups differ in their inputs",
    "group_scale": "~ HalfNormal(0.5), if there are groups",
    "group_effect": "~ Normal(0, 1)",
    "level_scale": "~ HalfNormal(0.5), for each of a formula's random intercepts and slopes",
    "level_effect": "~ Normal(0, 1)",
    "dispersion": "~ LogNormal(log 0.15, 0.75): for successes, about the spread of a row's own log odds, over u",
    **mismatch.DEFAULTS,
    mismatch.RATE: f"~ Beta(1, {_FEW_FALSE:g}), if pairs may be false",
}


class _Scale(NamedTuple):
    """How the model's E standardised predictors become the likelihood's."""

    centre: Tensor  # (E,)
    mixing: Tensor  # (E, E)


class FamilyLinkingModel:
    """A Pyro program, `model(data)`, with the terms of `LinkingModel` under a family's own likelihood.

    Successes are beta-binomial, so that rows may differ by more than their inputs say. Categories are treated alike:
    the priors do not depend on which is the baseline.

    Args:
        likelihood: "categorical" or "binomial", or the `likelihood` of a model that has one of those.
        priors: replacements by site name, as for `ShuffledRegression`. Print the model to see their units.
        trials: as for `ShuffledRegression`.
    """

    def __init__(
        self, likelihood: str | Likelihood, priors: Mapping[str, Any] | None = None, *, trials: int | str | None = None
    ) -> None:
        self.likelihood = chosen_likelihood(likelihood, trials)
        if not isinstance(self.likelihood, Binomial | Categorical):
            raise ValueError(
                f"likelihood is {likelihood!r}. Choose 'categorical' or 'binomial'; ps.LinkingModel serves the others."
            )
        self.priors = check_priors(priors, _DEFAULTS)

    def __call__(self, data: Data) -> Tensor | None:
        learned(data.rows, self.likelihood.check_targets)
        design = linking_design(data)
        sites = Sites(mismatch.chosen_priors(self.priors), data)
        centre, mixing = (part.to(data.x) for part in learned(data.rows, self._scale))
        eta = centre + _predictors(sites, design, fitted_rows(data), torch.ones_like(centre)) @ mixing
        if not isinstance(self.likelihood, Binomial):
            fn = categories.Categorical(eta, fitted_categories(data.rows))
            return shuffled("y", fn, data, priors=self._mismatch_priors(data))

        # A Beta's log odds have a variance of about 1 / (concentration * p * (1 - p)).
        dispersion = sites("dispersion", (), dist.LogNormal(centre.new_full((), 0.15).log(), 0.75))
        concentration = (2 + 2 * centre[0].cosh()) / (dispersion * mixing[0, 0]).square()
        if data.rows.scaling.y.mean.shape != (1,):  # else y is a table of one column
            eta = eta[:, 0]
        fn = self.likelihood.of_trials(eta, data, concentration)
        return shuffled("y", fn, data, priors=self._mismatch_priors(data))

    def __repr__(self) -> str:
        own = {name: describe(prior) for name, prior in self.priors.items()}
        outputs = {"y": f"~ {self.likelihood.text}, shuffled within groups"}
        lines = outputs | _FORMULA | _DEFAULTS | own | {"y_matching": "~ uniform within each group g"}
        width = max(map(len, lines))
        return "\n".join(["FamilyLinkingModel", *(f"  {name:<{width}} {text}" for name, text in lines.items())])

    def default_sites(self) -> set[str]:
        """The values whose priors or formulas are this package's."""
        return {*_DEFAULTS, *mismatch.SITES, "slopes"} - {*self.priors}

    def _scale(self, rows: Rows) -> _Scale:
        centre = self.likelihood.eta_moments(rows).mean.reshape(-1)
        if isinstance(self.likelihood, Binomial):
            return _Scale(centre, centre.new_full((1, 1), _binomial_unit(rows, self.likelihood.trials)))
        # Each category has an independent effect, so two contrasts with the baseline share half of their variance.
        covariance = (1 + torch.eye(len(centre), dtype=centre.dtype, device=centre.device)) / 2
        return _Scale(centre, _WIDEST_UNIT * torch.linalg.cholesky(covariance).T)

    def _mismatch_priors(self, data: Data) -> dict[str, Any]:
        """The priors of the sites that `shuffled` makes."""
        priors = {name: prior for name, prior in self.priors.items() if name in mismatch.DEFAULTS}
        if data.rows.mismatch is not None:
            one = data.x.new_ones(())
            priors.setdefault(mismatch.RATE, dist.Beta(one, _FEW_FALSE * one))
        return priors


def _predictors(sites: Sites, design: Design, rows: Tensor | slice, ones: Tensor) -> Tensor:
    """(N, E) standardised predictors for those `rows` of the design. `ones` has the shape (E,)."""
    one = ones[0]
    unit = dist.Normal(0 * one, 1.0)
    coef = _term_coef(sites, design, ones)
    width = design.row_terms.shape[1]
    of_rows = design.row_terms[rows].to(one) @ coef[:width]
    of_groups = sites("intercept", ones.shape, unit) + design.group_terms.to(one) @ coef[width:]
    if count := design.context.shape[1]:
        of_groups = of_groups + design.context.to(one) @ sites(CONTEXT, (count, len(ones)), dist.Normal(0 * one, 0.17))
    if design.num_groups > 1:
        scale = sites("group_scale", (), dist.HalfNormal(0.5 * one))
        of_groups = of_groups + scale * sites("group_effect", (design.num_groups, len(ones)), unit)
    if design.effects:
        counts = [effect.count for effect in design.effects]
        scales = sites("level_scale", (len(counts),), dist.HalfNormal(0.5 * one))
        units = sites("level_effect", (sum(counts), len(ones)), unit).split(counts)
        for effect, scale, by_level in zip(design.effects, scales, units, strict=True):
            if effect.of_groups:
                of_groups = of_groups + scale * by_level[effect.level] * effect.column.to(one)[:, None]
            else:
                of_rows = of_rows + scale * by_level[effect.level[rows]] * effect.column[rows].to(one)[:, None]
    return of_rows + (of_groups[design.group[rows]] if design.num_groups > 1 else of_groups)


def _term_coef(sites: Sites, design: Design, ones: Tensor) -> Tensor:
    """The coefficients (R + K, E). The data know the slopes well, so those are sampled as they are, and not scaled."""
    one = ones[0]
    features = len(design.slopes)
    scale = sites("slope_scale", (), dist.Gamma(4 * one, 4 / 0.7))
    slopes = sites(SLOPE_COEF, (features, len(ones)), dist.Normal(0 * one, scale), Coordinates(linking=True))
    pyro.deterministic("slopes", design.slopes.to(one) @ slopes, event_dim=2)
    if len(design.term) == features:
        return slopes
    sizes = design.term_sizes[1:].to(one)
    scales = sites("term_scale", sizes.shape, dist.Exponential(1 / sizes))
    units = sites("term_coef", (len(design.term) - features, len(ones)), dist.Normal(0 * one, 1.0))
    return torch.cat([slopes, units * scales[design.term[features:] - 1, None]])


def _binomial_unit(rows: Rows, trials: int | str | None) -> float:
    """About the spread of the rows' log odds. Where the inputs hold the trials, the most go to the most successes."""
    y = rows.scaling.fitted_y
    assert y is not None
    columns = y.reshape(len(y), -1).double().cpu().numpy()
    successes = columns[:, 0]
    if isinstance(trials, str):
        groups = rows.scaling.fitted_groups
        of_inputs = rows.scaling.fitted_extras[trials].double().cpu().numpy()
        counts = np.pad(of_inputs, (0, groups.rows - len(of_inputs)), constant_values=np.nan)
        counts = counts[np.lexsort((counts, groups.of_input.cpu().numpy()))]
        successes = successes[np.lexsort((successes, groups.of_output.cpu().numpy()))]
    else:
        counts = columns[:, 1] if trials is None else np.full(len(y), trials)
    usable = successes <= counts
    if usable.sum() < 2:
        return _WIDEST_UNIT
    log_odds = np.log((successes[usable] + 0.5) / (counts[usable] - successes[usable] + 0.5))
    # Few trials cannot show a wide spread, so the noise of their log odds counts in full.
    spread = np.sqrt(log_odds.var() + 4 / (counts[usable].mean() + 0.5))
    return float(np.clip(1.3 * spread, _NARROWEST_UNIT, _WIDEST_UNIT))
