"""The mean of the warped scores: its coefficients, the groups' effects, and the scales of both."""

import math

import numpy as np

from pyro_shuffle.ops._bundles_numba import Stream
from pyro_shuffle.ops._draws_numba import cholesky, compiled, dot, solve_lower, solve_upper
from pyro_shuffle.ops._steps_numba import Steps
from pyro_shuffle.ops.linking.arrays import FIRST_TERM, GROUP_SCALE, NEAR, Chain
from pyro_shuffle.ops.linking.draws import RELAXATION, draw_deviation, draw_multiplier
from pyro_shuffle.ops.linking.products import BLOCK, add_products
from pyro_shuffle.ops.linking.scores import source_normal


@compiled
def compute_means(chain: Chain) -> None:
    """Each input's mean is its group's level, plus the group's spread times the input's own departure from it."""
    inputs = chain.inputs
    values = chain.values
    work = chain.work
    rows, width = inputs.row_terms.shape
    row_coef = values.coef[:width]
    group_coef = values.coef[width:]
    typical = np.empty(len(work.spread))
    for group in range(len(typical)):
        typical[group] = dot(inputs.typical_terms[group], row_coef) + work.single_total[rows + group]
        of_key = dot(inputs.group_terms[group], group_coef)
        work.stranger_mean[group] = typical[group] + of_key + values.group_effect[group] + work.group_offset[group]
    for row in range(rows):
        group = inputs.group[row]
        departure = dot(inputs.row_terms[row], row_coef) + work.single_total[row] - typical[group]
        work.mean[row] = work.stranger_mean[group] + work.spread[group] * departure + work.row_offset[row]


@compiled
def _weigh_rows(chain: Chain, use_pairs: bool) -> None:
    """Each group's weight and weighted sums, and with `use_pairs` the rows' products."""
    inputs = chain.inputs
    work = chain.work
    weights = work.group_weights
    sums = work.group_means
    products = work.products
    weights.fill(0.0)
    sums.fill(0.0)
    products.fill(0.0)
    rows, width = inputs.row_terms.shape
    block = np.zeros((min(rows, BLOCK), len(products)))
    for row in range(rows):
        place = row % BLOCK
        group = inputs.group[row]
        root = source_normal(chain, row)[1] * work.seen[row]
        is_own = work.source[row] != NEAR  # a stranger has its group's typical terms
        spread = work.spread[group] * is_own
        typical_single = work.single_total[rows + group]
        value = work.warped[row] - work.group_offset[group] - typical_single - work.row_offset[row] * is_own
        value -= spread * (work.single_total[row] - typical_single)
        weights[group] += root**2
        block[place, 0] = root * value
        sums[group, 0] += root**2 * value
        for k in range(width):
            typical = inputs.typical_terms[group, k]
            term = root * (typical + spread * (inputs.row_terms[row, k] - typical))
            block[place, 1 + k] = term
            sums[group, 1 + k] += root * term
        if use_pairs and (place == BLOCK - 1 or row == rows - 1):
            add_products(products, block, place + 1, 1 + width, 1.0)


@compiled
def _weigh_groups(chain: Chain, use_pairs: bool) -> None:
    """Turn the sums into means. In the products, those then count only as far as the groups' effects leave them."""
    weights = chain.work.group_weights
    means = chain.work.group_means
    products = chain.work.products
    groups, size = means.shape
    width = 1 + chain.inputs.row_terms.shape[1]
    counted = np.zeros((min(groups, BLOCK), len(products)))
    between = np.zeros((min(groups, BLOCK), len(products)))
    for group in range(groups):
        place = group % BLOCK
        weight = weights[group]
        inverse = 1 / weight if weight else 0.0
        root = math.sqrt(weight)
        for k in range(width):
            means[group, k] *= inverse
            counted[place, k] = root * means[group, k]
        for k in range(size - width):
            means[group, width + k] = chain.inputs.group_terms[group, k]
        root = math.sqrt(weight / (1 + chain.values.scalars[GROUP_SCALE] ** 2 * weight))
        for k in range(size):
            between[place, k] = root * means[group, k]
        if place == BLOCK - 1 or group == groups - 1:
            add_products(products, counted, place + 1 if use_pairs else 0, width, -1.0)
            add_products(products, between, place + 1, size, 1.0)
    for i in range(size):
        for j in range(i):
            products[j, i] = products[i, j]


