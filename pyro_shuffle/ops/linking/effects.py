"""The effects of a formula's levels, such as clinics, and their scales. A step costs O(N), however many levels."""

import math

import numpy as np
from numpy.random import Generator

from pyro_shuffle.ops._draws_numba import cholesky, compiled, dot, solve_lower, solve_upper
from pyro_shuffle.ops.linking.arrays import (
    FIRST_TERM,
    GROUP_SCALE,
    NEAR,
    Effects,
    Inputs,
    Outputs,
    Priors,
    Values,
    Work,
)
from pyro_shuffle.ops.linking.draws import draw_deviation, draw_multiplier
from pyro_shuffle.ops.linking.scores import source_normals

SHIFTS = 4
"""Sweeps for each draw of the slopes with the effects summed out. More of those would undo their over-relaxation."""

_RELAXATION = -0.8


@compiled
def _totals(effects: Effects, values: Values) -> np.ndarray:
    """`level_effect` with what it gains by leaning, and then what the groups' own effects gain."""
    totals = np.zeros(len(values.level_effect) + len(values.group_effect))
    for place in range(len(values.level_effect)):
        totals[place] = values.level_effect[place]
    for lean in range(len(effects.leaders)):
        leader = effects.starts[effects.leaders[lean]]
        follower = effects.starts[effects.followers[lean]]
        for code in range(effects.starts[effects.leaders[lean] + 1] - leader):
            totals[follower + code] += values.level_lean[lean] * totals[leader + code]
    return totals


@compiled
def _own_parts(effects: Effects, priors: Priors, values: Values, index: int) -> tuple[np.ndarray, float]:
    """A view of one set's own parts, and their scale."""
    if index == len(effects.levels):
        return values.group_effect, values.scalars[GROUP_SCALE]
    own = values.level_effect[effects.starts[index] : effects.starts[index + 1]]
    return own, values.scalars[priors.first_effect + index]


@compiled
def compute_effects(inputs: Inputs, effects: Effects, values: Values, work: Work) -> None:
    """What the effects add to each input's mean, and to each group's level."""
    work.row_offset[:] = 0.0
    totals = _totals(effects, values)
    for group in range(len(work.group_offset)):
        work.group_offset[group] = totals[len(values.level_effect) + group]
    for index in range(len(effects.levels)):
        of_groups = np.zeros(len(work.group_offset))
        for row in range(len(work.row_offset)):
            added = effects.columns[index, row] * totals[effects.starts[index] + effects.levels[index, row]]
            if effects.of_groups[index]:
                of_groups[inputs.group[row]] = added
            else:
                work.row_offset[row] += added
        for group in range(len(of_groups)):
            work.group_offset[group] += of_groups[group]


@compiled
def _moved_terms(inputs: Inputs, values: Values, work: Work, slopes: int) -> np.ndarray:
    """(N, slopes + 1): how each input's mean moves with the features' slopes and the intercept, given its source."""
    terms = np.ones((len(work.source), slopes + 1))
    for row in range(len(terms)):
        group = inputs.group[row]
        spread = 0.0 if work.source[row] == NEAR else math.exp(values.group_noise[group])
        for k in range(slopes):
            typical = inputs.typical_terms[group, k]
            terms[row, k] = typical + spread * (inputs.row_terms[row, k] - typical)
    return terms


@compiled
def _from_followers(effects: Effects, priors: Priors, values: Values, index: int) -> tuple[float, np.ndarray]:
    """What its followers' priors say of a set's own parts b, if their totals are held: `pulls b - curvature b² / 2`."""
    own = _own_parts(effects, priors, values, index)[0]
    curvature = 0.0
    pulls = np.zeros(len(own))
    for lean in range(len(effects.leaders)):
        if effects.leaders[lean] == index:
            multiple = values.level_lean[lean]
            parts, scale = _own_parts(effects, priors, values, effects.followers[lean])
            curvature += (multiple / scale) ** 2
            for code in range(len(own)):
                pulls[code] += multiple * (parts[code] + multiple * own[code]) / scale**2
    return curvature, pulls


@compiled
def _draw_leans(
    effects: Effects, priors: Priors, values: Values, index: int, before: np.ndarray, random: Generator
) -> None:
    """The multiples of a set that its followers gain. Their own parts keep their totals as they were `before`."""
    now = _totals(effects, values)[effects.starts[index] : effects.starts[index + 1]]
    for lean in range(len(effects.leaders)):
        if effects.leaders[lean] == index:
            parts, scale = _own_parts(effects, priors, values, effects.followers[lean])
            for code in range(len(parts)):
                parts[code] += values.level_lean[lean] * before[effects.starts[index] + code]
            centre = priors.level_lean[0, lean]
            sd = priors.level_lean[1, lean]
            precision = dot(now, now) / scale**2 + sd**-2
            mean = (dot(now, parts) / scale**2 + centre / sd**2) / precision
            values.level_lean[lean] = mean + random.standard_normal() / math.sqrt(precision)
            for code in range(len(parts)):
                parts[code] -= values.level_lean[lean] * now[code]


