"""The effects of a formula's levels, such as clinics, and their scales. A step costs O(N), however many levels."""

import math

import numpy as np
from numpy.random import Generator

from pyro_shuffle.ops.linking.arrays import FIRST_TERM, NEAR, Effects, Inputs, Outputs, Priors, Values, Work
from pyro_shuffle.ops.linking.draws import (
    cholesky,
    compiled,
    dot,
    draw_deviation,
    draw_multiplier,
    solve_lower,
    solve_upper,
)
from pyro_shuffle.ops.linking.scores import source_normals

SHIFTS = 4
"""Sweeps for each draw of the slopes with the effects summed out. More of those would undo their over-relaxation."""

_RELAXATION = -0.8


@compiled
def compute_effects(inputs: Inputs, effects: Effects, values: Values, work: Work) -> None:
    """What the effects add to each input's mean, and to each group's level."""
    work.row_offset[:] = 0.0
    work.group_offset[:] = 0.0
    for index in range(len(effects.levels)):
        own = values.level_effect[effects.starts[index] : effects.starts[index + 1]]
        of_groups = np.zeros(len(work.group_offset))
        for row in range(len(work.row_offset)):
            added = effects.columns[index, row] * own[effects.levels[index, row]]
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
def _shift(
    terms: np.ndarray,
    level: np.ndarray,
    column: np.ndarray,
    own: np.ndarray,
    scale: float,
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
    precisions = np.full(len(own), scale**-2)
    pulls = -own / scale**2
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
    weights: np.ndarray,
    residuals: np.ndarray,
    priors: Priors,
    values: Values,
    random: Generator,
) -> None:
    """An over-relaxed draw of the effects `own`, and then their scale at `place`, by interweaving."""
    curvatures = np.zeros(len(own))
    pulls = np.zeros(len(own))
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

    The means in `work` must then be computed again.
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
        own = values.level_effect[effects.starts[index] : effects.starts[index + 1]]
        place = priors.first_effect + index
        if with_slopes:
            _shift(terms, level, column, own, values.scalars[place], weights, residuals, priors, values, random)
        _draw_effect(level, column, own, place, weights, residuals, priors, values, random)
    compute_effects(inputs, effects, values, work)
