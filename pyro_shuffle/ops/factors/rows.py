"""Gates and switches with the values of a whole block of factors integrated out, and then those values.

Where the noise is small, a row cannot change one switch while its other factors keep their values. So each row holds
the precision `P = Qᵀ Ψy⁻¹ Q + ψ⁻¹` and the information `h = Qᵀ Ψy⁻¹ r + μ / ψ` of the block's values, under the sweep
operator on the factors that it uses. Here r is the residual without the block. With A that matrix, the evidence for
factor k is then at hand:

    (h_k² / |A_kk| ∓ log |A_kk| − μ_k² / ψ_k − log ψ_k) / 2,    with − if it is off, and + if it is on

The swept part of A is minus the covariance of the values that are on, and that of h is their mean.
"""

import math

import numpy as np
from numpy.random import Generator

from pyro_shuffle.ops._draws_numba import dot, inlined
from pyro_shuffle.ops._lanes import WIDTH, full, load, store
from pyro_shuffle.ops.factors.arrays import Chain, Design, Priors
from pyro_shuffle.ops.factors.gates import draw_gate
from pyro_shuffle.ops.factors.numerics import add_scaled, compiled, draw_switches, log, product, set_scaled, whitened

# A line of a row's matrix is two vectors of lanes, and ends with its h.
_LINE = 2 * WIDTH
_BLOCK = _LINE - 1
_H = _LINE - 1


@inlined
def _subtract_line(lanes: np.ndarray, line: int, weight: float, pivot: int) -> None:
    store(lanes, 2 * line, load(lanes, 2 * line) - full(weight) * load(lanes, 2 * pivot))
    store(lanes, 2 * line + 1, load(lanes, 2 * line + 1) - full(weight) * load(lanes, 2 * pivot + 1))


@inlined
def _switch(lines: np.ndarray, lanes: np.ndarray, first: int, size: int, k: int) -> None:
    """Sweep the matrix that begins at line `first` on factor k, or undo that."""
    pivot = first + k
    inverse = 1 / lines[pivot, k]
    for i in range(size):
        if i != k:
            entry = lines[pivot, i]
            _subtract_line(lanes, first + i, entry * inverse, pivot)
            lines[first + i, k] = entry * abs(inverse)
    store(lanes, 2 * pivot, full(abs(inverse)) * load(lanes, 2 * pivot))
    store(lanes, 2 * pivot + 1, full(abs(inverse)) * load(lanes, 2 * pivot + 1))
    lines[pivot, k] = -inverse


@compiled
def _matrices(chain: Chain, block: np.ndarray, gram: np.ndarray, information: np.ndarray) -> np.ndarray:
    """(N size, _LINE): each row's matrix, swept on the factors that it uses."""
    size, rows = information.shape
    precision = np.zeros((2 * size, WIDTH))
    for i in range(size):
        for j in range(size):
            precision[2 * i + j // WIDTH, j % WIDTH] = gram[block[i], block[j]]
        precision[2 * i + i // WIDTH, i % WIDTH] += 1 / chain.factor_variance[block[i]]
    lines = np.empty((rows * size, _LINE))
    lanes = lines.reshape((2 * rows * size, WIDTH))
    factors = chain.factors
    for n in range(rows):
        for part in range(2 * size):
            store(lanes, 2 * n * size + part, load(precision, part))
        for i in range(size):
            lines[n * size + i, _H] = information[i, n]
        for i in range(size):
            if factors[block[i], n] != 0:
                _switch(lines, lanes, n * size, size, i)
    return lines


@compiled
def _evidence(lines: np.ndarray, i: int, means: np.ndarray, variance: float) -> np.ndarray:
    """(N,): that for the block's factor i."""
    rows = len(means)
    size = len(lines) // rows
    pivots = np.empty(rows)
    evidence = np.empty(rows)
    for n in range(rows):
        pivots[n] = lines[n * size + i, i]
        evidence[n] = lines[n * size + i, _H]
    log_variance = math.log(variance)
    for n in range(rows):
        log_pivot = log(abs(pivots[n]))
        log_precision = log_pivot if pivots[n] > 0 else -log_pivot
        evidence[n] = (evidence[n] ** 2 / abs(pivots[n]) - log_precision - means[n] ** 2 / variance - log_variance) / 2
    return evidence


@compiled
def _set_switches(lines: np.ndarray, i: int, on: np.ndarray) -> None:
    size = len(lines) // len(on)
    lanes = lines.reshape((2 * len(lines), WIDTH))
    for n in range(len(on)):
        if on[n] != (lines[n * size + i, i] < 0):
            _switch(lines, lanes, n * size, size, i)


@compiled
def _draw_values(lines: np.ndarray, block: np.ndarray, factors: np.ndarray, random: Generator) -> None:
    """Each value that is on, given those before it. This spoils `lines`."""
    size = len(block)
    lanes = lines.reshape((2 * len(lines), WIDTH))
    used = np.empty(size, np.int64)
    for n in range(factors.shape[1]):
        first = n * size
        count = 0
        for i in range(size):
            factors[block[i], n] = 0.0
            used[count] = i
            count += lines[first + i, i] < 0
        for place in range(count):
            i = used[place]
            pivot = lines[first + i, i]
            deviation = math.sqrt(abs(pivot)) * random.standard_normal()
            factors[block[i], n] = lines[first + i, _H] + deviation
            lines[first + i, _H] = -deviation
            inverse = 1 / pivot
            for later in range(place + 1, count):
                _subtract_line(lanes, first + used[later], lines[first + i, used[later]] * inverse, first + i)


@compiled
def draw_rows(design: Design, priors: Priors, chain: Chain, residuals: np.ndarray, random: Generator) -> None:
    """Update the factors in random blocks. `residuals` (q, N) are over sigma, and are out of date afterwards."""
    count = chain.num_factors[0]
    rows = residuals.shape[1]
    order = np.empty(count, np.int64)
    loadings = np.empty((count, len(residuals)))
    for k in range(count):
        place = int(random.random() * (k + 1))
        order[k] = order[place]
        order[place] = k
        set_scaled(loadings[k], 1.0, whitened(chain.loadings[k], chain.sigma))
    gram = np.empty((count, count))
    projections = product(loadings, residuals)  # then with all the factors put back
    for k in range(count):
        for j in range(count):
            gram[k, j] = dot(loadings[k], loadings[j])
            add_scaled(projections[k], gram[k, j], chain.factors[j])

    blocks = (count + _BLOCK - 1) // _BLOCK
    for number in range(blocks):
        start = number * count // blocks
        end = (number + 1) * count // blocks
        block = order[start:end]
        information = np.empty((len(block), rows))
        for i in range(len(block)):
            k = block[i]
            set_scaled(information[i], 1.0, projections[k])
            add_scaled(information[i], 1 / chain.factor_variance[k], chain.means[k])
            for place in range(count):
                if not start <= place < end:
                    add_scaled(information[i], -gram[k, order[place]], chain.factors[order[place]])
        lines = _matrices(chain, block, gram, information)
        for i in range(len(block)):
            k = block[i]
            log_odds = _evidence(lines, i, chain.means[k], chain.factor_variance[k])
            intercept = draw_gate(design, priors, chain, k, log_odds, random)
            shifts = chain.shifts[k]
            for n in range(rows):
                log_odds[n] += intercept + shifts[n]
            _set_switches(lines, i, draw_switches(log_odds, random))
        _draw_values(lines, block, chain.factors, random)