@compiled
def _shift(
    terms: np.ndarray,
    level: np.ndarray,
    column: np.ndarray,
    own: np.ndarray,
    scale: float,
    followed: tuple[float, np.ndarray],
    weights: np.ndarray,
    residuals: np.ndarray,
    priors: Priors,
    values: Values,
    random: Generator,
) -> None:
    """Draw a change δ in the coefficients of `terms`, while the effects `own` change by -H δ to make up for it.

    H is the slope of the effects' conditional mean on those coefficients, so this draws them with the effects summed
    out. Otherwise the intercept, or the slope of a feature that describes the levels, would hardly move.
    """
    size = terms.shape[1]
    places = np.arange(size)
    places[-1] = (priors.term >= 0).sum()  # the intercept follows the terms
    precisions = np.full(len(own), scale**-2 + followed[0])
    pulls = followed[1] - own * precisions
    crossed = np.zeros((len(own), size))
    scaled = np.empty(terms.shape)
    step = np.zeros(size)
    for row in range(len(level)):
        weighted = weights[row] * column[row]
        root = math.sqrt(weights[row])
        precisions[level[row]] += weighted * column[row]
        pulls[level[row]] += weighted * residuals[row]
        for k in range(size):
            crossed[level[row], k] += weighted * terms[row, k]
            scaled[row, k] = root * terms[row, k]
            step[k] += weights[row] * residuals[row] * terms[row, k]
    made_up = np.empty(crossed.shape)  # H
    for code in range(len(own)):
        for k in range(size):
            made_up[code, k] = crossed[code, k] / precisions[code]
            step[k] -= made_up[code, k] * pulls[code]

    precision = scaled.T @ scaled
    of_effects = made_up.T @ crossed
    for k in range(size):
        place = places[k]
        sd = priors.coef[1, place] * (values.scalars[priors.term[place]] if k < size - 1 else 1.0)
        step[k] -= (values.coef[place] - priors.coef[0, place]) / sd**2
        for other in range(size):
            precision[k, other] -= of_effects[k, other]
        precision[k, k] += sd**-2
    root_matrix = cholesky(precision)
    solve_lower(root_matrix, step)
    for k in range(size):
        step[k] += random.standard_normal()
    solve_upper(root_matrix, step)

    for k in range(size):
        values.coef[places[k]] += step[k]
    changes = np.empty(len(own))
    for code in range(len(own)):
        changes[code] = -dot(made_up[code], step)
        own[code] += changes[code]
    for row in range(len(level)):
        residuals[row] -= dot(terms[row], step) + column[row] * changes[level[row]]


@compiled
def _draw_effect(
    level: np.ndarray,
    column: np.ndarray,
    own: np.ndarray,
    place: int,
    followed: tuple[float, np.ndarray],
    weights: np.ndarray,
    residuals: np.ndarray,
    priors: Priors,
    values: Values,
    random: Generator,
) -> None:
    """An over-relaxed draw of the effects `own`, and then their scale at `place`, by interweaving."""
    curvatures = np.full(len(own), followed[0])
    pulls = followed[1].copy()
    for row in range(len(level)):
        residuals[row] += column[row] * own[level[row]]
        curvatures[level[row]] += weights[row] * column[row] ** 2
        pulls[level[row]] += weights[row] * column[row] * residuals[row]
    scale = values.scalars[place]
    curvature = 0.0
    for code in range(len(own)):
        variance = scale**2 / (1 + scale**2 * curvatures[code])
        mean = variance * pulls[code]
        noise = math.sqrt(variance * (1 - _RELAXATION**2)) * random.standard_normal()
        own[code] = mean + _RELAXATION * (own[code] - mean) + noise
        curvature += curvatures[code] * own[code] ** 2
    if priors.free[place]:
        table = priors.tables[place]
        old = draw_deviation(scale, table, float(len(own)), dot(own, own), random)
        new = draw_multiplier(old, table, dot(pulls, own) / old, curvature / old**2, random)
        values.scalars[place] = new
        for code in range(len(own)):
            own[code] *= new / old
    for row in range(len(level)):
        residuals[row] -= column[row] * own[level[row]]


@compiled
def draw_effects(
    inputs: Inputs,
    outputs: Outputs,
    effects: Effects,
    priors: Priors,
    values: Values,
    work: Work,
    with_slopes: bool,
    random: Generator,
) -> None:
    """Each set of effects in turn. `with_slopes`, the slopes and the intercept are first drawn with it summed out.

    A set's draw leaves the others' totals as they are. The means in `work` must then be computed again.
    """
    means, inverse_sds = source_normals(inputs, values, work)
    weights = np.empty(len(means))  # by input
    residuals = np.empty(len(means))
    for position in range(len(means)):
        row = values.holder[position]
        weights[row] = inverse_sds[row] ** 2 * outputs.seen[position]
        residuals[row] = work.warped[position] - means[row]
    terms = np.empty((0, 0))
    if with_slopes:
        terms = _moved_terms(inputs, values, work, (priors.term == FIRST_TERM).sum())
    for index in range(len(effects.levels)):
        level = effects.levels[index]
        column = effects.columns[index].copy()
        for row in range(len(column)):
            if work.source[row] == NEAR and not effects.of_groups[index]:
                column[row] = 0.0
        own, scale = _own_parts(effects, priors, values, index)
        before = _totals(effects, values)
        followed = _from_followers(effects, priors, values, index)
        if with_slopes:
            _shift(terms, level, column, own, scale, followed, weights, residuals, priors, values, random)
        _draw_effect(
            level, column, own, priors.first_effect + index, followed, weights, residuals, priors, values, random
        )
        _draw_leans(effects, priors, values, index, before, random)
    compute_effects(inputs, effects, values, work)
