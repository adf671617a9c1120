"""One factor's gate, with its switches summed out.

Let η_n be the gate's log odds at row n, and ℓ_n the row's `evidence`: its log-likelihood with the factor on, less that
with it off. With A the log odds that some row is on, the gate's log-likelihood is `A(η + ℓ) − A(η)`. Given the switches
a steep gate could hardly move, since it would have to keep every row on its side. Here only rows with evidence hold it.

A gate is a *point*: its coordinates, and last its intercept `g_k logit π_k`.
"""

import math

import numpy as np
from numpy.random import Generator

from pyro_shuffle.ops._draws_numba import dot, slice_step
from pyro_shuffle.ops.buffet import HIGHEST_USAGE, LOGISTIC_NORMAL, LOWEST_USAGE
from pyro_shuffle.ops.factors.arrays import GATE_MEDIAN, Chain, Design, Priors
from pyro_shuffle.ops.factors.numerics import compiled, log_odds_of_any, product, set_scaled, sigmoid

_HMC, _WHOLE, _FREE = range(3)  # the moves
_LEAPFROG_STEPS = 4
# Each size is log-uniform, from its largest down to this share of that.
_SMALLEST_LEAPFROG = 0.2
_SMALLEST_STRETCH = 0.1
_INTERCEPT_PRECISION = 0.3  # a guess at what the prior adds to the data's, for logit π
_DECISIVE = 2.0  # evidence from which a row counts as wholly on or off


@compiled
def gain(variance: float, inputs: float) -> float:
    return math.sqrt(1 + LOGISTIC_NORMAL * inputs * variance)


@compiled
def log_likelihood(intercept: float, shifts: np.ndarray, evidence: np.ndarray) -> float:
    log_odds = np.empty(len(shifts))
    for n in range(len(shifts)):
        log_odds[n] = intercept + shifts[n]
    before = log_odds_of_any(log_odds)
    for n in range(len(shifts)):
        log_odds[n] += evidence[n]
    return log_odds_of_any(log_odds) - before


@compiled
def _log_prior(log_variance: float, given: tuple) -> float:
    """That of a point and of log τ_k. The intercept's density is ∝ `(1 − (1 − π)^N) (1 − π)^β / g`."""
    intercept, squares, rank, (rows, inputs, concentration, log_median, spread) = given
    variance = math.exp(log_variance)
    usage = 1 / (1 + math.exp(-intercept / gain(variance, inputs)))
    if not LOWEST_USAGE <= usage <= HIGHEST_USAGE:
        return -np.inf
    log_off = math.log1p(-usage)
    total = math.log(-math.expm1(rows * log_off) / gain(variance, inputs)) + concentration * log_off
    return total - (rank * log_variance + squares / variance + ((log_variance - log_median) / spread) ** 2) / 2


@compiled
def _summary(point: np.ndarray, eigenvalues: np.ndarray, constants: tuple) -> tuple:
    """What `_log_prior` is given."""
    squares = 0.0
    for j in range(len(eigenvalues)):
        squares += point[j] ** 2 / eigenvalues[j]
    return point[-1], squares, len(eigenvalues), constants


@compiled
def _balance(evidence: np.ndarray) -> float:
    """A guess at p (1 − p), from the shares of the rows that speak for and against the factor."""
    on = 1.0
    off = 1.0
    for n in range(len(evidence)):
        share = evidence[n] / _DECISIVE
        share = 1.0 if share > 1 else -1.0 if share < -1 else share
        on += share if share > 0 else 0.0
        off -= share if share < 0 else 0.0
    return on * off / (len(evidence) + 2) ** 2


@compiled
def _scales(design: Design, variance: float, balance: float) -> np.ndarray:
    """A guess at the point's posterior deviations. It sets the speed of the moves, and not what they keep.

    The steeper a gate, the fewer rows lie near its edge, and the less they say of it.
    """
    rank, rows = design.rounded.shape
    steepness = gain(variance, design.inputs)
    curvature = balance / steepness
    scales = np.empty(rank + 1)
    for j in range(rank):
        scales[j] = 1 / math.sqrt(1 / (variance * design.eigenvalues[j]) + curvature)
    scales[rank] = 1 / math.sqrt(_INTERCEPT_PRECISION / steepness**2 + rows * curvature)
    return scales


