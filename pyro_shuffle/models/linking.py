"""The built-in linking model: a flexible regression whose only purpose is to draw the pairings."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pyro
import pyro.distributions as dist
from torch import Tensor

from pyro_shuffle.data import Data
from pyro_shuffle.data.rows import Rows
from pyro_shuffle.distributions.ranked import Levels, RankedOutputs, Strangers, Warp
from pyro_shuffle.distributions.ranked_survival import Censoring, RankedSurvival
from pyro_shuffle.errors import DataError
from pyro_shuffle.models import linking_effects, mismatch
from pyro_shuffle.models.linking_design import Design, can_link, fitted_rows, linking_design
from pyro_shuffle.models.primitive import shuffled
from pyro_shuffle.models.priors import Coordinates, Sites, check_priors, describe
from pyro_shuffle.ops.linking.warp import WAVES

CONTEXT = "context"
"""The site by which the slopes between groups differ from those within them."""

CONTEXT_SD = 0.17

CENSORING = "censoring_"
"""Begins the names of the sites that describe when a censored output's follow-up ends."""

AT_RANDOM = "at_random"
"""Among those, the share of true pairs whose follow-up ends whatever their inputs."""

BINARY_SIGMA = 0.8
"""The noise of an output with two values. They cannot show it, so this only sets the unit of the other sites."""

# A false pair's output fits the ranks exactly, while true pairs must pay for each site that shapes them. That favours
# high rates by about (1 - rate)⁻⁸ where the inputs say little, so the prior leans the other way.
_FEW_FALSE = 10.0
# False pairs spare the regression for censoring too, as the share at random does. If censoring ignores the inputs, that
# share's Beta(1, b) prior so favours high rates by (1 - rate)⁻ᵇ, which the rate's prior makes up for.
_FEW_AT_RANDOM = 3.0

LEANING = 8.0
"""For the same reason, the prior of a linker's calibration is weighted by the share linked, to this power."""

_FORMULA = {
    "y": "= the output at the quantile Phi(s), shuffled within groups, where T(s) = z",
    "z": "= level[g] + exp(group_noise_scale * group_noise[g]) * (terms(x) - terms(typical x of g) + noise) + effects",
    "level": "= intercept + terms(key and typical x of g) + context . mean x of g + group_scale * group_effect",
    "terms": "= slopes, curves, products and the other columns, with coefficients term_scale * term_coef",
    "effects": "= level_scale * level_effect for the row's levels of groupings or large categories, times its columns",
    "noise": "~ Normal(0, sigma * exp(noise_coef . x)), and in a share tail_share tail_scale times as wide",
    "T": "= a rising broken line, whose log slope is a sum of cosines with the weights warp",
    f"{CENSORING}...": "= the same again with no tail, for the end of follow-up, if y is a censored (time, event)",
}
_DEFAULTS = {
    "intercept": "~ Normal(0, 1)",
    "term_scale": "~ Gamma(6, 6 / 0.7) for the slopes; Exponential with a mean of 0.08 to 0.24 for the other terms",
    "term_coef": "~ Normal(0, 1)",
    CONTEXT: f"~ Normal(0, {CONTEXT_SD}), if the groups differ in their inputs",
    "group_scale": "~ HalfNormal(0.5), if there are groups",
    "group_effect": "~ Normal(0, 1)",
    **linking_effects.DEFAULTS,
    "sigma": f"~ HalfNormal(1); for a binary output {BINARY_SIGMA}, without the next six sites",
    "noise_coef": "~ Normal(0, 0.15)",
    "group_noise_scale": "~ HalfNormal(0.2), if there are groups",
    "group_noise": "~ Normal(0, 1)",
    "tail_share": "~ Beta(2, 10)",
    "tail_scale": "~ LogNormal(log(2.2), 0.3)",
    "warp": "~ Normal(0, 0.4)",
    "stranger_scale": "~ InverseGamma(5, 3), if there are groups, and outputs that may have no partner",
    **mismatch.DEFAULTS,
    mismatch.RATE: f"~ Beta(1, {_FEW_FALSE:g}), if pairs may be false; "
    f"Beta(1, {_FEW_FALSE + _FEW_AT_RANDOM:g}) with a regression for censoring",
    mismatch.LOCALITY: "~ Beta(1, 1), with stranger_scale",
    CENSORING + AT_RANDOM: f"~ Beta(1, {_FEW_AT_RANDOM:g}), the share of true pairs whose follow-up ignores the inputs",
}
_CENSORING_SITES = [CENSORING + name for name in _DEFAULTS if not name.startswith(("tail_", "mismatch_", CENSORING))]


