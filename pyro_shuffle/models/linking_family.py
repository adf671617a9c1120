"""The linking model for outputs that ranks cannot describe: categories, successes in varying trials, and many zeros."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from pyro_shuffle.data import Data
from pyro_shuffle.data.rows import Rows
from pyro_shuffle.errors import DataError
from pyro_shuffle.models import linking_effects, mismatch
from pyro_shuffle.models.families.base import Likelihood, learned
from pyro_shuffle.models.likelihoods import chosen_likelihood
from pyro_shuffle.models.linking import CONTEXT, CONTEXT_SD, several_outputs
from pyro_shuffle.models.linking_design import Design, can_link, fitted_rows, linking_design
from pyro_shuffle.models.linking_family_outputs import BY_FAMILY, Scale
from pyro_shuffle.models.primitive import shuffled
from pyro_shuffle.models.priors import Coordinates, Sites, check_priors, describe

SLOPE_COEF = "slope_coef"
"""The site that marks this model."""

_FORMULA = {
    "eta": "= m + u * (intercept + terms + context . mean x of g + group_scale * group_effect[g] + effects)",
    "terms": "= slopes with slope_coef; curves, products, the key and the other columns with term_scale * term_coef",
    "effects": "= level_scale * level_effect for the row's levels, times its columns, if a formula has group effects",
    "m, u": "= the centre of the outputs on the scale of eta, and a unit of up to 2 that follows their spread",
}
_DEFAULTS = {
    "intercept": "~ Normal(0, 1)",
    "slope_scale": "~ Gamma(4, 4 / 0.7)",
    SLOPE_COEF: "~ Normal(0, slope_scale)",
    "term_scale": "~ Exponential with a mean of 0.08 to 0.24",
    "term_coef": "~ Normal(0, 1)",
    CONTEXT: f"~ Normal(0, {CONTEXT_SD}), if the groups differ in their inputs",
    "group_scale": "~ HalfNormal(0.5), if there are groups",
    "group_effect": "~ Normal(0, 1)",
    **linking_effects.DEFAULTS,
}


class FamilyLinkingModel:
    """A Pyro program, `model(data)`, with the terms of `LinkingModel` under a wider form of a family's likelihood.

    Successes are beta-binomial and counts negative binomial, so that rows may differ by more than their inputs say.
    Amounts count by their ranks. The chance of a zero has terms of its own. Print it to see its priors.

    Args:
        likelihood: "binomial", "categorical", "hurdle_gamma" or "zero_inflated_poisson", or the `likelihood` of a model
            that has one of those.
        priors: replacements by site name, as for `ShuffledRegression`.
        trials: as for `ShuffledRegression`.
    """

    def __init__(
        self, likelihood: str | Likelihood, priors: Mapping[str, Any] | None = None, *, trials: int | str | None = None
    ) -> None:
        self.likelihood = chosen_likelihood(likelihood, trials)
        if self.likelihood.name not in BY_FAMILY:
            raise ValueError(
                f"likelihood is {likelihood!r}. Choose from {list(BY_FAMILY)}; ps.LinkingModel serves the others."
            )
        self._outputs = BY_FAMILY[self.likelihood.name](self.likelihood)
        rate = {mismatch.RATE: f"~ Beta(1, {self._outputs.few_false:g}), if pairs may be false"}
        self._defaults = _DEFAULTS | self._outputs.defaults | mismatch.DEFAULTS | rate
        self.priors = check_priors(priors, self._defaults)

    def __call__(self, data: Data) -> Tensor | None:
        design = linking_design(data)
        learned(data.rows, self._check_targets)
        sites = Sites(mismatch.chosen_priors(self.priors), data)
        scale = Scale._make(part.to(data.x) for part in learned(data.rows, self._outputs.scale))
        ones = torch.ones_like(scale.centre)
        standardised = _predictors(sites, design, fitted_rows(data), ones, self._outputs.reported)
        fn = self._outputs.distribution(sites, scale.centre + standardised @ scale.mixing, scale, data)
        return shuffled("y", fn, data, priors=self._mismatch_priors(data))

    def __repr__(self) -> str:
        own = {name: describe(prior) for name, prior in self.priors.items()}
        outputs = {"y": f"~ {self._outputs.text}, shuffled within groups"}
        lines = outputs | _FORMULA | self._defaults | own | {"y_matching": "~ uniform within each group g"}
        width = max(map(len, lines))
        return "\n".join(["FamilyLinkingModel", *(f"  {name:<{width}} {text}" for name, text in lines.items())])

    def default_sites(self) -> set[str]:
        """The values whose priors or formulas are this package's."""
        return {*self._defaults, *mismatch.SITES, "slopes"} - {*self.priors}

    def _check_targets(self, rows: Rows) -> None:
        self.likelihood.check_targets(rows)
        has_own_trials = self.likelihood.outputs == "trials" and self.likelihood.trials is None
        if not (has_own_trials or can_link(rows)):
            raise several_outputs(rows)
        y = rows.scaling.fitted_y
        if self.likelihood.outputs != "categories" and y is not None and not (y > 0).any():
            raise DataError("Every output is 0, so there are no pairs to find. Check the target.")

    def _mismatch_priors(self, data: Data) -> dict[str, Any]:
        """The priors of the sites that `shuffled` makes."""
        priors = {name: prior for name, prior in self.priors.items() if name in mismatch.DEFAULTS}
        if data.rows.mismatch is not None and data.rows.candidates is None:
            one = data.x.new_ones(())
            priors.setdefault(mismatch.RATE, dist.Beta(one, self._outputs.few_false * one))
        return priors


