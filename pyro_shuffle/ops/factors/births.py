"""Reversible jumps that add a whole factor or remove one, with its switches and values summed out.

A birth draws the factor from its prior. Half of the time it is then aimed at a row n, in proportion to `‖r_n‖⁴`, where
r_n is the row's residual over sigma without the factor. The loadings over sigma are then `Normal(0, I + r_n r_nᵀ)`.
A steep gate from the prior would nearly always shut that row out, so in half of these the gate is also turned towards
it, by `c = √(2 log N)` of its prior deviations there. With g that whole proposal, a birth is accepted with the ratio

    αH  ·  δ  ·  prior / g  ·  L

and a death with its reciprocal. δ is the chance that a death would pick the new factor, and L is its gate's likelihood.
"""

import math

import numpy as np
from numpy.random import Generator

from pyro_shuffle.ops._draws_numba import dot
from pyro_shuffle.ops.buffet import HIGHEST_USAGE, LOWEST_USAGE
from pyro_shuffle.ops.factors.arrays import ALPHA, GATE_MEDIAN, SHORTEST, SLOPE_VARIANCE, Chain, Design, Priors
from pyro_shuffle.ops.factors.gates import gain, log_likelihood
from pyro_shuffle.ops.factors.numerics import (
    add_scaled,
    compiled,
    draw_index,
    draw_switches,
    exp_negative,
    largest,
    log,
    prior_variances,
    product,
    set_scaled,
    whitened,
)

_RARE = 3.0  # rows; a factor with more is less often offered a death
_LEAST_AIM = 1e-9  # added to each row's weight


@compiled
def _propose(
    design: Design, priors: Priors, chain: Chain, residuals: np.ndarray, squares: np.ndarray, random: Generator
) -> None:
    """Fill the first empty slot, but for its values. `squares` (N,) are the rows' squared residuals."""
    k = chain.num_factors[0]
    rank, rows = design.rounded.shape
    # The number i of rows before the first user has weight 1 / (β + i), and then π ~ Beta(1, β + i).
    weights = np.empty(rows)
    for n in range(rows):
        weights[n] = 1 / (priors.concentration + n)
    usage = -math.expm1(-random.standard_exponential() * weights[draw_index(weights, random)])
    chain.usage[k] = min(max(usage, LOWEST_USAGE), HIGHEST_USAGE)
    chain.factor_variance[k] = priors.factor_rate / random.standard_gamma(priors.factor_shape)
    chain.loading_variance[k] = priors.loading_rate / random.standard_gamma(priors.loading_shape)
    gate_variance = chain.scalars[GATE_MEDIAN] * math.exp(priors.gate_spread * random.standard_normal())
    chain.gate_variance[k] = gate_variance
    prior = prior_variances(chain.scalars[SLOPE_VARIANCE], design.eigenvalues, priors.mean_variance * rows)
    for j in range(rank + 1):
        chain.slopes[k, j] = math.sqrt(prior[j]) * random.standard_normal()
    for j in range(rank):
        chain.gates[k, j] = math.sqrt(gate_variance * design.eigenvalues[j]) * random.standard_normal()

    if random.random() < 0.5:
        for i in range(len(residuals)):
            chain.loadings[k, i] = math.sqrt(chain.loading_variance[k]) * random.standard_normal()
    else:
        for n in range(rows):
            weights[n] = squares[n] ** 2 + _LEAST_AIM
        row = draw_index(weights, random)
        reach = random.standard_normal()
        for i in range(len(residuals)):
            chain.loadings[k, i] = chain.sigma[i] * (random.standard_normal() + reach * residuals[i, row])
        if random.random() < 0.5 and design.lengths[row] > SHORTEST:
            turn = math.sqrt(2 * math.log(rows) * gate_variance) / design.lengths[row]
            for j in range(rank):
                chain.gates[k, j] += turn * design.eigenvalues[j] * design.vectors[j, row]
    set_scaled(chain.means[k], 1.0, product(chain.slopes[k], design.vectors))
    set_scaled(chain.shifts[k], 1.0, product(chain.gates[k], design.vectors[:rank]))