class LinkingModel:
    """A Pyro program, `model(data)`, that finds the pairs without trusting any one regression. Print it to see it.

    It sees the outputs through their ranks, and uses the features, the key and every other usable column of the inputs'
    table. Groups have their own level and spread, and the slope between groups may differ from that within them. A
    formula's group effects have their counterparts here. Two columns of outputs, the second of 0 and 1, are read as a
    right-censored (time, event).

    Args:
        priors: replacements by site name, as for `ShuffledRegression`. The units are standard deviations, of the inputs
            and of the outputs' normal scores.

    Example:
        >>> linking = ps.LinkingModel(priors={"context": 0.0})  # for ps.fit(model, data, linking=linking)
    """

    def __init__(self, priors: Mapping[str, Any] | None = None) -> None:
        self.priors = check_priors(priors, [*_DEFAULTS, *_CENSORING_SITES])

    def __call__(self, data: Data) -> Tensor | None:
        design = linking_design(data)
        if design.survival is None and not can_link(data.rows):
            raise several_outputs(data.rows)
        sites = Sites(mismatch.chosen_priors(self.priors), data)
        one = data.x.new_ones(())
        rows = fitted_rows(data)
        fn = _Regression(sites, self.priors, design, rows, one).outputs(design.levels)
        if design.survival is None:
            return shuffled("y", fn, data, priors=self._mismatch_priors(data))

        censoring = None
        if design.survival.of_censoring is not None:
            regression = _Regression(sites, self.priors, design, rows, one, CENSORING)
            ends = regression.outputs(design.survival.of_censoring)
            censoring = Censoring(ends, regression.share(AT_RANDOM, dist.Beta(one, _FEW_AT_RANDOM * one)))
        return shuffled("y", RankedSurvival(design.survival, fn, censoring), data, priors=self._mismatch_priors(data))

    def __repr__(self) -> str:
        own = {name: describe(prior) for name, prior in self.priors.items()}
        lines = _FORMULA | _DEFAULTS | own | {"y_matching": "~ uniform within each group g"}
        width = max(map(len, lines))
        return "\n".join(["LinkingModel", *(f"  {name:<{width}} {text}" for name, text in lines.items())])

    def default_sites(self) -> set[str]:
        """The values whose priors or formulas are this package's."""
        return {*_DEFAULTS, *_CENSORING_SITES, "slopes", CENSORING + "slopes"} - {*self.priors}

    def _mismatch_priors(self, data: Data) -> dict[str, Any]:
        """The priors of the sites that `shuffled` makes."""
        names = (mismatch.RATE, mismatch.COEF, mismatch.SHIFT, mismatch.POWER)
        priors = {name: self.priors[name] for name in names if name in self.priors}
        if data.rows.mismatch is not None and data.rows.candidates is None:
            one = data.x.new_ones(())
            survival = linking_design(data).survival
            has_censoring = survival is not None and survival.of_censoring is not None
            priors.setdefault(mismatch.RATE, dist.Beta(one, (_FEW_FALSE + has_censoring * _FEW_AT_RANDOM) * one))
        return priors


def several_outputs(rows: Rows) -> DataError:
    assert rows.scaling.fitted_y is not None
    return DataError(
        "The linking model needs one output for each row, as y of shape (N,) or as a censored (time, event), but the "
        f"data have outputs of shape {tuple(rows.scaling.fitted_y.shape)}. For several outputs, fit with "
        "linking='joint' or with a linking model of your own."
    )


