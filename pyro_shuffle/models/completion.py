"""The linking model for data in which some features travel with the outputs, or have missing values."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from pyro_shuffle.data import Data
from pyro_shuffle.data.rows import Rows
from pyro_shuffle.distributions.ranked import Warp
from pyro_shuffle.distributions.sequential import Regression, SequentialOutputs, Source, columns_of, log_ratio
from pyro_shuffle.models import linking_effects, mismatch
from pyro_shuffle.models.completion_design import CompletionDesign, Equation, completion_design
from pyro_shuffle.models.completion_rows import completion_rows
from pyro_shuffle.models.linking import BINARY_SIGMA, CONTEXT, CONTEXT_SD
from pyro_shuffle.models.linking_design import fitted_rows
from pyro_shuffle.models.primitive import shuffled
from pyro_shuffle.models.priors import Coordinates, Sites
from pyro_shuffle.ops.linking.warp import WAVES
from pyro_shuffle.ops.sums import index_add

MISSING = "missing_scores"
"""The site that holds the normal score of each missing cell, one variable after another."""

_TEXT = f"""CompletionModel
  Each incomplete input, then each column that travels with the output, and last the output, has a regression of
  ps.LinkingModel's form on the inputs and on those before it. Its sites begin with its name. Categories with no order
  have a probit regression for each but the last.
  terms           = those of ps.LinkingModel; each earlier variable's line and curve; their products; and for the
                    output, the formula's own functions and interactions
  term_scale      ~ Exponential with a mean of 0.08 to 0.7; for the output's slopes, Gamma(6, 6 / 0.7)
  {MISSING}  ~ Normal(0, 1): a missing cell has the observed value at that quantile
  mismatch_rate   ~ Beta(1, 10 or more), if pairs may be false: more for each column that travels
  The other priors are those of ps.LinkingModel."""


def is_completion_model(sites: Collection[str]) -> bool:
    """Whether the sites of a linking model are those of this one."""
    return any(name.endswith(".term_coef") for name in sites)


class _Fitted(NamedTuple):
    """One regression, at each input and at the stand-in for its group."""

    of_inputs: Regression
    of_strangers: Regression


@dataclass(frozen=True, repr=False)
class CompletionModel:
    """A Pyro program, `model(data)`, for the rows that `rows` makes. It draws the pairs and the missing cells together.

    Args:
        categories: whether the target's numbers stand for categories with no order.
    """

    categories: bool = False

    def rows(self, rows: Rows) -> Rows:
        return completion_rows(rows, self.categories)

    def __call__(self, data: Data) -> Tensor | None:
        design = completion_design(data)
        rows = fitted_rows(data)
        priors = mismatch.chosen_priors({})
        sites = Sites(priors, data)
        one = data.x.new_ones(())
        count = len(design.inputs)
        fitted = [[_regression(sites, design, equation, rows, one) for equation in own] for own in design.equations]
        true = [[step.of_inputs for step in own] for own in fitted]

        sizes = [len(variable.cells) for variable in design.variables]
        scores = sites(MISSING, (sum(sizes),), dist.Normal(0 * one, 1.0)) if any(sizes) else one.new_zeros(0)
        levels = [variable.levels(own) for variable, own in zip(design.variables, scores.split(sizes), strict=True)]
        held = [level[variable.entry[rows]] for variable, level in zip(design.inputs, levels, strict=False)]
        parts = [variable.base.to(one)[level] for variable, level in zip(design.inputs, held, strict=True)]
        base = torch.cat([*parts, design.known[rows].to(one)], 1)
        columns = columns_of(base, design.outputs, [], design.factors)
        of_inputs = torch.zeros_like(columns[:, 0])
        for variable, regressions, level in zip(design.inputs, true, held, strict=False):
            of_inputs = of_inputs + log_ratio(variable, regressions, level, columns)

        group = design.shared.group[rows]
        stand_ins = design.stand_ins.to(one)[group]
        near = None
        if design.has_near_strangers:
            strangers = Source(stand_ins, [[step.of_strangers for step in own] for own in fitted[count:]])
            near = ((_locality(sites, priors, one) * design.shared.known_group)[group], strangers)
        at_large = None if design.at_large is None else Source(stand_ins, design.at_large)
        source = Source(base, true[count:])
        fn = SequentialOutputs(design.outputs, levels[count:], design.factors, source, at_large, near, of_inputs)
        has_rate = data.rows.mismatch is not None and data.rows.candidates is None  # a linker's pairs have their own
        rate = {mismatch.RATE: dist.Beta(one, (2 + design.leaning) * one)} if has_rate else {}
        return shuffled("y", fn, data, priors=rate)

    def __repr__(self) -> str:
        return _TEXT


def _locality(sites: Sites, priors: Any, one: Tensor) -> Tensor:
    if mismatch.is_zero(priors.get(mismatch.LOCALITY)):
        return pyro.deterministic(mismatch.LOCALITY, 0 * one)
    return sites(mismatch.LOCALITY, (), dist.Beta(one, one))


def _regression(
    sites: Sites, whole: CompletionDesign, equation: Equation, rows: Tensor | slice, one: Tensor
) -> _Fitted:
    def site(name: str, shape: tuple[int, ...], default: Any, coordinates: Coordinates | None = None) -> Tensor:
        return sites(equation.prefix + name, shape, default, coordinates)

    design = equation.design
    unit = dist.Normal(0 * one, 1.0)
    group = design.group[rows]
    sizes = design.term_sizes.to(one)
    shapes = one.new_tensor([6.0 if equation.is_target else 1.0, *(1.0 for _ in design.term_names[1:])])
    scales = site("term_scale", sizes.shape, dist.Gamma(shapes, shapes / sizes))
    coef = site("term_coef", design.term.shape, unit, Coordinates(linking=True)) * scales[design.term]
    features = len(design.slopes)
    pyro.deterministic(equation.prefix + "slopes", design.slopes.to(one) @ coef[:features], event_dim=1)

    width = design.row_terms.shape[1]
    known = width - len(equation.columns)
    typical_terms = design.typical_terms.to(one)
    typical = typical_terms @ coef[:width]
    level = site("intercept", (), unit) + typical + design.group_terms.to(one) @ coef[width:]
    if count := design.context.shape[1]:
        level = level + design.context.to(one) @ site(CONTEXT, (count,), dist.Normal(0 * one, CONTEXT_SD))
    if design.num_groups > 1:
        scale = site("group_scale", (), dist.HalfNormal(0.5 * one))
        level = level + scale * site("group_effect", (design.num_groups,), unit)
    of_groups, of_rows = linking_effects.added_effects(site, design.effects, design.leans, rows, one)
    level = (level + of_groups)[group]

    zeros = one.new_zeros(len(whole.factors))
    spread = one.expand(len(group))
    sigma = BINARY_SIGMA * one
    of_known = zeros[0]
    noise_coef = zeros
    tail = None
    warp = one.new_zeros(WAVES)
    if not design.is_binary:
        sigma = site("sigma", (), dist.HalfNormal(one))
        if count := design.noise_terms.shape[1]:
            slopes = site("noise_coef", (count,), _noise_prior(equation, count, one))
            of_known = design.noise_terms[rows].to(one) @ slopes
            noise_coef = zeros.index_add(0, equation.noise, slopes[count - len(equation.noise) :])
        if design.num_groups > 1:
            scale = site("group_noise_scale", (), dist.HalfNormal(0.2 * one))
            spread = (scale * site("group_noise", (design.num_groups,), unit)).exp()[group]
        share = site("tail_share", (), dist.Beta(2 * one, 10 * one))
        tail = (share, site("tail_scale", (), dist.LogNormal(math.log(2.2) * one, 0.3)))
        warp = site("warp", (WAVES,), dist.Normal(0 * one, 0.4))

    of_columns = index_add(zeros, 0, equation.columns, coef[known:width] * equation.weights.to(one))
    mean = level + spread * (design.row_terms[rows].to(one) @ coef[:width] - typical[group]) + of_rows
    own = Regression(mean, spread, spread * sigma * of_known.exp(), of_columns, noise_coef, Warp.of(warp), tail)
    of_strangers = level - spread * (typical_terms[:, known:] @ coef[known:width])[group]
    return _Fitted(own, own._replace(mean=of_strangers, sd=spread * sigma))


def _noise_prior(equation: Equation, count: int, one: Tensor) -> dist.Normal:
    """An output with no partner is further from its group's level than a true pair's is from its own mean."""
    means = [0.0] * count
    deviations = [0.15] * count
    if equation.has_strangers:
        means[-1] = 0.4
        deviations[-1] = 0.5
    return dist.Normal(one.new_tensor(means), one.new_tensor(deviations))
