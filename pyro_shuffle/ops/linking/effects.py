"""The effects of a formula's levels, such as clinics, and their scales. A step costs O(N), however many levels.

A set's draw leaves the totals of the sets that lean on it as they are. So while it is drawn, those followers' own parts
also hold what they had gained from it.
"""

import math

import numpy as np

from pyro_shuffle.ops._bundles_numba import Stream
from pyro_shuffle.ops._draws_numba import cholesky, compiled, dot, solve_lower, solve_upper
from pyro_shuffle.ops._steps_numba import SWEEP, Steps
from pyro_shuffle.ops.linking.arrays import FIRST_TERM, GROUP_SCALE, NEAR, Chain, Effects, Values
from pyro_shuffle.ops.linking.draws import RELAXATION, draw_deviation, draw_multiplier
from pyro_shuffle.ops.linking.means import compute_means
from pyro_shuffle.ops.linking.products import add_products, padded
from pyro_shuffle.ops.linking.scores import source_normal

_SHIFTS = 4  # sweeps for each draw of the slopes with the effects summed out; more would undo their over-relaxation


def effect_steps(chain: Chain, effects: Effects | None, random: Stream) -> Steps:
    """Each set of effects in turn. In some sweeps the slopes and the intercept are first drawn with it summed out."""
    if effects is None:
        return
    yield _weigh, chain
    for index in range(len(effects.levels)):
        if index in effects.leaders:
            yield _hand_over, chain, effects, index
        yield _shift, chain, effects, index, SWEEP, random
        yield _draw_effect, chain, effects, index, random
        if index in effects.leaders:
            yield _draw_leans, chain, effects, index, random
    yield compute_effects, chain, effects
    yield compute_means, chain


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
def _own_parts(chain: Chain, effects: Effects, index: int) -> tuple[np.ndarray, float]:
    """A view of one set's own parts, and their scale."""
    values = chain.values
    if index == len(effects.levels):
        return values.group_effect, values.scalars[GROUP_SCALE]
    own = values.level_effect[effects.starts[index] : effects.starts[index + 1]]
    return own, values.scalars[chain.priors.first_effect + index]


@compiled
def _column(chain: Chain, effects: Effects, index: int, row: int) -> float:
    """What multiplies an input's effect, given its source."""
    return effects.columns[index, row] * (effects.of_groups[index] or chain.work.source[row] != NEAR)


@compiled
def compute_effects(chain: Chain, effects: Effects) -> None:
    """What the effects add to each input's mean, and to each group's level."""
    work = chain.work
    work.row_offset.fill(0.0)
    totals = _totals(effects, chain.values)
    for group in range(len(work.group_offset)):
        work.group_offset[group] = totals[len(chain.values.level_effect) + group]
    for index in range(len(effects.levels)):
        of_groups = np.zeros(len(work.group_offset))
        for row in range(len(work.row_offset)):
            added = effects.columns[index, row] * totals[effects.starts[index] + effects.levels[index, row]]
            if effects.of_groups[index]:
                of_groups[chain.inputs.group[row]] = added
            else:
                work.row_offset[row] += added
        for group in range(len(of_groups)):
            work.group_offset[group] += of_groups[group]


@compiled
def _weigh(chain: Chain) -> None:
    work = chain.work
    for row in range(len(work.mean)):
        mean, inverse_sd = source_normal(chain, row)
        work.weights[row] = inverse_sd**2 * work.seen[row]
        work.residuals[row] = work.warped[row] - mean


@compiled
def _hand_over(chain: Chain, effects: Effects, index: int) -> None:
    """Add to the own parts of a set's followers what they gain from it."""
    totals = _totals(effects, chain.values)[effects.starts[index] :]
    for lean in range(len(effects.leaders)):
        if effects.leaders[lean] == index:
            parts = _own_parts(chain, effects, effects.followers[lean])[0]
            for code in range(len(parts)):
                parts[code] += chain.values.level_lean[lean] * totals[code]


@compiled
def _draw_leans(chain: Chain, effects: Effects, index: int, random: Stream) -> None:
    """The multiples of a set that its followers gain. Their own parts then give those gains up again."""
    multiples = chain.values.level_lean
    totals = _totals(effects, chain.values)[effects.starts[index] : effects.starts[index + 1]]
    for lean in range(len(effects.leaders)):
        if effects.leaders[lean] == index:
            parts, scale = _own_parts(chain, effects, effects.followers[lean])
            centre = chain.priors.level_lean[0, lean]
            sd = chain.priors.level_lean[1, lean]
            precision = dot(totals, totals) / scale**2 + sd**-2
            mean = (dot(totals, parts) / scale**2 + centre / sd**2) / precision
            multiples[lean] = mean + random.standard_normal() / math.sqrt(precision)
            for code in range(len(parts)):
                parts[code] -= multiples[lean] * totals[code]


