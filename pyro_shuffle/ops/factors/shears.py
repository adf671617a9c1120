"""A draw of all that can stand in for one factor's values, with those values integrated out.

Given the values, the other factors' loadings and the direct term are held to within the noise, although the posterior
lets them trade with a factor that most rows use. Here they move along its loadings q_k: factor j's by `t_j q_k`, and
the direct term by `(δ·v_n) q_k`, where v_n are some of the basis vectors. Its own mean moves by `m·v_n`. With a and
e_n as in `ncfr/moves/columns.py`, that is a Normal regression with Normal priors:

    e_n − s_nk μ_nk = Σ_j t_j z_nj + δ·v_n + s_nk m·v_n + Normal(0, 1/a + s_nk ψ_k)
"""

import math

import numpy as np
from numpy.random import Generator

from pyro_shuffle.ops._draws_numba import dot
from pyro_shuffle.ops.factors.arrays import DIRECT_VARIANCE, SLOPE_VARIANCE, Chain, Design, Priors
from pyro_shuffle.ops.factors.numerics import add_scaled, compiled, prior_variances, product, whitened
from pyro_shuffle.ops.factors.regressions import draw_normal

_DIRECTIONS = 11  # of the inputs, beside the constant


@compiled
def _directions(rank: int, random: Generator) -> np.ndarray:
    """A run of basis vectors, which half of the time are the leading ones, and the constant."""
    size = min(rank, _DIRECTIONS)
    first = 0 if random.random() < 0.5 else int(random.random() * rank)
    chosen = np.empty(size + 1, np.int64)
    for c in range(size):
        chosen[c] = (first + c) % rank
    chosen[size] = rank
    return chosen


@compiled
def shear(design: Design, priors: Priors, chain: Chain, k: int, residuals: np.ndarray, random: Generator) -> None:
    """Draw (t, δ, m) for factor k, and then its values. `residuals` are kept current."""
    count = chain.num_factors[0]
    outputs, rows = residuals.shape
    chosen = _directions(len(design.eigenvalues), random)
    size = count + 2 * len(chosen)
    values = chain.factors[k]
    means = chain.means[k]
    loadings = chain.loadings[k]
    variance = chain.factor_variance[k]
    white = whitened(loadings, chain.sigma)
    precision = dot(white, white)

    # The regression, with each row over its deviation. The target is last, and the place of t_k stays empty.
    estimates = product(white, residuals)
    on_weight = 1 / math.sqrt(variance + 1 / precision)
    weights = np.empty(rows)
    table = np.zeros((size + 1, rows))
    for n in range(rows):
        estimates[n] = values[n] + estimates[n] / precision
        weights[n] = on_weight if values[n] != 0 else math.sqrt(precision)
        table[size, n] = weights[n] * (estimates[n] - (means[n] if values[n] != 0 else 0.0))
    for j in range(count):
        if j != k:
            for n in range(rows):
                table[j, n] = weights[n] * chain.factors[j, n]
    for c in range(len(chosen)):
        vector = design.vectors[chosen[c]]
        for_direct = table[count + 2 * c]
        for_mean = table[count + 2 * c + 1]
        for n in range(rows):
            for_direct[n] = weights[n] * vector[n]
            for_mean[n] = on_weight * vector[n] if values[n] != 0 else 0.0
    sums = product(table, table.T)

    direct_prior = prior_variances(chain.scalars[DIRECT_VARIANCE], design.eigenvalues, priors.baseline_variance * rows)
    slope_prior = prior_variances(chain.scalars[SLOPE_VARIANCE], design.eigenvalues, priors.mean_variance * rows)
    length = dot(loadings, loadings)
    steps = sums[size, :size]
    for j in range(count):
        sums[j, j] += length / chain.loading_variance[j]
        steps[j] -= dot(chain.loadings[j], loadings) / chain.loading_variance[j]
    for c in range(len(chosen)):
        j = chosen[c]
        place = count + 2 * c
        sums[place, place] += length / direct_prior[j]
        for i in range(outputs):
            steps[place] -= chain.direct[i, j] * loadings[i] / direct_prior[j]
        sums[place + 1, place + 1] += 1 / slope_prior[j]
        steps[place + 1] -= chain.slopes[k, j] / slope_prior[j]
    draw_normal(sums, steps, random)

    taken = np.zeros(rows)  # what the others now explain of each e_n
    for j in range(count):
        if j != k:
            add_scaled(chain.loadings[j], steps[j], loadings)
            add_scaled(taken, steps[j], chain.factors[j])
    for c in range(len(chosen)):
        j = chosen[c]
        place = count + 2 * c
        for i in range(outputs):
            chain.direct[i, j] += steps[place] * loadings[i]
        add_scaled(taken, steps[place], design.vectors[j])
        chain.slopes[k, j] += steps[place + 1]
        add_scaled(means, steps[place + 1], design.vectors[j])

    reliability = variance / (variance + 1 / precision)
    deviation = math.sqrt(reliability / precision)
    for n in range(rows):
        if values[n] != 0:
            value = means[n] + reliability * (estimates[n] - taken[n] - means[n]) + deviation * random.standard_normal()
            taken[n] += value - values[n]
            values[n] = value
    for i in range(outputs):
        add_scaled(residuals[i], -white[i], taken)
