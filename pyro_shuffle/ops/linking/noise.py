"""The noise of the warped scores: its level, its slopes, each group's own part, its tail, and that of strangers."""

import math

import numpy as np

from pyro_shuffle.ops._bundles_numba import Stream
from pyro_shuffle.ops._draws_numba import cholesky, compiled, dot, slice_step, solve_lower, solve_upper
from pyro_shuffle.ops._steps_numba import Steps
from pyro_shuffle.ops.linking.arrays import GROUP_NOISE_SCALE, NEAR, SIGMA, STRANGER_SCALE, TAIL, TAIL_SCALE, Chain
from pyro_shuffle.ops.linking.draws import RELAXATION, draw_deviation, tabulated
from pyro_shuffle.ops.linking.scores import source_normal


@compiled
def _fill_inverse_factors(factors: np.ndarray, terms: np.ndarray, coef: np.ndarray, level: float) -> None:
    """With exp(-level - coef · terms)."""
    for row in range(len(factors)):
        factors[row] = -level
    for k in range(len(coef)):
        for row in range(len(factors)):
            factors[row] -= coef[k] * terms[k, row]
    for row in range(len(factors)):
        factors[row] = math.exp(factors[row])


@compiled
def compute_noise(chain: Chain) -> None:
    """The groups' spreads too, which the means need."""
    values = chain.values
    work = chain.work
    _fill_inverse_factors(work.inverse_sd, chain.inputs.noise_terms, values.noise_coef, math.log(values.scalars[SIGMA]))
    for group in range(len(work.spread)):
        work.spread[group] = math.exp(values.group_noise[group])
        work.stranger_inverse_sd[group] = 1 / (work.spread[group] * values.scalars[STRANGER_SCALE])
    for row in range(len(work.inverse_sd)):
        work.inverse_sd[row] /= work.spread[chain.inputs.group[row]]


@compiled
def _slopes_density(
    chain: Chain, point: np.ndarray, squares: np.ndarray, counted: np.ndarray, gradient: np.ndarray
) -> float:
    """The log density of (log sigma, noise_coef). It fills in the `gradient`, less that of sigma's prior."""
    priors = chain.priors
    terms = chain.inputs.noise_terms
    count = dot(counted, counted)
    gradient[0] = dot(counted, squares) - count
    total = -gradient[0] / 2 - point[0] * count
    if priors.free[SIGMA]:
        total += tabulated(priors.tables[SIGMA], point[0])
    for k in range(len(terms)):
        away = (point[k + 1] - priors.noise_coef[0, k]) / priors.noise_coef[1, k]
        of_counted = dot(counted, terms[k])
        total -= away**2 / 2 + point[k + 1] * of_counted
        gradient[k + 1] = dot(squares, terms[k]) - of_counted - away / priors.noise_coef[1, k]
    return total


@compiled
def _draw_slopes(chain: Chain, random: Stream) -> None:
    """A Metropolis step for sigma and `noise_coef`, given what `_draw_scales` left.

    With the Fisher information H = L Lᵀ, the gradient g and the relaxation a, the proposal's step is
    L⁻ᵀ ((1 - a) L⁻¹ g + √(1 - a²) ε). It is always accepted where the density is Normal with precision H.
    """
    inputs = chain.inputs
    priors = chain.priors
    values = chain.values
    counted = chain.work.weights[: len(inputs.group)]
    squares = chain.work.residuals[: len(inputs.group)]
    relaxation = RELAXATION
    if random.random() < 0.25:  # short steps get out of places where the density is far from Normal
        relaxation = 1 - 10 ** (-3 * random.random() - 0.1)
    size = len(inputs.noise_gram)
    first = 0 if priors.free[SIGMA] else 1
    count = dot(counted, counted)
    information = np.zeros((size - first, size - first))
    for i in range(first, size):
        for j in range(first, size):
            information[i - first, j - first] = 2 * count * inputs.noise_gram[i, j]
        information[i - first, i - first] += 1 / priors.noise_coef[1, i - 1] ** 2 if i else 1.0
    root = cholesky(information)
    point = np.empty(size)
    for k in range(size):
        point[k] = values.noise_coef[k - 1] if k else math.log(values.scalars[SIGMA])
    gradient = np.empty(size)
    before = _slopes_density(chain, point, squares, counted, gradient)

    spread = math.sqrt(1 - relaxation**2)
    solve_lower(root, gradient[first:])
    whitened = np.zeros(size)
    step = np.zeros(size)
    for k in range(first, size):
        noise = random.standard_normal()
        step[k] = whitened[k] = (1 - relaxation) * gradient[k] + spread * noise
        before -= noise**2 / 2
    solve_upper(root, step[first:])
    for k in range(size):
        point[k] += step[k]
    moved = np.empty(len(squares))
    _fill_inverse_factors(moved, inputs.noise_terms, step[1:], step[0])
    for row in range(len(moved)):
        moved[row] = squares[row] * (moved[row] ** 2 if counted[row] else 1.0)
    after = _slopes_density(chain, point, moved, counted, gradient)
    solve_lower(root, gradient[first:])
    for k in range(first, size):
        after -= ((whitened[k] + (1 - relaxation) * gradient[k]) / spread) ** 2 / 2

    if after - before > -random.standard_exponential():
        values.scalars[SIGMA] *= math.exp(step[0])
        for k in range(1, size):
            values.noise_coef[k - 1] = point[k]