@compiled
def _likelihood(chain: Chain, effects: Effects, index: int) -> tuple[np.ndarray, np.ndarray]:
    """What the rows, and its followers' priors, say of a set's own parts b: `pulls b - curvatures b² / 2`."""
    work = chain.work
    own = _own_parts(chain, effects, index)[0]
    pulls = np.zeros(len(own))
    curvatures = np.zeros(len(own))
    for row in range(len(work.mean)):
        code = effects.levels[index, row]
        column = _column(chain, effects, index, row)
        pulls[code] += work.weights[row] * column * (work.residuals[row] + column * own[code])
        curvatures[code] += work.weights[row] * column**2
    totals = _totals(effects, chain.values)[effects.starts[index] :]
    for lean in range(len(effects.leaders)):
        if effects.leaders[lean] == index:
            multiple = chain.values.level_lean[lean]
            parts, scale = _own_parts(chain, effects, effects.followers[lean])
            for code in range(len(own)):
                pulls[code] += multiple * (parts[code] - multiple * (totals[code] - own[code])) / scale**2
                curvatures[code] += (multiple / scale) ** 2
    return pulls, curvatures


@compiled
def _shift(chain: Chain, effects: Effects, index: int, sweep: int, random: Stream) -> None:
    """Draw a change δ in the features' slopes and the intercept, while one set changes by -H δ to make up for it.

    H is the slope of the effects' conditional mean on those coefficients, so this draws them with the effects summed
    out. Otherwise the intercept, or the slope of a feature that describes the levels, would hardly move.
    """
    if sweep % _SHIFTS:
        return
    inputs = chain.inputs
    priors = chain.priors
    values = chain.values
    work = chain.work
    slopes = 0
    intercept = 0  # which follows the terms
    for k in range(len(priors.term)):
        slopes += priors.term[k] == FIRST_TERM
        intercept += priors.term[k] >= 0
    size = slopes + 1
    level = effects.levels[index]
    own, scale = _own_parts(chain, effects, index)

    terms = np.empty((len(level), size))  # how each input's mean moves with those coefficients, given its source
    scaled = np.zeros((max(len(level), len(own)), padded(size)))
    made_up = np.zeros((len(own), size))  # H
    step = np.zeros(size)
    for row in range(len(level)):
        group = inputs.group[row]
        spread = 0.0 if work.source[row] == NEAR else work.spread[group]
        for k in range(slopes):
            typical = inputs.typical_terms[group, k]
            terms[row, k] = typical + spread * (inputs.row_terms[row, k] - typical)
        terms[row, slopes] = 1.0
        weight = work.weights[row]
        weighted = weight * _column(chain, effects, index, row)
        root = math.sqrt(weight)
        for k in range(size):
            made_up[level[row], k] += weighted * terms[row, k]
            scaled[row, k] = root * terms[row, k]
            step[k] += weight * work.residuals[row] * terms[row, k]
    precision = np.zeros((padded(size), padded(size)))
    add_products(precision, scaled, len(level), size, 1.0)
    pulls, curvatures = _likelihood(chain, effects, index)
    for code in range(len(own)):
        curvature = curvatures[code] + scale**-2
        for k in range(size):
            scaled[code, k] = made_up[code, k] / math.sqrt(curvature)
            made_up[code, k] /= curvature
            step[k] -= made_up[code, k] * (pulls[code] - curvature * own[code])
    add_products(precision, scaled, len(own), size, -1.0)

    for k in range(size):
        place = k if k < slopes else intercept
        sd = priors.coef[1, place] * (values.scalars[FIRST_TERM] if k < slopes else 1.0)
        step[k] -= (values.coef[place] - priors.coef[0, place]) / sd**2
        precision[k, k] += sd**-2
    root_matrix = cholesky(precision[:size])
    solve_lower(root_matrix, step)
    for k in range(size):
        step[k] += random.standard_normal()
    solve_upper(root_matrix, step)

    for k in range(size):
        values.coef[k if k < slopes else intercept] += step[k]
    changes = np.empty(len(own))
    for code in range(len(own)):
        changes[code] = -dot(made_up[code], step)
        own[code] += changes[code]
    for row in range(len(level)):
        work.residuals[row] -= dot(terms[row], step) + _column(chain, effects, index, row) * changes[level[row]]


@compiled
def _draw_effect(chain: Chain, effects: Effects, index: int, random: Stream) -> None:
    """An over-relaxed draw of one set's own parts, and then their scale, by interweaving."""
    place = chain.priors.first_effect + index
    own, scale = _own_parts(chain, effects, index)
    pulls, curvatures = _likelihood(chain, effects, index)
    before = np.empty(len(own))
    curvature = 0.0
    for code in range(len(own)):
        before[code] = own[code]
        variance = scale**2 / (1 + scale**2 * curvatures[code])
        mean = variance * pulls[code]
        noise = math.sqrt(variance * (1 - RELAXATION**2)) * random.standard_normal()
        own[code] = mean + RELAXATION * (own[code] - mean) + noise
        curvature += curvatures[code] * own[code] ** 2
    if chain.priors.free[place]:
        table = chain.priors.tables[place]
        old = draw_deviation(scale, table, float(len(own)), dot(own, own), random)
        new = draw_multiplier(old, table, dot(pulls, own) / old, curvature / old**2, random)
        chain.values.scalars[place] = new
        for code in range(len(own)):
            own[code] *= new / old
    for row in range(len(chain.work.mean)):
        code = effects.levels[index, row]
        chain.work.residuals[row] -= _column(chain, effects, index, row) * (own[code] - before[code])
