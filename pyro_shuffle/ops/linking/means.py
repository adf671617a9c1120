"""The mean of the warped scores: its coefficients, the groups' effects, and the scales of both."""

import math

import numpy as np
from numpy.random import Generator

from pyro_shuffle.ops._draws_numba import cholesky, compiled, dot, solve_lower, solve_upper
from pyro_shuffle.ops.linking.arrays import FIRST_TERM, GROUP_SCALE, NEAR, Inputs, Outputs, Priors, Values, Work
from pyro_shuffle.ops.linking.draws import draw_deviation, draw_multiplier
from pyro_shuffle.ops.linking.scores import source_normals


@compiled
def compute_means(inputs: Inputs, values: Values, work: Work) -> None:
    """Each input's mean is its group's level, plus the group's spread times the input's own departure from it."""
    width = inputs.row_terms.shape[1]
    row_coef = values.coef[:width]
    group_coef = values.coef[width:]
    typical = inputs.typical_terms @ row_coef
    of_key = inputs.group_terms @ group_coef
    rows = len(work.mean)
    spreads = np.empty(len(typical))
    for group in range(len(typical)):
        typical[group] += work.single_total[rows + group]
        work.stranger_mean[group] = typical[group] + of_key[group] + values.group_effect[group]
        work.stranger_mean[group] += work.group_offset[group]
        spreads[group] = math.exp(values.group_noise[group])
    own = inputs.row_terms @ row_coef
    for row in range(rows):
        group = inputs.group[row]
        departure = own[row] + work.single_total[row] - typical[group]
        work.mean[row] = work.stranger_mean[group] + spreads[group] * departure + work.row_offset[row]


@compiled
def weighted_sums(inputs: Inputs, outputs: Outputs, values: Values, work: Work) -> tuple:
    """Each group's weight, its weighted means (G, P + 1), and the products of deviations from those (P + 1, P + 1).

    The last column is the warped score, less the offsets and the single terms. A group's strangers share one row.
    """
    rows, width = inputs.row_terms.shape
    groups = len(values.group_effect)
    size = len(values.coef)
    scaled = work.scaled_terms
    weights = np.zeros(groups)
    sums = np.zeros((groups, width + 1))
    strangers = np.zeros((groups, 2))
    inverse_sds = source_normals(inputs, values, work)[1]
    spreads = np.empty(groups)
    for group in range(groups):
        spreads[group] = math.exp(values.group_noise[group])
    for position in range(rows):
        row = values.holder[position]
        group = inputs.group[row]
        root = inverse_sds[row] * outputs.seen[position]
        value = work.warped[position] - work.group_offset[group] - work.single_total[rows + group]
        if work.source[row] == NEAR:
            strangers[group, 0] += root**2
            strangers[group, 1] += root**2 * value
            root = 0.0
        spread = spreads[group]
        value -= work.row_offset[row] + spread * (work.single_total[row] - work.single_total[rows + group])
        weights[group] += root**2
        for k in range(width):
            typical = inputs.typical_terms[group, k]
            term = root * (typical + spread * (inputs.row_terms[row, k] - typical))
            scaled[position, k] = term
            sums[group, k] += root * term
        scaled[position, width] = root * value
        sums[group, width] += root**2 * value

    means = np.zeros((groups, size + 1))
    for group in range(groups):
        root = math.sqrt(strangers[group, 0])
        weights[group] += strangers[group, 0]
        for k in range(width):
            scaled[rows + group, k] = root * inputs.typical_terms[group, k]
        scaled[rows + group, width] = strangers[group, 1] / root if root else 0.0
        if not weights[group]:
            continue
        inverse = 1 / math.sqrt(weights[group])
        for k in range(width + 1):
            sums[group, k] = (sums[group, k] + root * scaled[rows + group, k]) * inverse
            means[group, k if k < width else size] = sums[group, k] * inverse
        for k in range(width, size):
            means[group, k] = inputs.group_terms[group, k - width]

    raw = scaled.T @ scaled
    of_means = sums.T @ sums
    within = np.zeros((size + 1, size + 1))
    for i in range(width + 1):
        for j in range(width + 1):
            within[i if i < width else size, j if j < width else size] = raw[i, j] - of_means[i, j]
    return weights, means, within


