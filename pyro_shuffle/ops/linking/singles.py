"""The coefficients of a wide design that are drawn one at a time.

A joint draw of R coefficients costs N R² + R³, and a pass over single ones N R. The features' columns are whitened, so
a pass moves them nearly as far. Here a *column* has N + G entries: the inputs', and then the groups' typical ones.

A step δ along a column (z, t) adds `t δ + spread (z - t) δ` to the means of a group's inputs. The group's own effect
gives up `(1 - spread) t δ` with it. That leaves `spread z δ` for a true pair and `spread t δ` for a stranger, so the
step is one of a weighted regression on the column.
"""

import math

import numpy as np

from pyro_shuffle.ops._bundles_numba import Stream
from pyro_shuffle.ops._draws_numba import compiled
from pyro_shuffle.ops._steps_numba import Steps
from pyro_shuffle.ops.linking.arrays import FIRST_TERM, GROUP_SCALE, NEAR, Chain
from pyro_shuffle.ops.linking.draws import RELAXATION, draw_deviation, draw_multiplier
from pyro_shuffle.ops.linking.scores import source_normal


def compute_singles(chain: Chain) -> None:
    """What the single coefficients of each term add to the entries, and what they all do."""
    work = chain.work
    starts = chain.priors.single_starts
    for term, part in enumerate(work.single_parts):
        members = slice(starts[term], starts[term + 1])
        np.dot(chain.values.single_coef[members], chain.inputs.single_terms[members], out=part)
    work.single_parts.sum(0, out=work.single_total)


@compiled
def _weigh(chain: Chain) -> None:
    """The weight and the residual of each entry. A group's stands for its strangers and for its effect's prior.

    A group's effect gives up a multiple of the change in that residual: here its start, and in `_finish` its end.
    """
    values = chain.values
    work = chain.work
    spreads = work.spread
    rows = len(work.mean)
    groups = len(values.group_effect)
    weights = work.weights
    residuals = work.residuals
    weights.fill(0.0)
    residuals.fill(0.0)
    scale = values.scalars[GROUP_SCALE]
    for group in range(groups):
        if scale:
            weights[rows + group] = ((1 - spreads[group]) / scale) ** 2
            residuals[rows + group] = (1 - spreads[group]) * values.group_effect[group] / scale**2
    for row in range(rows):
        group = chain.inputs.group[row]
        mean, inverse_sd = source_normal(chain, row)
        entry = rows + group if work.source[row] == NEAR else row
        weight = inverse_sd**2 * work.seen[row] * spreads[group]
        weights[entry] += weight * spreads[group]
        residuals[entry] += weight * (work.warped[row] - mean)
    for entry in range(len(weights)):
        residuals[entry] = residuals[entry] / weights[entry] if weights[entry] else 0.0
    for group in range(groups):
        values.group_effect[group] -= (1 - spreads[group]) * residuals[rows + group]


@compiled
def _finish(chain: Chain) -> None:
    work = chain.work
    for group in range(len(work.spread)):
        chain.values.group_effect[group] += (1 - work.spread[group]) * work.residuals[len(work.mean) + group]
    work.single_total.fill(0.0)
    for term in range(len(work.single_parts)):
        for entry in range(len(work.single_total)):
            work.single_total[entry] += work.single_parts[term, entry]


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
    random: Stream,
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
def _draw_scale(chain: Chain, term: int, random: Stream) -> None:
    """A term's scale by interweaving, with any coefficients that are drawn jointly."""
    inputs = chain.inputs
    priors = chain.priors
    values = chain.values
    weights = chain.work.weights
    residuals = chain.work.residuals
    part = chain.work.single_parts[term]
    place = FIRST_TERM + term
    rows = len(inputs.group)
    members = range(priors.single_starts[term], priors.single_starts[term + 1])
    count = float(len(members))
    squares = 0.0
    for k in members:
        squares += (values.single_coef[k] / priors.single_sd[k]) ** 2
    column = np.empty(len(part))
    for entry in range(len(part)):
        column[entry] = part[entry]
    for j in range(len(values.coef)):
        if priors.term[j] == place:
            count += 1
            squares += (values.coef[j] / priors.coef[1, j]) ** 2
            for row in range(rows):
                column[row] += values.coef[j] * inputs.row_terms[row, j]
            for group in range(len(column) - rows):
                column[rows + group] += values.coef[j] * inputs.typical_terms[group, j]

    pull, curvature = _pull_and_curvature(column, weights, residuals)
    table = priors.tables[place]
    old = draw_deviation(values.scalars[place], table, count, squares, random)
    new = draw_multiplier(old, table, (pull + curvature) / old, curvature / old**2, random)
    values.scalars[place] = new
    factor = new / old
    for k in members:
        values.single_coef[k] *= factor
    for j in range(len(values.coef)):
        if priors.term[j] == place:
            values.coef[j] *= factor
    for entry in range(len(column)):
        part[entry] *= factor
        residuals[entry] -= (factor - 1) * column[entry]


@compiled
def _draw_term(chain: Chain, term: int, is_relaxed: bool, random: Stream) -> None:
    priors = chain.priors
    residuals = chain.work.residuals
    part = chain.work.single_parts[term]
    first = priors.single_starts[term]
    last = priors.single_starts[term + 1]
    sds = np.empty(last - first)
    for k in range(len(sds)):
        sds[k] = priors.single_sd[first + k] * chain.values.scalars[FIRST_TERM + term]
    for entry in range(len(part)):
        part[entry] += residuals[entry]
    columns = chain.inputs.single_terms[first:last]
    coef = chain.values.single_coef[first:last]
    draw_in_turn(columns, chain.work.weights, residuals, coef, sds, RELAXATION if is_relaxed else 0.0, random)
    for entry in range(len(part)):
        part[entry] -= residuals[entry]


def single_steps(chain: Chain, is_relaxed: bool, random: Stream) -> Steps:
    """The single coefficients of each term in turn, and its scale. The means in `work` must then be computed again."""
    if not len(chain.values.single_coef):
        return
    yield _weigh, chain
    for term in np.flatnonzero(np.diff(chain.priors.single_starts)).tolist():
        yield _draw_term, chain, term, is_relaxed, random
        if chain.priors.free[FIRST_TERM + term]:
            yield _draw_scale, chain, term, random
    yield _finish, chain
