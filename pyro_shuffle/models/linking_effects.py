"""Group effects and large categories as the linking model has them: an effect for each level, times a column."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.nn.functional import pad

from pyro_shuffle.data.rows import Rows
from pyro_shuffle.models.group_effects import groups_of
from pyro_shuffle.models.linking_terms import Grouping
from pyro_shuffle.tables import repeats
from pyro_shuffle.tables.formulas.design import GroupEffect

OF_INPUTS = "1 | (input)"
"""The name of the effect that the outputs of one input share."""

_MANY_LEVELS = 50  # indicators of one category
_INTERCEPT_LEAN = 2.0  # prior deviations: intercepts usually vary more than slopes do
_SLOPE_LEAN = 1.0

DEFAULTS = {
    "level_scale": "~ HalfNormal(0.5), for each of a formula's random intercepts and slopes, and each large category",
    "level_effect": "~ Normal(0, 1)",
    "level_lean": f"~ Normal(0, {_INTERCEPT_LEAN:g}), a level's intercept for a unit of its slope; "
    f"Normal(0, {_SLOPE_LEAN:g}) between two slopes",
}
"""The priors of the effects' sites, in words."""


class Effect(NamedTuple):
    """Adds `column * effects[level]` to the mean. The effects come from one Normal, whose scale is learned."""

    name: str
    level: Tensor  # (N,) codes; (G,) if `of_groups`
    column: Tensor  # shaped like `level`: ones, or a standardised variable. It is 0 where there is no real input.
    num_levels: int
    of_groups: bool  # whether it is part of the groups' levels, which their strangers share


class Lean(NamedTuple):
    """Makes two effects of one grouping correlated: the follower gains a learned multiple of the leader."""

    follower: int | None  # the place of an earlier effect, or None for the groups' own
    leader: int
    size: float  # the prior deviation of the multiple


def large_categories(x: np.ndarray) -> list[range]:
    """Each long run of indicators among the features `x` (N, d), of which no row has two.

    As slopes they would share one scale with the other features, and so shrink those far too much.
    """
    if x.shape[1] < _MANY_LEVELS:
        return []
    runs = [range(0)]
    is_taken = np.zeros(len(x), bool)
    is_one = np.ascontiguousarray((x == 1).T)
    for column in np.flatnonzero((is_one.T | (x == 0)).all(0)).tolist():
        if column > runs[-1].stop or (is_taken & is_one[column]).any():
            runs.append(range(column, column))
            is_taken[:] = False
        runs[-1] = range(runs[-1].start, column + 1)
        is_taken |= is_one[column]
    return [run for run in runs if len(run) >= _MANY_LEVELS]


def build_effects(
    rows: Rows, grouping: Grouping, categories: Mapping[str, np.ndarray]
) -> tuple[tuple[Effect, ...], tuple[Lean, ...]]:
    """For each of the formula's groupings, an intercept, unless the groups' own effects serve, and each random slope.

    Each of the `categories`, given by its indicators, has an intercept likewise.
    The leans come in the order in which they apply: a leader is complete before it leads.
    """
    brackets: dict[frozenset[str], list[GroupEffect]] = {}
    of_inputs = _of_repeated_inputs(rows, grouping)
    for group in groups_of(rows):
        if not of_inputs or len(group.levels) < of_inputs[0].num_levels:  # or else each input is a level
            brackets.setdefault(frozenset(group.by), []).append(group)
    effects: list[Effect] = []
    leans = []
    for same in brackets.values():
        intercept, slopes = _of_one_grouping(same, rows, grouping)
        of_intercept = None if intercept is None else len(effects)
        effects += [] if intercept is None else [intercept]
        first = len(effects)
        effects += slopes
        for leader in range(first, len(effects)):
            leans.append(Lean(of_intercept, leader, _INTERCEPT_LEAN))
            leans += [Lean(follower, leader, _SLOPE_LEAN) for follower in range(first, leader)]
    for name, indicators in categories.items():
        level = np.where(indicators.any(1), indicators.argmax(1) + 1, 0)
        if (intercept := _intercept(name, level, indicators.shape[1] + 1, rows, grouping)) is not None:
            effects.append(intercept)
    return (*effects, *of_inputs), tuple(reversed(leans))