@compiled
def _force(design: Design, point: np.ndarray, variance: float, evidence: np.ndarray) -> np.ndarray:
    """About the gradient of the log density. It need not be exact, so its products are in float32."""
    rank, rows = design.rounded.shape
    coordinates = np.empty(rank, np.float32)
    for j in range(rank):
        coordinates[j] = point[j]
    pulls = product(coordinates, design.rounded)
    intercept = point[rank]
    total = 0.0
    for n in range(rows):
        log_odds = intercept + pulls[n]
        pull = sigmoid(log_odds + evidence[n]) - sigmoid(log_odds)
        pulls[n] = pull
        total += pull
    scores = product(design.rounded, pulls)
    force = np.empty(rank + 1)
    for j in range(rank):
        force[j] = scores[j] - point[j] / (variance * design.eigenvalues[j])
    force[rank] = total
    return force


@compiled
def _leapfrog(
    design: Design, point: np.ndarray, variance: float, scales: np.ndarray, evidence: np.ndarray, random: Generator
) -> float:
    """Move `point` along a Hamiltonian trajectory. Gives the kinetic energy that was lost."""
    size = len(point)
    step = 2 * size**-0.25 * _SMALLEST_LEAPFROG ** random.random()
    momentum = np.empty(size)
    for j in range(size):
        momentum[j] = random.standard_normal()
    first_energy = dot(momentum, momentum) / 2
    for leap in range(_LEAPFROG_STEPS + 1):
        force = _force(design, point, variance, evidence)
        kick = step if 0 < leap < _LEAPFROG_STEPS else step / 2
        drift = step if leap < _LEAPFROG_STEPS else 0.0
        for j in range(size):
            momentum[j] += kick * scales[j] * force[j]
            point[j] += drift * scales[j] * momentum[j]
    return first_energy - dot(momentum, momentum) / 2


@compiled
def draw_gate(design: Design, priors: Priors, chain: Chain, k: int, evidence: np.ndarray, random: Generator) -> float:
    """Update the rate, the gate and its variance τ_k. Gives the new intercept.

    One step of HMC is followed by a random step of log τ_k, which scales either the whole point or the
    coordinates that the data leave free. The opposite step undoes it, so the ratio needs only the Jacobian.
    """
    rank, rows = design.rounded.shape
    constants = (rows, design.inputs, priors.concentration, math.log(chain.scalars[GATE_MEDIAN]), priors.gate_spread)
    log_variance = math.log(chain.gate_variance[k])
    point = np.empty(rank + 1)
    set_scaled(point[:rank], 1.0, chain.gates[k])
    point[rank] = gain(chain.gate_variance[k], design.inputs) * math.log(chain.usage[k] / (1 - chain.usage[k]))
    shifts = chain.shifts[k]
    height = log_likelihood(point[rank], shifts, evidence)
    height += _log_prior(log_variance, _summary(point, design.eigenvalues, constants))
    balance = _balance(evidence)

    new = np.empty(rank + 1)
    for move in (_HMC, _WHOLE if random.random() < 0.5 else _FREE):
        scales = _scales(design, math.exp(log_variance), balance)
        step = 2 * random.standard_normal() * _SMALLEST_STRETCH ** random.random() if move != _HMC else 0.0
        set_scaled(new, math.exp(step / 2) if move == _WHOLE else 1.0, point)
        if move == _HMC:
            log_ratio = _leapfrog(design, new, math.exp(log_variance), scales, evidence, random)
        elif move == _WHOLE:
            log_ratio = (rank + 1) * step / 2
        else:
            new_scales = _scales(design, math.exp(log_variance + step), balance)
            log_ratio = 0.0
            for j in range(rank):
                new[j] *= new_scales[j] / scales[j]
                log_ratio += math.log(new_scales[j] / scales[j])
        if move == _WHOLE:
            new_shifts = np.empty(rows)
            set_scaled(new_shifts, math.exp(step / 2), shifts)
        else:
            new_shifts = product(new[:rank], design.vectors[:rank])
        proposed = log_likelihood(new[rank], new_shifts, evidence)
        proposed += _log_prior(log_variance + step, _summary(new, design.eigenvalues, constants))
        if -random.standard_exponential() < log_ratio + proposed - height:
            set_scaled(point, 1.0, new)
            set_scaled(shifts, 1.0, new_shifts)
            log_variance += step
            height = proposed

    given = _summary(point, design.eigenvalues, constants)
    chain.gate_variance[k] = math.exp(slice_step(_log_prior, given, log_variance, 8 / math.sqrt(rank + 1), random))
    chain.usage[k] = 1 / (1 + math.exp(-point[rank] / gain(chain.gate_variance[k], design.inputs)))
    set_scaled(chain.gates[k], 1.0, point[:rank])
    return float(point[rank])