@compiled
def _log_proposal_over_prior(design: Design, chain: Chain, k: int, dots: np.ndarray, squares: np.ndarray) -> float:
    """log(g / prior), from the residuals' `dots` with the loadings over sigma, and their `squares`."""
    rows = len(dots)
    turn = math.sqrt(2 * math.log(rows))
    deviation = math.sqrt(chain.gate_variance[k])
    shifts = chain.shifts[k]
    terms = np.empty(rows)
    weights = 0.0
    for n in range(rows):
        weight = squares[n] ** 2 + _LEAST_AIM
        weights += weight
        turned = turn * shifts[n] / (deviation * design.lengths[n]) - turn**2 / 2
        turned = turned if design.lengths[n] > SHORTEST else 0.0
        spread = 1 + squares[n]
        terms[n] = dots[n] ** 2 / (2 * spread) + (turned if turned > 0 else 0.0)
        terms[n] += log(weight * (1 + exp_negative(-abs(turned))) / (2 * math.sqrt(spread)))
    top = largest(terms)
    total = 0.0
    for n in range(rows):
        total += exp_negative(terms[n] - top)
    aimed = top + math.log(total / weights)
    variance = chain.loading_variance[k]
    for i in range(len(chain.sigma)):
        noise = chain.sigma[i] ** 2
        aimed += (chain.loadings[k, i] ** 2 * (1 / variance - 1 / noise) + log(variance / noise)) / 2
    return max(aimed, 0.0) + math.log((1 + math.exp(-abs(aimed))) / 2)


@compiled
def _remove(chain: Chain, k: int) -> None:
    """Empty slot k, and move the last factor there."""
    last = chain.num_factors[0] - 1
    for numbers in (chain.usage, chain.factor_variance, chain.loading_variance, chain.gate_variance):
        numbers[k] = numbers[last]
    for vectors in (chain.loadings, chain.slopes, chain.gates, chain.factors, chain.means, chain.shifts):
        set_scaled(vectors[k], 1.0, vectors[last])
    chain.usage[last] = 0.0
    set_scaled(chain.factors[last], 0.0, chain.factors[last])
    chain.num_factors[0] = last


@compiled
def birth_or_death(design: Design, priors: Priors, chain: Chain, residuals: np.ndarray, random: Generator) -> bool:
    """Offer one of the two, and say whether it was accepted. `residuals` are kept current."""
    count = chain.num_factors[0]
    outputs, rows = residuals.shape
    birth = random.random() < 0.5
    larger_count = count + birth
    if not 0 < larger_count <= len(chain.usage):
        return False
    squares = np.zeros(rows)
    for i in range(outputs):
        for n in range(rows):
            squares[n] += residuals[i, n] ** 2
    if birth:
        _propose(design, priors, chain, residuals, squares, random)
    death_weights = np.empty(larger_count)
    all_weights = 0.0
    for j in range(larger_count):
        death_weights[j] = 1 / (rows * chain.usage[j] + _RARE)
        all_weights += death_weights[j]
    k = count if birth else draw_index(death_weights, random)

    values = chain.factors[k]
    means = chain.means[k]
    variance = chain.factor_variance[k]
    white = whitened(chain.loadings[k], chain.sigma)
    length = dot(white, white)
    precision = length + 1 / variance
    penalty = math.log(precision * variance)
    dots = product(white, residuals)
    evidence = np.empty(rows)
    for n in range(rows):  # first put the factor back into the residuals
        squares[n] = abs(squares[n] + values[n] * (2 * dots[n] + values[n] * length))
        dots[n] += values[n] * length
        evidence[n] = ((dots[n] + means[n] / variance) ** 2 / precision - means[n] ** 2 / variance - penalty) / 2
    intercept = gain(chain.gate_variance[k], design.inputs) * math.log(chain.usage[k] / (1 - chain.usage[k]))
    log_ratio = math.log(chain.scalars[ALPHA] * priors.harmonic * death_weights[k] / all_weights)
    log_ratio += log_likelihood(intercept, chain.shifts[k], evidence)
    log_ratio -= _log_proposal_over_prior(design, chain, k, dots, squares)
    if not -random.standard_exponential() < (log_ratio if birth else -log_ratio):
        chain.usage[k] *= not birth
        return False

    if birth:
        for n in range(rows):
            evidence[n] += intercept + chain.shifts[k, n]
        on = draw_switches(evidence, random)
        for n in range(rows):
            if on[n]:
                values[n] = (
                    dots[n] + means[n] / variance + math.sqrt(precision) * random.standard_normal()
                ) / precision
        chain.num_factors[0] += 1
    for i in range(outputs):
        add_scaled(residuals[i], -white[i] if birth else white[i], values)
    if not birth:
        _remove(chain, k)
    return True