def _of_repeated_inputs(rows: Rows, grouping: Grouping) -> list[Effect]:
    """What the outputs of one input share, if inputs have several and the groups' own effects do not serve."""
    level = rows.scaling.fitted_extras.get(repeats.EXTRA)
    if level is None or not grouping.used <= int(level[-1]) < len(level) - 1:
        return []
    padding = (0, rows.scaling.fitted_groups.rows - len(level))
    column = torch.ones_like(level, dtype=torch.float64)
    return [Effect(OF_INPUTS, pad(level, padding), pad(column, padding), int(level[-1]) + 1, of_groups=False)]


def _of_one_grouping(brackets: list[GroupEffect], rows: Rows, grouping: Grouping) -> tuple[Effect | None, list[Effect]]:
    """Centring a slope's column moves part of the slope into the intercept, so every grouping has one."""
    extras = rows.scaling.fitted_extras
    level = extras[brackets[0].level_extra].cpu().numpy()
    count = len(brackets[0].levels)
    intercept = _intercept(f"1 | {brackets[0].name}", level, count, rows, grouping)
    if intercept is None:  # the levels are the groups, so they take the groups' codes
        level = grouping.codes
        count = len(grouping.sizes)

    slopes = []
    for group in brackets:
        columns = extras[group.columns_extra].double().cpu().numpy()
        for name, column in zip(group.columns, columns.T, strict=True):
            if np.ptp(column) > 0:
                standardised = (column - column.mean()) / column.std()
                slopes.append(_effect(f"{name} | {group.name}", level, standardised, count, rows))
    return intercept, slopes


def _intercept(name: str, level: np.ndarray, count: int, rows: Rows, grouping: Grouping) -> Effect | None:
    """For the real inputs' `level` among `count`. None if the levels are the groups."""
    if not grouping.is_constant(pd.Series(level)):
        return _effect(name, level, np.ones(len(level)), count, rows)
    if count >= grouping.used:
        return None
    of_group = np.zeros(len(grouping.sizes), np.int64)
    of_group[grouping.codes] = level
    return _effect(name, of_group, 1.0 * (grouping.sizes > 0), count, rows, of_groups=True)


def _effect(
    name: str, level: np.ndarray, column: np.ndarray, count: int, rows: Rows, of_groups: bool = False
) -> Effect:
    padding = (0, 0 if of_groups else rows.scaling.fitted_groups.rows - len(level))
    tensors = (torch.tensor(np.pad(part, padding), device=rows.x.device) for part in (level, column))
    return Effect(name, next(tensors), next(tensors), count, of_groups)


def added_effects(
    site: Callable[..., Tensor], effects: Sequence[Effect], leans: Sequence[Lean], rows: Tensor | slice, ones: Tensor
) -> tuple[Tensor | float, Tensor | float]:
    """What the effects add to each group's level, and to the mean of each of those `rows`.

    `site(name, shape, default)` samples their sites. `ones` has the shape of one row's mean.
    """
    of_groups: Tensor | float = 0.0
    of_rows: Tensor | float = 0.0
    if not effects:
        return of_groups, of_rows
    one = ones.new_ones(())
    counts = [effect.num_levels for effect in effects]
    scales = site("level_scale", (len(effects),), dist.HalfNormal(0.5 * one))
    units = site("level_effect", (sum(counts), *ones.shape), dist.Normal(0 * one, 1.0)).split(counts)
    totals = [scale * unit for scale, unit in zip(scales, units, strict=True)]
    sizes = one.new_tensor([lean.size for lean in leans])
    multiples = site("level_lean", sizes.shape, dist.Normal(0 * one, sizes)) if leans else sizes
    for lean, multiple in zip(leans, multiples, strict=True):
        if lean.follower is None:
            of_groups = of_groups + multiple * totals[lean.leader]
        else:
            totals[lean.follower] = totals[lean.follower] + multiple * totals[lean.leader]
    for effect, total in zip(effects, totals, strict=True):
        column = effect.column.to(total).reshape(-1, *(1,) * ones.dim())
        if effect.of_groups:
            of_groups = of_groups + total[effect.level] * column
        else:
            of_rows = of_rows + total[effect.level[rows]] * column[rows]
    return of_groups, of_rows