def weighing_steps(chain: Chain, use_pairs: bool) -> Steps:
    """Fill the groups' weights and means, and the products. Without `use_pairs` those are of the means alone."""
    yield _weigh_rows, chain, use_pairs
    yield _weigh_groups, chain, use_pairs


@compiled
def _draw_coef(chain: Chain, is_relaxed: bool, random: Stream) -> None:
    """Adler's (1981) over-relaxed Gaussian draw, made in units of each coefficient's prior deviation."""
    priors = chain.priors
    values = chain.values
    products = chain.work.products
    relaxation = RELAXATION if is_relaxed else 0.0
    size = len(values.coef)
    sd = np.empty(size)
    for k in range(size):
        sd[k] = priors.coef[1, k] * (values.scalars[priors.term[k]] if priors.term[k] >= 0 else 1.0)
    centre = priors.coef[0]
    precision = np.empty((size, size))
    step = np.empty(size)
    for i in range(size):
        crossed = products[1 + i, 1:]
        for j in range(size):
            precision[i, j] = sd[i] * crossed[j] * sd[j]
        precision[i, i] += 1
        step[i] = sd[i] * (products[1 + i, 0] - dot(centre, crossed))
    root = cholesky(precision)
    solve_lower(root, step)
    for k in range(size):
        step[k] = (1 - relaxation) * step[k] + math.sqrt(1 - relaxation**2) * random.standard_normal()
    solve_upper(root, step)
    for k in range(size):
        values.coef[k] = centre[k] + sd[k] * step[k] + relaxation * (values.coef[k] - centre[k])


@compiled
def _draw_term_scales(chain: Chain, random: Stream) -> None:
    """Each scale given its coefficients, and then given their ratios to it: Yu and Meng's (2011) interweaving."""
    priors = chain.priors
    values = chain.values
    products = chain.work.products
    coef = values.coef
    places = np.empty(len(coef), np.int64)
    for place in range(FIRST_TERM, priors.first_effect):
        starts = priors.single_starts[place - FIRST_TERM :]
        has_singles = len(starts) > 1 and starts[0] < starts[1]  # whose draws take in its scale
        if has_singles or not priors.free[place]:
            continue
        count = 0
        for k in range(len(coef)):
            places[count] = k
            count += priors.term[k] == place
        members = places[:count]
        squares = 0.0
        pull = 0.0
        curvature = 0.0
        for i in members:
            squares += (coef[i] / priors.coef[1, i]) ** 2
            pull += coef[i] * (products[1 + i, 0] - dot(coef, products[1 + i, 1:]))
            for j in members:
                curvature += coef[i] * products[1 + i, 1 + j] * coef[j]
        table = priors.tables[place]
        old = draw_deviation(values.scalars[place], table, float(count), squares, random)
        new = draw_multiplier(old, table, (pull + curvature) / old, curvature / old**2, random)
        values.scalars[place] = new
        for i in members:
            coef[i] *= new / old


@compiled
def _draw_group_effects(chain: Chain, random: Stream) -> None:
    """The groups' effects, and then their scale, by the same interweaving."""
    priors = chain.priors
    values = chain.values
    weights = chain.work.group_weights
    means = chain.work.group_means
    effects = values.group_effect
    scale = values.scalars[GROUP_SCALE]
    pull = 0.0
    curvature = 0.0
    for group in range(len(effects)):
        residual = means[group, 0] - dot(values.coef, means[group, 1:])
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


def mean_steps(chain: Chain, is_relaxed: bool, use_pairs: bool, random: Stream) -> Steps:
    """The coefficients and their scales with the groups' effects integrated out, and then those effects.

    Without `use_pairs` only the groups' means count. That is no valid update, but a start that needs no matching.
    """
    yield from weighing_steps(chain, use_pairs)
    yield _draw_coef, chain, is_relaxed, random
    yield _draw_term_scales, chain, random
    yield _draw_group_effects, chain, random
    yield compute_means, chain
