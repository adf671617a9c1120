"""The built-in linking model: a flexible regression whose only purpose is to draw the pairings."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import pyro
import pyro.distributions as dist
from torch import Tensor

from pyro_shuffle.data import Data
from pyro_shuffle.distributions.ranked import RankedOutputs, Strangers, Warp
from pyro_shuffle.models import mismatch
from pyro_shuffle.models.linking_design import Design, fitted_rows, linking_design
from pyro_shuffle.models.primitive import shuffled
from pyro_shuffle.models.priors import Coordinates, Sites, check_priors, describe
from pyro_shuffle.ops.linking.warp import WAVES

CONTEXT = "context"
"""The site by which the slopes between groups differ from those within them."""

BINARY_SIGMA = 0.8
"""The noise of an output with two values. They cannot show it, so this only sets the unit of the other sites."""

# A false pair's output fits the ranks exactly, while true pairs must pay for each site that shapes them. That favours
# high rates by about (1 - rate)⁻⁸ where the inputs say little, so the prior leans the other way.
_FEW_FALSE = 10.0

_FORMULA = {
    "y": "= the output at the quantile Phi(s), shuffled within groups, where T(s) = z",
    "z": "= level[g] + exp(group_noise_scale * group_noise[g]) * (terms(x) - terms(typical x of g) + noise)",
    "level": "= intercept + terms(key and typical x of g) + context . mean x of g + group_scale * group_effect",
    "terms": "= slopes, curves, products and the other columns, with coefficients term_scale * term_coef",
    "noise": "~ Normal(0, sigma * exp(noise_coef . x)), and in a share tail_share tail_scale times as wide",
    "T": "= a rising broken line, whose log slope is a sum of cosines with the weights warp",
}
_DEFAULTS = {
    "intercept": "~ Normal(0, 1)",
    "term_scale": "~ Gamma(6, 6 / 0.7) for the slopes; Exponential with a mean of 0.08 to 0.24 for the other terms",
    "term_coef": "~ Normal(0, 1)",
    CONTEXT: "~ Normal(0, 0.17), if the groups differ in their inputs",
    "group_scale": "~ HalfNormal(0.5), if there are groups",
    "group_effect": "~ Normal(0, 1)",
    "sigma": f"~ HalfNormal(1); for a binary output {BINARY_SIGMA}, without the next six sites",
    "noise_coef": "~ Normal(0, 0.15)",
    "group_noise_scale": "~ HalfNormal(0.2), if there are groups",
    "group_noise": "~ Normal(0, 1)",
    "tail_share": "~ Beta(2, 10)",
    "tail_scale": "~ LogNormal(log(2.2), 0.3)",
    "warp": "~ Normal(0, 0.4)",
    "stranger_scale": "~ InverseGamma(5, 3), if there are groups, and outputs that may have no partner",
    **mismatch.DEFAULTS,
    mismatch.RATE: f"~ Beta(1, {_FEW_FALSE:g}), if pairs may be false",
    mismatch.LOCALITY: "~ Beta(1, 1), with stranger_scale",
}


class LinkingModel:
    """A Pyro program, `model(data)`, that finds the pairs without trusting any one regression. Print it to see it.

    It sees the outputs through their ranks, and uses the features, the key and every other usable column of the inputs'
    table. Groups have their own level and spread, and the slope between groups may differ from that within them.

    Args:
        priors: replacements by site name, as for `ShuffledRegression`. The units are standard deviations, of the inputs
            and of the outputs' normal scores.
    """

    def __init__(self, priors: Mapping[str, Any] | None = None) -> None:
        self.priors = check_priors(priors, _DEFAULTS)

    def __call__(self, data: Data) -> Tensor | None:
        design = linking_design(data)
        rows = fitted_rows(data)
        group = design.group[rows]
        sites = Sites(mismatch.chosen_priors(self.priors), data)
        one = data.x.new_ones(())

        coef = self._term_coef(sites, design, one)
        width = design.row_terms.shape[1]
        typical = design.typical_terms.to(one) @ coef[:width]
        own = design.row_terms[rows].to(one) @ coef[:width] - typical[group]
        level = typical + design.group_terms.to(one) @ coef[width:] + self._group_levels(sites, design, one)

        spread = one.expand(design.num_groups)
        noise = BINARY_SIGMA * one
        tail = None
        warp = one.new_zeros(WAVES)
        if len(design.levels.values) > 2:
            noise = sites("sigma", (), dist.HalfNormal(one))
            if count := design.noise_terms.shape[1]:
                noise_coef = sites("noise_coef", (count,), dist.Normal(0 * one, 0.15))
                noise = noise * (design.noise_terms[rows].to(one) @ noise_coef).exp()
            if design.num_groups > 1:
                scale = sites("group_noise_scale", (), dist.HalfNormal(0.2 * one))
                spread = (scale * sites("group_noise", (design.num_groups,), dist.Normal(0 * one, 1.0))).exp()
            share = self._share(sites, "tail_share", dist.Beta(2 * one, 10 * one))
            tail = (share, sites("tail_scale", (), dist.LogNormal(math.log(2.2) * one, 0.3)))
            warp = sites("warp", (WAVES,), dist.Normal(0 * one, 0.4))

        strangers = None
        if design.has_strangers and design.num_groups > 1:
            # A prior that reached 0 would let the strangers collapse onto a group's equal outputs.
            sd = sites("stranger_scale", (), dist.InverseGamma(5 * one, 3 * one)) * spread
            locality = self._share(sites, mismatch.LOCALITY, dist.Beta(one, one)) * design.known_group
            strangers = Strangers(locality[group], level[group], sd[group])
        mean = level[group] + spread[group] * own
        fn = RankedOutputs(design.levels, Warp.of(warp), mean, spread[group] * noise, tail, strangers)
        return shuffled("y", fn, data, priors=self._mismatch_priors(data))

    def __repr__(self) -> str:
        own = {name: describe(prior) for name, prior in self.priors.items()}
        lines = _FORMULA | _DEFAULTS | own | {"y_matching": "~ uniform within each group g"}
        width = max(map(len, lines))
        return "\n".join(["LinkingModel", *(f"  {name:<{width}} {text}" for name, text in lines.items())])

    def default_sites(self) -> set[str]:
        """The values whose priors or formulas are this package's."""
        return {*_DEFAULTS, "slopes"} - {*self.priors}

    @staticmethod
    def _term_coef(sites: Sites, design: Design, one: Tensor) -> Tensor:
        """The coefficients of the terms. Any term may vanish, but the features' slopes are not expected to."""
        sizes = design.term_sizes.to(one)
        shapes = one.new_tensor([6.0, *(1.0 for _ in design.term_names[1:])])
        scale = sites("term_scale", sizes.shape, dist.Gamma(shapes, shapes / sizes))
        unit = sites("term_coef", design.term.shape, dist.Normal(0 * one, 1.0), Coordinates(linking=True))
        coef = unit * scale[design.term]
        pyro.deterministic("slopes", design.slopes.to(one) @ coef[: len(design.slopes)], event_dim=1)
        return coef

    @staticmethod
    def _group_levels(sites: Sites, design: Design, one: Tensor) -> Tensor:
        """What the groups' levels owe to neither their key nor their inputs' own effects."""
        level = sites("intercept", (), dist.Normal(0 * one, 1.0))
        if count := design.context.shape[1]:
            level = level + design.context.to(one) @ sites(CONTEXT, (count,), dist.Normal(0 * one, 0.17))
        if design.num_groups > 1:
            scale = sites("group_scale", (), dist.HalfNormal(0.5 * one))
            level = level + scale * sites("group_effect", (design.num_groups,), dist.Normal(0 * one, 1.0))
        return level

    def _share(self, sites: Sites, name: str, default: dist.Beta) -> Tensor:
        """Unlike a scale, a share may be fixed at 0."""
        if mismatch.is_zero(self.priors.get(name)):
            return pyro.deterministic(name, 0 * default.mean)
        return sites(name, (), default)

    def _mismatch_priors(self, data: Data) -> dict[str, Any]:
        """The priors of the sites that `shuffled` makes."""
        priors = {name: self.priors[name] for name in (mismatch.RATE, mismatch.COEF) if name in self.priors}
        if data.rows.mismatch is not None:
            one = data.x.new_ones(())
            priors.setdefault(mismatch.RATE, dist.Beta(one, _FEW_FALSE * one))
        return priors