@compiled
def _draw_coef(products: np.ndarray, priors: Priors, values: Values, relaxation: float, random: Generator) -> None:
    """Adler's (1981) over-relaxed Gaussian draw, made in units of each coefficient's prior deviation."""
    size = len(values.coef)
    sd = priors.coef[1].copy()
    for k in range(size):
        if priors.term[k] >= 0:
            sd[k] *= values.scalars[priors.term[k]]
    centre = priors.coef[0]
    precision = np.empty((size, size))
    step = np.empty(size)
    for i in range(size):
        for j in range(size):
            precision[i, j] = sd[i] * products[i, j] * sd[j]
        precision[i, i] += 1
        step[i] = sd[i] * (products[i, size] - dot(centre, products[i]))
    root = cholesky(precision)
    solve_lower(root, step)
    for k in range(size):
        step[k] = (1 - relaxation) * step[k] + math.sqrt(1 - relaxation**2) * random.standard_normal()
    solve_upper(root, step)
    for k in range(size):
        values.coef[k] = centre[k] + sd[k] * step[k] + relaxation * (values.coef[k] - centre[k])


@compiled
def _draw_term_scales(products: np.ndarray, priors: Priors, values: Values, random: Generator) -> None:
    """Each scale given its coefficients, and then given their ratios to it: Yu and Meng's (2011) interweaving."""
    coef = values.coef
    size = len(coef)
    for place in range(FIRST_TERM, priors.first_effect):
        starts = priors.single_starts[place - FIRST_TERM :]
        has_singles = len(starts) > 1 and starts[0] < starts[1]  # whose draws take in its scale
        if has_singles or not priors.free[place]:
            continue
        members = np.flatnonzero(priors.term == place)
        squares = 0.0
        pull = 0.0
        curvature = 0.0
        for i in members:
            squares += (coef[i] / priors.coef[1, i]) ** 2
            pull += coef[i] * (products[i, size] - dot(coef, products[i]))
            for j in members:
                curvature += coef[i] * products[i, j] * coef[j]
        table = priors.tables[place]
        old = draw_deviation(values.scalars[place], table, float(len(members)), squares, random)
        new = draw_multiplier(old, table, (pull + curvature) / old, curvature / old**2, random)
        values.scalars[place] = new
        for i in members:
            coef[i] *= new / old


@compiled
def _draw_group_effects(
    weights: np.ndarray, means: np.ndarray, priors: Priors, values: Values, random: Generator
) -> None:
    """The groups' effects, and then their scale, by the same interweaving."""
    effects = values.group_effect
    coef = values.coef
    scale = values.scalars[GROUP_SCALE]
    pull = 0.0
    curvature = 0.0
    for group in range(len(effects)):
        residual = means[group, -1]
        for k in range(len(coef)):
            residual -= coef[k] * means[group, k]
        variance = scale**2 / (1 + scale**2 * weights[group])
        effects[group] = variance * weights[group] * residual + math.sqrt(variance) * random.standard_normal()
        pull += weights[group] * effects[group] * residual
        curvature += weights[group] * effects[group] ** 2
    if priors.free[GROUP_SCALE]:
        table = priors.tables[GROUP_SCALE]
        old = draw_deviation(scale, table, float(len(effects)), dot(effects, effects), random)
        new = draw_multiplier(old, table, pull / old, curvature / old**2, random)
        values.scalars[GROUP_SCALE] = new
        for group in range(len(effects)):
            effects[group] *= new / old


@compiled
def draw_means(
    inputs: Inputs,
    outputs: Outputs,
    priors: Priors,
    values: Values,
    work: Work,
    relaxation: float,
    use_pairs: bool,
    random: Generator,
) -> None:
    """The coefficients and their scales with the groups' effects integrated out, and then those effects.

    Without `use_pairs` only the groups' means count. That is no valid update, but a start that needs no matching.
    """
    weights, means, within = weighted_sums(inputs, outputs, values, work)
    between = np.empty(means.shape)
    for group in range(len(means)):
        root = math.sqrt(weights[group] / (1 + values.scalars[GROUP_SCALE] ** 2 * weights[group]))
        for k in range(means.shape[1]):
            between[group, k] = root * means[group, k]
    products = between.T @ between
    if use_pairs:
        for i in range(len(products)):
            for j in range(len(products)):
                products[i, j] += within[i, j]
    _draw_coef(products, priors, values, relaxation, random)
    _draw_term_scales(products, priors, values, random)
    _draw_group_effects(weights, means, priors, values, random)
    compute_means(inputs, values, work)