@compiled
def _group_noise_density(value: float, given: tuple) -> float:
    count, squares, cross, scale = given
    inverse = math.exp(-value)
    return -count * value - squares * inverse**2 / 2 + cross * inverse - (value / scale) ** 2 / 2


@compiled
def _group_noise_scale_density(log_scale: float, given: tuple) -> float:
    table, counts, squares, cross, units = given
    scale = math.exp(log_scale)
    total = tabulated(table, log_scale)
    for group in range(len(units)):
        inverse = math.exp(-scale * units[group])
        total -= counts[group] * scale * units[group] + squares[group] * inverse**2 / 2 - cross[group] * inverse
    return total


@compiled
def _draw_group_noise(chain: Chain, random: Stream) -> None:
    """Each group's log spread v, and then their scale, given v and given v over that scale.

    With a the outputs' departures from their group's level and b those of the means at v = 0, both in units of the
    noise at v = 0, a group of n has the log-likelihood -n v - Σ (a exp(-v) - b)² / 2. An input's offset does not
    grow with the spread, so it counts with the level.
    """
    priors = chain.priors
    values = chain.values
    work = chain.work
    noise = values.group_noise
    counts = np.zeros(len(noise))
    squares = np.zeros(len(noise))  # Σ a²
    cross = np.zeros(len(noise))  # Σ a b
    for row in range(len(work.mean)):
        group = chain.inputs.group[row]
        mean, inverse_sd = source_normal(chain, row)
        root = inverse_sd * work.seen[row]
        level = work.stranger_mean[group] + (0.0 if work.source[row] == NEAR else work.row_offset[row])
        departure = root * (work.warped[row] - level)
        counts[group] += root > 0
        squares[group] += departure**2
        cross[group] += departure * root * (mean - level)

    scale = values.scalars[GROUP_NOISE_SCALE]
    for group in range(len(noise)):
        squares[group] *= work.spread[group] ** 2
        cross[group] *= work.spread[group]
        given = (counts[group], squares[group], cross[group], scale)
        width = 5 / math.sqrt(2 * counts[group] + 1 / scale**2)
        noise[group] = slice_step(_group_noise_density, given, noise[group], width, random)
    if priors.free[GROUP_NOISE_SCALE]:
        table = priors.tables[GROUP_NOISE_SCALE]
        scale = draw_deviation(scale, table, float(len(noise)), dot(noise, noise), random)
        units = np.empty(len(noise))
        for group in range(len(noise)):
            units[group] = noise[group] / scale
        others = (table, counts, squares, cross, units)
        scale = math.exp(slice_step(_group_noise_scale_density, others, math.log(scale), 2.0, random))
        values.scalars[GROUP_NOISE_SCALE] = scale
        for group in range(len(noise)):
            noise[group] = scale * units[group]


@compiled
def _follow_group_noise(chain: Chain) -> None:
    """Bring the means and the noise in `work` to the groups' new spreads, more quickly than by computing them."""
    work = chain.work
    factors = np.empty(len(work.spread))
    for group in range(len(factors)):
        spread = math.exp(chain.values.group_noise[group])
        factors[group] = spread / work.spread[group]
        work.spread[group] = spread
        work.stranger_inverse_sd[group] /= factors[group]
    for row in range(len(work.mean)):
        group = chain.inputs.group[row]
        level = work.stranger_mean[group] + work.row_offset[row]
        work.mean[row] = level + factors[group] * (work.mean[row] - level)
        work.inverse_sd[row] /= factors[group]


@compiled
def _draw_scales(chain: Chain, random: Stream) -> None:
    """Those of the tail and of strangers.

    A true pair with a seen output then has 1 in the `weights`, and its squared standardised residual in the
    `residuals`. Other rows have 0 in both.
    """
    priors = chain.priors
    scalars = chain.values.scalars
    work = chain.work
    true = work.weights
    squares = work.residuals[: len(work.score)]
    counts = np.zeros(4)  # by source
    totals = np.zeros(4)
    for row in range(len(squares)):
        mean, inverse_sd = source_normal(chain, row)
        source = work.source[row]
        is_counted = work.seen[row] and inverse_sd != 0
        squares[row] = ((work.warped[row] - mean) * inverse_sd) ** 2 if is_counted else 0.0
        true[row] = is_counted and source != NEAR
        counts[source] += is_counted
        totals[source] += squares[row]

    factors = np.ones(4)
    for place, source in ((TAIL_SCALE, TAIL), (STRANGER_SCALE, NEAR)):
        if priors.free[place]:
            old = scalars[place]
            scalars[place] = draw_deviation(old, priors.tables[place], counts[source], totals[source] * old**2, random)
            factors[source] = (old / scalars[place]) ** 2
    for row in range(len(squares)):
        squares[row] *= factors[work.source[row]] * true[row]


def noise_steps(chain: Chain, random: Stream) -> Steps:
    if chain.has(GROUP_NOISE_SCALE):
        yield _draw_group_noise, chain, random
        yield _follow_group_noise, chain
    yield _draw_scales, chain, random
    if chain.priors.free[SIGMA] or len(chain.values.noise_coef):
        yield _draw_slopes, chain, random
    yield compute_noise, chain
