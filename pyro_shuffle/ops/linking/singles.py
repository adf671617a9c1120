"""The coefficients of a wide design that are drawn one at a time.

A joint draw of R coefficients costs N R² + R³, and a pass over single ones N R. The features' columns are whitened, so
a pass moves them nearly as far. Here a *column* has N + G entries: the inputs', and then the groups' typical ones.

A step δ along a column (z, t) adds `t δ + spread (z - t) δ` to the means of a group's inputs. The group's own effect
gives up `(1 - spread) t δ` with it. That leaves `spread z δ` for a true pair and `spread t δ` for a stranger, so the
step is one of a weighted regression on the column.
"""

import math

import numpy as np
from numpy.random import Generator

from pyro_shuffle.ops._draws_numba import compiled
from pyro_shuffle.ops.linking.arrays import FIRST_TERM, GROUP_SCALE, NEAR, Inputs, Outputs, Priors, Values, Work
from pyro_shuffle.ops.linking.draws import draw_deviation, draw_multiplier
from pyro_shuffle.ops.linking.scores import source_normals


def compute_singles(inputs: Inputs, priors: Priors, values: Values, work: Work) -> None:
    """What the single coefficients of each term add to the entries, and what they all do."""
    for term, part in enumerate(work.single_parts):
        members = slice(priors.single_starts[term], priors.single_starts[term + 1])
        np.dot(values.single_coef[members], inputs.single_terms[members], out=part)
    work.single_parts.sum(0, out=work.single_total)


@compiled
def _regression(inputs: Inputs, outputs: Outputs, values: Values, work: Work) -> tuple[np.ndarray, np.ndarray]:
    """The weight and the residual of each entry. A group's stands for its strangers and for its effect's prior."""
    rows = len(work.mean)
    groups = len(values.group_effect)
    weights = np.zeros(rows + groups)
    residuals = np.zeros(rows + groups)
    spreads = np.empty(groups)
    scale = values.scalars[GROUP_SCALE]
    for group in range(groups):
        spreads[group] = math.exp(values.group_noise[group])
        if scale:
            weights[rows + group] = ((1 - spreads[group]) / scale) ** 2
            residuals[rows + group] = (1 - spreads[group]) * values.group_effect[group] / scale**2
    means, inverse_sds = source_normals(inputs, values, work)
    for position in range(rows):
        row = values.holder[position]
        group = inputs.group[row]
        entry = rows + group if work.source[row] == NEAR else row
        weight = inverse_sds[row] ** 2 * outputs.seen[position] * spreads[group]
        weights[entry] += weight * spreads[group]
        residuals[entry] += weight * (work.warped[position] - means[row])
    for entry in range(len(weights)):
        residuals[entry] = residuals[entry] / weights[entry] if weights[entry] else 0.0
    return weights, residuals


@compiled
def _pull_and_curvature(column: np.ndarray, weights: np.ndarray, residuals: np.ndarray) -> tuple[float, float]:
    pull = 0.0
    curvature = 0.0
    for entry in range(len(column)):
        weighted = weights[entry] * column[entry]
        pull += weighted * residuals[entry]
        curvature += weighted * column[entry]
    return pull, curvature


@compiled
def draw_in_turn(
    columns: np.ndarray,
    weights: np.ndarray,
    residuals: np.ndarray,
    coef: np.ndarray,
    sds: np.ndarray,
    relaxation: float,
    random: Generator,
) -> None:
    """An over-relaxed draw of each of `coef`, whose priors have the deviations `sds`. The `residuals` follow."""
    for k in range(len(coef)):
        column = columns[k]
        pull, curvature = _pull_and_curvature(column, weights, residuals)
        variance = sds[k] ** 2 / (1 + sds[k] ** 2 * curvature)
        mean = variance * (pull + curvature * coef[k])
        noise = math.sqrt(variance * (1 - relaxation**2)) * random.standard_normal()
        step = (1 - relaxation) * (mean - coef[k]) + noise
        coef[k] += step
        for entry in range(len(column)):
            residuals[entry] -= step * column[entry]


@compiled
def _draw_scale(
    inputs: Inputs,
    priors: Priors,
    values: Values,
    term: int,
    part: np.ndarray,
    weights: np.ndarray,
    residuals: np.ndarray,
    random: Generator,
) -> None:
    """A term's scale by interweaving, with any coefficients that are drawn jointly. `part` is that of the rest."""
    place = FIRST_TERM + term
    rows = len(inputs.group)
    members = range(priors.single_starts[term], priors.single_starts[term + 1])
    joint = np.flatnonzero(priors.term == place)
    squares = 0.0
    for k in members:
        squares += (values.single_coef[k] / priors.single_sd[k]) ** 2
    column = part.copy()
    for j in joint:
        squares += (values.coef[j] / priors.coef[1, j]) ** 2
        for row in range(rows):
            column[row] += values.coef[j] * inputs.row_terms[row, j]
        for group in range(len(column) - rows):
            column[rows + group] += values.coef[j] * inputs.typical_terms[group, j]

    pull, curvature = _pull_and_curvature(column, weights, residuals)
    table = priors.tables[place]
    old = draw_deviation(values.scalars[place], table, float(len(members) + len(joint)), squares, random)
    new = draw_multiplier(old, table, (pull + curvature) / old, curvature / old**2, random)
    values.scalars[place] = new
    factor = new / old
    for k in members:
        values.single_coef[k] *= factor
    for j in joint:
        values.coef[j] *= factor
    for entry in range(len(column)):
        part[entry] *= factor
        residuals[entry] -= (factor - 1) * column[entry]


@compiled
def draw_singles(
    inputs: Inputs, outputs: Outputs, priors: Priors, values: Values, work: Work, relaxation: float, random: Generator
) -> None:
    """The single coefficients of each term in turn, and its scale. The means in `work` must then be computed again."""
    weights, residuals = _regression(inputs, outputs, values, work)
    at_first = residuals.copy()
    work.single_total[:] = 0.0
    for term in range(len(work.single_parts)):
        first = priors.single_starts[term]
        last = priors.single_starts[term + 1]
        if first == last:
            continue
        part = work.single_parts[term]
        sds = priors.single_sd[first:last].copy()
        for k in range(len(sds)):
            sds[k] *= values.scalars[FIRST_TERM + term]
        for entry in range(len(part)):
            part[entry] += residuals[entry]
        coef = values.single_coef[first:last]
        draw_in_turn(inputs.single_terms[first:last], weights, residuals, coef, sds, relaxation, random)
        for entry in range(len(part)):
            part[entry] -= residuals[entry]
        if priors.free[FIRST_TERM + term]:
            _draw_scale(inputs, priors, values, term, part, weights, residuals, random)
        for entry in range(len(part)):
            work.single_total[entry] += part[entry]
    rows = len(work.mean)
    for group in range(len(values.group_effect)):
        moved = at_first[rows + group] - residuals[rows + group]
        values.group_effect[group] -= (1 - math.exp(values.group_noise[group])) * moved
