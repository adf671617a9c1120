"""A formula's group effects as the linking model has them: an effect for each level, times a column."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyro_shuffle.data.rows import Rows
from pyro_shuffle.models.linking_terms import Grouping


class Effect(NamedTuple):
    """Adds `column * effects[level]` to the mean. The `count` effects come from one Normal, whose scale is learned."""

    name: str
    level: Tensor  # (N,) codes; (G,) if `of_groups`
    column: Tensor  # shaped like `level`: ones, or a standardised variable. It is 0 where there is no real input.
    count: int
    of_groups: bool  # whether it is part of the groups' levels, which their strangers share


def build_effects(rows: Rows, grouping: Grouping, has_strangers: bool) -> tuple[Effect, ...]:
    """An intercept for each of the formula's groupings, unless the groups' own effects serve, and each random slope."""
    design = rows.names.design
    extras = rows.scaling.fitted_extras
    fillers = rows.scaling.fitted_groups.rows - len(grouping.codes)

    def effect(name: str, level: np.ndarray, column: np.ndarray, of_groups: bool = False) -> Effect:
        padding = (0, 0 if of_groups else fillers)
        tensors = (torch.tensor(np.pad(part, padding), device=rows.x.device) for part in (level, column))
        return Effect(name, next(tensors), next(tensors), int(level.max()) + 1, of_groups)

    effects = []
    with_intercept = set()
    for group in () if design is None else design.groups:
        level = extras[group.level_extra].cpu().numpy()
        # Centring a slope's column moves part of the slope into the intercept, so every grouping gets one.
        if frozenset(group.by) not in with_intercept:
            with_intercept.add(frozenset(group.by))
            if not grouping.is_constant(pd.Series(level)):
                effects.append(effect(f"1 | {group.name}", level, np.ones(len(level))))
            elif has_strangers and len(group.levels) < grouping.used:
                # Some of a group's outputs may not be its own, so the other groups of its level have more to say.
                of_group = np.zeros(len(grouping.sizes), np.int64)
                of_group[grouping.codes] = level
                effects.append(effect(f"1 | {group.name}", of_group, 1.0 * (grouping.sizes > 0), of_groups=True))
        columns = extras[group.columns_extra].double().cpu().numpy()
        for name, column in zip(group.columns, columns.T, strict=True):
            if np.ptp(column) > 0:
                effects.append(effect(f"{name} | {group.name}", level, (column - column.mean()) / column.std()))
    return tuple(effects)