@dataclass(frozen=True)
class _Regression:
    """The sites of one ranked regression. That for the time of censoring has a `prefix`, and no tail or locality."""

    sites: Sites
    priors: Mapping[str, Any]
    design: Design
    rows: Tensor | slice  # those of the design that the model was given
    one: Tensor
    prefix: str = ""

    def outputs(self, levels: Levels) -> RankedOutputs:
        design = self.design
        one = self.one
        group = design.group[self.rows]
        coef = self._term_coef()
        width = design.row_terms.shape[1]
        typical = design.typical_terms.to(one) @ coef[:width]
        own = design.row_terms[self.rows].to(one) @ coef[:width] - typical[group]
        level = typical + design.group_terms.to(one) @ coef[width:] + self._group_levels()
        of_groups, of_rows = linking_effects.added_effects(self._site, design.effects, design.leans, self.rows, one)
        level = level + of_groups

        spread = one.expand(design.num_groups)
        noise = BINARY_SIGMA * one
        tail = None
        warp = one.new_zeros(WAVES)
        if not design.is_binary:
            noise = self._site("sigma", (), dist.HalfNormal(one))
            if count := design.noise_terms.shape[1]:
                noise_coef = self._site("noise_coef", (count,), dist.Normal(0 * one, 0.15))
                noise = noise * (design.noise_terms[self.rows].to(one) @ noise_coef).exp()
            if design.num_groups > 1:
                scale = self._site("group_noise_scale", (), dist.HalfNormal(0.2 * one))
                spread = (scale * self._site("group_noise", (design.num_groups,), dist.Normal(0 * one, 1.0))).exp()
            if not self.prefix:
                share = self.share("tail_share", dist.Beta(2 * one, 10 * one))
                tail = (share, self._site("tail_scale", (), dist.LogNormal(math.log(2.2) * one, 0.3)))
            warp = self._site("warp", (WAVES,), dist.Normal(0 * one, 0.4))

        strangers = None
        if design.has_strangers and design.num_groups > 1:
            # A prior that reached 0 would let the strangers collapse onto a group's equal outputs.
            sd = self._site("stranger_scale", (), dist.InverseGamma(5 * one, 3 * one)) * spread
            locality = one if self.prefix else self.share(mismatch.LOCALITY, dist.Beta(one, one))
            strangers = Strangers((locality * design.known_group)[group], level[group], sd[group])
        mean = level[group] + spread[group] * own + of_rows
        return RankedOutputs(levels, Warp.of(warp), mean, spread[group] * noise, tail, strangers)

    def share(self, name: str, default: dist.Beta) -> Tensor:
        """Unlike a scale, a share may be fixed at 0."""
        if mismatch.is_zero(self.priors.get(self.prefix + name)):
            return pyro.deterministic(self.prefix + name, 0 * default.mean)
        return self._site(name, (), default)

    def _site(self, name: str, shape: tuple[int, ...], default: Any, coordinates: Coordinates | None = None) -> Tensor:
        return self.sites(self.prefix + name, shape, default, coordinates)

    def _term_coef(self) -> Tensor:
        """The coefficients of the terms. Any term may vanish, but the features' slopes are not expected to."""
        design = self.design
        one = self.one
        sizes = design.term_sizes.to(one)
        # Censoring often has nothing to do with the features, so there their slopes may vanish too.
        shapes = one.new_tensor([1.0 if self.prefix else 6.0, *(1.0 for _ in design.term_names[1:])])
        scale = self._site("term_scale", sizes.shape, dist.Gamma(shapes, shapes / sizes))
        unit = self._site("term_coef", design.term.shape, dist.Normal(0 * one, 1.0), Coordinates(linking=True))
        coef = unit * scale[design.term]
        pyro.deterministic(self.prefix + "slopes", design.slopes.to(one) @ coef[: len(design.slopes)], event_dim=1)
        return coef

    def _group_levels(self) -> Tensor:
        """What the groups' levels owe to neither their key nor their inputs' own effects."""
        design = self.design
        one = self.one
        level = self._site("intercept", (), dist.Normal(0 * one, 1.0))
        if count := design.context.shape[1]:
            level = level + design.context.to(one) @ self._site(CONTEXT, (count,), dist.Normal(0 * one, CONTEXT_SD))
        if design.num_groups > 1:
            scale = self._site("group_scale", (), dist.HalfNormal(0.5 * one))
            level = level + scale * self._site("group_effect", (design.num_groups,), dist.Normal(0 * one, 1.0))
        return level