def needs_its_family(likelihood: Likelihood, rows: Rows) -> bool:
    """Whether these outputs need a `FamilyLinkingModel`, since their ranks would mislead a `LinkingModel`."""
    return likelihood.name in BY_FAMILY and BY_FAMILY[likelihood.name].is_needed(likelihood, rows)


def _predictors(sites: Sites, design: Design, rows: Tensor | slice, ones: Tensor, reported: slice) -> Tensor:
    """(N, E) standardised predictors for those `rows` of the design. `ones` has the shape (E,)."""
    one = ones[0]
    unit = dist.Normal(0 * one, 1.0)
    coef = _term_coef(sites, design, ones, reported)
    width = design.row_terms.shape[1]
    of_rows = design.row_terms[rows].to(one) @ coef[:width]
    of_groups = sites("intercept", ones.shape, unit) + design.group_terms.to(one) @ coef[width:]
    if count := design.context.shape[1]:
        context = sites(CONTEXT, (count, len(ones)), dist.Normal(0 * one, CONTEXT_SD))
        of_groups = of_groups + design.context.to(one) @ context
    if design.num_groups > 1:
        scale = sites("group_scale", (), dist.HalfNormal(0.5 * one))
        of_groups = of_groups + scale * sites("group_effect", (design.num_groups, len(ones)), unit)
    to_groups, to_rows = linking_effects.added_effects(sites, design.effects, design.leans, rows, ones)
    of_groups = of_groups + to_groups
    of_rows = of_rows + to_rows
    return of_rows + (of_groups[design.group[rows]] if design.num_groups > 1 else of_groups)


def _term_coef(sites: Sites, design: Design, ones: Tensor, reported: slice) -> Tensor:
    """The coefficients (R + K, E). The data know the slopes well, so those are sampled as they are, and not scaled."""
    one = ones[0]
    features = len(design.slopes)
    scale = sites("slope_scale", (), dist.Gamma(4 * one, 4 / 0.7))
    slopes = sites(SLOPE_COEF, (features, len(ones)), dist.Normal(0 * one, scale), Coordinates(linking=True))
    pyro.deterministic("slopes", design.slopes.to(one) @ slopes[..., reported], event_dim=2)
    if len(design.term) == features:
        return slopes
    sizes = design.term_sizes[1:].to(one)
    scales = sites("term_scale", sizes.shape, dist.Exponential(1 / sizes))
    units = sites("term_coef", (len(design.term) - features, len(ones)), dist.Normal(0 * one, 1.0))
    return torch.cat([slopes, units * scales[design.term[features:] - 1, None]])
