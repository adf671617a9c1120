"""The weights and variances given the factors. The formulas stand beside the torch forms, in `ncfr/moves/`."""

import math

import numpy as np
from numpy.random import Generator

from pyro_shuffle.ops._draws_numba import cholesky, dot, slice_step, solve_lower, solve_upper
from pyro_shuffle.ops.factors.arrays import ALPHA, DIRECT_VARIANCE, GATE_MEDIAN, SLOPE_VARIANCE, Chain, Design, Priors
from pyro_shuffle.ops.factors.numerics import add_scaled, compiled, curve, log, prior_variances, product, set_scaled

# Of the slice sampler's windows, for a logarithm.
_VARIANCE_WIDTH = 3.0
_SCALE_WIDTH = 1.0


@compiled
def draw_normal(precision: np.ndarray, vector: np.ndarray, random: Generator) -> None:
    """Replace `vector`, h, with a draw of Normal(P⁻¹ h, P⁻¹). P is the leading lower triangle of `precision`."""
    root = cholesky(precision[: len(vector)])
    solve_lower(root, vector)
    for i in range(len(vector)):
        vector[i] += random.standard_normal()
    solve_upper(root, vector)


@compiled
def _log_evidence(coordinates: np.ndarray, variance: float, eigenvalues: np.ndarray, noise: float) -> float:
    """The log density of coordinates that are Normal(0, variance · eigenvalue + noise), less a constant."""
    total = 0.0
    for j in range(len(eigenvalues)):
        spread = variance * eigenvalues[j] + noise
        total += log(spread) + coordinates[j] ** 2 / spread
    return -total / 2


@compiled
def _variance_density(log_variance: float, given: tuple) -> float:
    prior, coordinates, eigenvalues, noise = given
    variance = math.exp(log_variance)
    total = curve(prior, log_variance)
    for m in range(len(noise)):
        total += _log_evidence(coordinates[m], variance, eigenvalues, noise[m])
    return total


@compiled
def _draw_ridge(variance: float, of_constant: float, given: tuple, coordinates: np.ndarray, random: Generator) -> float:
    """A regression's prior variance with its `coordinates` integrated out, and then those, in place."""
    _, targets, eigenvalues, noise = given
    variance = math.exp(slice_step(_variance_density, given, math.log(variance), _VARIANCE_WIDTH, random))
    prior = prior_variances(variance, eigenvalues, of_constant)
    for m in range(len(noise)):
        for j in range(len(prior)):
            weight = prior[j] / (prior[j] + noise[m])
            coordinates[m, j] = weight * targets[m, j] + math.sqrt(weight * noise[m]) * random.standard_normal()
    return variance


@compiled
def draw_slopes(design: Design, priors: Priors, chain: Chain, random: Generator) -> None:
    """The factors' variances and regressions. `chain.means` is out of date afterwards."""
    count = chain.num_factors[0]
    rows = chain.factors.shape[1]
    targets = np.zeros((max(count, 1), rows))
    for k in range(count):
        values = chain.factors[k]
        means = chain.means[k]
        users = 0
        squares = 0.0
        for n in range(rows):
            users += values[n] != 0
            squares += (values[n] - means[n]) ** 2 if values[n] != 0 else 0.0
        variance = (priors.factor_rate + squares / 2) / random.standard_gamma(priors.factor_shape + users / 2)
        chain.factor_variance[k] = variance
        deviation = math.sqrt(variance)
        for n in range(rows):
            targets[k, n] = values[n] if values[n] != 0 else means[n] + deviation * random.standard_normal()
    coordinates = product(targets, design.vectors.T)
    given = (priors.scalars[SLOPE_VARIANCE], coordinates, design.eigenvalues, chain.factor_variance[:count])
    variance = chain.scalars[SLOPE_VARIANCE]
    chain.scalars[SLOPE_VARIANCE] = _draw_ridge(variance, priors.mean_variance * rows, given, chain.slopes, random)


@compiled
def _sigma_density(log_height: float, given: tuple) -> float:
    prior, floor, coordinates, variances, spare, spare_squares = given
    noise = (floor + math.exp(log_height)) ** 2
    total = curve(prior, log_height) + _log_evidence(coordinates, 1.0, variances, noise)
    return total - (spare * math.log(noise) + spare_squares / noise) / 2


