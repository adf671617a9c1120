"""The noise of the warped scores: its level, its slopes, each group's own part, its tail, and that of strangers."""

import math

import numpy as np
from numpy.random import Generator

from pyro_shuffle.ops._draws_numba import cholesky, compiled, dot, slice_step, solve_lower, solve_upper
from pyro_shuffle.ops.linking.arrays import (
    GROUP_NOISE_SCALE,
    NEAR,
    SIGMA,
    STRANGER_SCALE,
    TAIL,
    TAIL_SCALE,
    Inputs,
    Outputs,
    Priors,
    Values,
    Work,
)
from pyro_shuffle.ops.linking.draws import draw_deviation, tabulated
from pyro_shuffle.ops.linking.scores import source_normals


@compiled
def _inverse_factors(terms: np.ndarray, coef: np.ndarray, level: float) -> np.ndarray:
    """(N,): exp(-level - coef · terms)."""
    factors = np.full(terms.shape[1], -level)
    for k in range(len(coef)):
        for row in range(len(factors)):
            factors[row] -= coef[k] * terms[k, row]
    for row in range(len(factors)):
        factors[row] = math.exp(factors[row])
    return factors


@compiled
def compute_noise(inputs: Inputs, values: Values, work: Work) -> None:
    of_row = _inverse_factors(inputs.noise_terms, values.noise_coef, math.log(values.scalars[SIGMA]))
    of_group = np.empty(len(values.group_noise))
    for group in range(len(of_group)):
        of_group[group] = math.exp(-values.group_noise[group])
        work.stranger_inverse_sd[group] = of_group[group] / values.scalars[STRANGER_SCALE]
    for row in range(len(of_row)):
        work.inverse_sd[row] = of_row[row] * of_group[inputs.group[row]]


@compiled
def _slopes_density(
    point: np.ndarray, squares: np.ndarray, counted: np.ndarray, terms: np.ndarray, priors: Priors
) -> tuple[float, np.ndarray]:
    """The log density of (log sigma, noise_coef), and its gradient less that of sigma's prior."""
    gradient = np.empty(len(point))
    excess = np.empty(len(squares))
    for row in range(len(squares)):
        excess[row] = counted[row] * (squares[row] - 1)
    gradient[0] = excess.sum()
    total = -gradient[0] / 2 - point[0] * counted.sum()
    if priors.free[SIGMA]:
        total += tabulated(priors.tables[SIGMA], point[0])
    for k in range(len(terms)):
        away = (point[k + 1] - priors.noise_coef[0, k]) / priors.noise_coef[1, k]
        total -= away**2 / 2 + point[k + 1] * dot(counted, terms[k])
        gradient[k + 1] = dot(excess, terms[k]) - away / priors.noise_coef[1, k]
    return total, gradient


@compiled
def _draw_slopes(
    squares: np.ndarray,
    counted: np.ndarray,
    inputs: Inputs,
    priors: Priors,
    values: Values,
    relaxation: float,
    random: Generator,
) -> None:
    """A Metropolis step for sigma and `noise_coef`, given the squared standardised residuals of the `counted` rows.

    With the Fisher information H = L Lᵀ, the gradient g and the relaxation a, the proposal's step is
    L⁻ᵀ ((1 - a) L⁻¹ g + √(1 - a²) ε). It is always accepted where the density is Normal with precision H.
    """
    size = len(inputs.noise_gram)
    first = 0 if priors.free[SIGMA] else 1
    count = counted.sum()
    information = np.zeros((size - first, size - first))
    for i in range(first, size):
        for j in range(first, size):
            information[i - first, j - first] = 2 * count * inputs.noise_gram[i, j]
        information[i - first, i - first] += 1 / priors.noise_coef[1, i - 1] ** 2 if i else 1.0
    root = cholesky(information)
    point = np.empty(size)
    for k in range(size):
        point[k] = values.noise_coef[k - 1] if k else math.log(values.scalars[SIGMA])
    before, gradient = _slopes_density(point, squares, counted, inputs.noise_terms, priors)

    spread = math.sqrt(1 - relaxation**2)
    solve_lower(root, gradient[first:])
    whitened = np.zeros(size)
    for k in range(first, size):
        noise = random.standard_normal()
        whitened[k] = (1 - relaxation) * gradient[k] + spread * noise
        before -= noise**2 / 2
    step = whitened.copy()
    solve_upper(root, step[first:])
    for k in range(size):
        point[k] += step[k]
    moved = _inverse_factors(inputs.noise_terms, step[1:], step[0])
    for row in range(len(moved)):
        moved[row] = squares[row] * (moved[row] ** 2 if counted[row] else 1.0)
    after, gradient = _slopes_density(point, moved, counted, inputs.noise_terms, priors)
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
def draw_group_noise(
    inputs: Inputs, outputs: Outputs, priors: Priors, values: Values, work: Work, random: Generator
) -> None:
    """Each group's log spread v, and then their scale, given v and given v over that scale.

    With a the outputs' departures from their group's level and b those of the means at v = 0, both in units of the
    noise at v = 0, a group of n has the log-likelihood -n v - Σ (a exp(-v) - b)² / 2. An input's offset does not
    grow with the spread, so it counts with the level.
    """
    noise = values.group_noise
    counts = np.zeros(len(noise))
    squares = np.zeros(len(noise))  # Σ a²
    cross = np.zeros(len(noise))  # Σ a b
    means, inverse_sds = source_normals(inputs, values, work)
    for position in range(len(means)):
        row = values.holder[position]
        group = inputs.group[row]
        root = inverse_sds[row] * outputs.seen[position]
        level = work.stranger_mean[group] + (0.0 if work.source[row] == NEAR else work.row_offset[row])
        departure = root * (work.warped[position] - level)
        counts[group] += root > 0
        squares[group] += departure**2
        cross[group] += departure * root * (means[row] - level)

    scale = values.scalars[GROUP_NOISE_SCALE]
    for group in range(len(noise)):
        spread = math.exp(noise[group])
        squares[group] *= spread**2
        cross[group] *= spread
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
def draw_noise(
    inputs: Inputs, outputs: Outputs, priors: Priors, values: Values, work: Work, relaxation: float, random: Generator
) -> None:
    """The scales of the tail and of strangers, and then sigma and the noise's slopes."""
    rows = len(work.score)
    squares = np.zeros(rows)  # by input: the squared standardised residuals
    true = np.zeros(rows)  # by input: 1 for a true pair with a seen output
    counts = np.zeros(4)  # by source
    totals = np.zeros(4)
    means, inverse_sds = source_normals(inputs, values, work)
    for position in range(rows):
        row = values.holder[position]
        if inverse_sds[row] and outputs.seen[position]:
            squares[row] = ((work.warped[position] - means[row]) * inverse_sds[row]) ** 2
            true[row] = work.source[row] != NEAR
            counts[work.source[row]] += 1
            totals[work.source[row]] += squares[row]

    factors = np.ones(4)
    for place, source in ((TAIL_SCALE, TAIL), (STRANGER_SCALE, NEAR)):
        if priors.free[place]:
            old = values.scalars[place]
            new = draw_deviation(old, priors.tables[place], counts[source], totals[source] * old**2, random)
            values.scalars[place] = new
            factors[source] = (old / new) ** 2
    for row in range(rows):
        squares[row] *= factors[work.source[row]]

    if priors.free[SIGMA] or len(values.noise_coef):
        if random.random() < 0.25:  # short steps get out of places where the density is far from Normal
            relaxation = 1 - 10 ** (-3 * random.random() - 0.1)
        _draw_slopes(squares, true, inputs, priors, values, relaxation, random)