@compiled
def draw_outputs(design: Design, priors: Priors, chain: Chain, y_coordinates: np.ndarray, random: Generator) -> None:
    """The loadings and sigma with the direct term integrated out, and then that term."""
    count = max(chain.num_factors[0], 1)  # an empty slot's loadings are then drawn from their prior
    outputs, size = y_coordinates.shape
    rows = chain.factors.shape[1]
    prior = prior_variances(chain.scalars[DIRECT_VARIANCE], design.eigenvalues, priors.baseline_variance * rows)
    factors = chain.factors[:count]
    coordinates = product(factors, design.vectors.T)
    gram = product(factors, factors.T)
    cross = product(chain.y, factors.T)
    absorbed = np.empty((outputs, size))
    absorbed_y = np.empty((outputs, size))
    for i in range(outputs):
        noise = chain.sigma[i] ** 2
        for c in range(size):
            absorbed[i, c] = prior[c] / (prior[c] + noise)
            absorbed_y[i, c] = absorbed[i, c] * y_coordinates[i, c]
    pairs = np.empty((count * (count + 1) // 2, size))
    for k in range(count):
        for j in range(k + 1):
            pair = pairs[k * (k + 1) // 2 + j]
            for c in range(size):
                pair[c] = coordinates[k, c] * coordinates[j, c]
    absorbed_gram = product(absorbed, pairs.T)
    absorbed_cross = product(absorbed_y, coordinates.T)

    precision = np.empty((count, count))
    loadings = np.empty(count)
    residuals = np.empty((outputs, size))
    noises = np.empty(outputs)
    for i in range(outputs):
        noise = chain.sigma[i] ** 2
        for k in range(count):
            for j in range(k + 1):
                precision[k, j] = (gram[k, j] - absorbed_gram[i, k * (k + 1) // 2 + j]) / noise
            precision[k, k] += 1 / chain.loading_variance[k]
            loadings[k] = (cross[i, k] - absorbed_cross[i, k]) / noise
        draw_normal(precision, loadings, random)
        residual = residuals[i]
        set_scaled(residual, 1.0, y_coordinates[i])
        squares = dot(chain.y[i], chain.y[i])
        for k in range(count):
            chain.loadings[k, i] = loadings[k]
            add_scaled(residual, -loadings[k], coordinates[k])
            squares += loadings[k] * (dot(gram[k], loadings) - 2 * cross[i, k])
        if len(priors.floor):
            floor = priors.floor[i]
            given = (priors.sigma[i], floor, residual, prior, rows - size, max(squares - dot(residual, residual), 0.0))
            log_height = math.log(max(chain.sigma[i] - floor, 1e-12))
            chain.sigma[i] = floor + math.exp(slice_step(_sigma_density, given, log_height, _SCALE_WIDTH, random))
        noises[i] = chain.sigma[i] ** 2

    for k in range(count):
        rate = priors.loading_rate + dot(chain.loadings[k], chain.loadings[k]) / 2
        chain.loading_variance[k] = rate / random.standard_gamma(priors.loading_shape + outputs / 2)
    ridge = (priors.scalars[DIRECT_VARIANCE], residuals, design.eigenvalues, noises)
    variance = chain.scalars[DIRECT_VARIANCE]
    chain.scalars[DIRECT_VARIANCE] = _draw_ridge(variance, prior[-1], ridge, chain.direct, random)


@compiled
def _scale_density(log_scale: float, given: tuple) -> float:
    power, against_growth, against_shrinkage = given
    square = math.exp(2 * log_scale)
    return power * log_scale - square * against_growth - against_shrinkage / square


@compiled
def rescale(design: Design, priors: Priors, chain: Chain, random: Generator) -> None:
    """Multiply each factor's values and regression by a number, and divide its loadings by it."""
    rows = chain.factors.shape[1]
    prior = prior_variances(chain.scalars[SLOPE_VARIANCE], design.eigenvalues, priors.mean_variance * rows)
    power = len(prior) + 2 * (priors.loading_shape - priors.factor_shape)
    for k in range(chain.num_factors[0]):
        against_growth = priors.loading_rate / chain.loading_variance[k]
        for j in range(len(prior)):
            against_growth += chain.slopes[k, j] ** 2 / (2 * prior[j])
        given = (power, against_growth, priors.factor_rate / chain.factor_variance[k])
        scale = math.exp(slice_step(_scale_density, given, 0.0, _SCALE_WIDTH, random))
        set_scaled(chain.factors[k], scale, chain.factors[k])
        set_scaled(chain.slopes[k], scale, chain.slopes[k])
        set_scaled(chain.loadings[k], 1 / scale, chain.loadings[k])
        chain.factor_variance[k] *= scale**2
        chain.loading_variance[k] /= scale**2


@compiled
def _median_density(log_median: float, given: tuple) -> float:
    prior, count, total, spread = given
    return curve(prior, log_median) + (total * log_median - count * log_median**2 / 2) / spread**2


@compiled
def draw_buffet(priors: Priors, chain: Chain, random: Generator) -> None:
    """α, and the median of the gates' variances."""
    count = chain.num_factors[0]
    if priors.alpha_shape:
        drawn = random.standard_gamma(priors.alpha_shape + count) / (priors.alpha_rate + priors.harmonic)
        chain.scalars[ALPHA] = max(drawn, 1e-30)
    total = 0.0
    for k in range(count):
        total += math.log(chain.gate_variance[k])
    given = (priors.scalars[GATE_MEDIAN], count, total, priors.gate_spread)
    log_median = math.log(chain.scalars[GATE_MEDIAN])
    chain.scalars[GATE_MEDIAN] = math.exp(slice_step(_median_density, given, log_median, _VARIANCE_WIDTH, random))
