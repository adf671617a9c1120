"""Updates of a linear regression with Normal outputs, as compiled loops. Random numbers come from the caller."""

import math

import numpy as np

from pyro_shuffle.ops._jit import cached_njit

# The table of sigma's log prior, by log sigma
LOWEST = -40.0
STEP = 2.0**-10
NODES = 52 * 2**10
_TILE = 1024

_compiled = cached_njit(nogil=True, error_model="numpy")
_compiled_sums = cached_njit(nogil=True, error_model="numpy", fastmath={"reassoc", "contract"})


@_compiled_sums
def draw_coefficients(
    means: np.ndarray,
    point: np.ndarray,
    places: np.ndarray,
    x: np.ndarray,
    y: np.ndarray,
    matching: np.ndarray,
    log_sigma: np.ndarray,
    diagonal: np.ndarray,
    relaxation: float,
    noise: np.ndarray,
) -> np.ndarray:
    """Redraw `point[:, places]`, the coefficients of `x` (d, N), fill in `means` (chains, N), and give `squares`.

    `diagonal` stacks d axes along which both precisions are diagonal, their d duals, the data's share of the precision
    along each, and the prior's pull. With `relaxation` below 0, a draw lands across its mean from the last.
    """
    chains, rows = matching.shape
    size = len(places)
    sums = np.zeros((chains, size))
    for start in range(0, rows, _TILE):
        for chain in range(chains):
            outputs = matching[chain, start : start + _TILE]
            held = means[chain, start : start + _TILE]
            for n in range(len(outputs)):
                held[n] = y[np.uint64(outputs[n])]
            for i in range(size):
                column = x[i, start : start + _TILE]
                total = 0.0
                for n in range(len(column)):
                    total += column[n] * held[n]
                sums[chain, i] += total
    drawn = np.zeros((chains, size))
    for chain in range(chains):
        weight = math.exp(-2 * log_sigma[chain])
        for axis in range(size):
            pull = diagonal[-1, axis]
            now = 0.0
            share = diagonal[-2, axis]
            for i in range(size):
                pull += weight * diagonal[axis, i] * sums[chain, i]
                now += diagonal[size + axis, i] * point[chain, places[i]]
            precision = weight * share + (1 - share)
            now = pull / precision * (1 - relaxation) + relaxation * now
            now += noise[chain, axis] * math.sqrt((1 - relaxation**2) / precision)
            for i in range(size):
                drawn[chain, i] += now * diagonal[axis, i]
        for i in range(size):
            point[chain, places[i]] = drawn[chain, i]
    found = np.zeros(chains)
    mean = np.empty(_TILE)
    for start in range(0, rows, _TILE):
        for chain in range(chains):
            held = means[chain, start : start + _TILE]
            total = 0.0
            for n in range(len(held)):
                mean[n] = 0.0
            for i in range(size):
                column = x[i, start : start + _TILE]
                coefficient = drawn[chain, i]
                for n in range(len(column)):
                    mean[n] += coefficient * column[n]
            for n in range(len(held)):
                total += (held[n] - mean[n]) ** 2
                held[n] = mean[n]
            found[chain] += total
    return found


@_compiled_sums
def squares(y: np.ndarray, matching: np.ndarray, means: np.ndarray) -> np.ndarray:
    """Each chain's sum of squared residuals."""
    found = np.empty(len(means))
    for chain in range(len(means)):
        total = 0.0
        for n in range(len(y)):
            total += (y[np.uint64(matching[chain, n])] - means[chain, n]) ** 2
        found[chain] = total
    return found


@_compiled
def log_likelihood(
    y: np.ndarray, matching: np.ndarray, means: np.ndarray, log_sigma: np.ndarray, log_unit: float
) -> np.ndarray:
    """Each chain's, where `log_unit` is the logarithm of the outputs' unit times √(2π)."""
    found = squares(y, matching, means)
    for chain in range(len(found)):
        found[chain] = -len(y) * (log_sigma[chain] + log_unit) - found[chain] * math.exp(-2 * log_sigma[chain]) / 2
    return found


@_compiled
def log_prior(table: np.ndarray, log_sigma: float) -> float:
    """By a cubic through four nodes, whose error is that of rounding for a smooth prior."""
    place = (log_sigma - LOWEST) / STEP
    if not 1 <= place < NODES - 2:
        return -np.inf
    n = int(place)
    t = place % 1
    outer = table[n + 2] * (t + 1) - table[n - 1] * (t - 2)
    return t * (t - 1) * outer / 6 + (t + 1) * (t - 2) * (table[n] * (t - 1) - table[n + 1] * t) / 2


@_compiled
def draw_sigma(
    log_sigma: np.ndarray,
    sums: np.ndarray,
    rows: int,
    table: np.ndarray,
    relaxation: float,
    fresh: bool,
    draws: np.ndarray,
) -> float:
    """Metropolis steps for each chain's `log_sigma`, given its `sums` of squares. Gives the share of refusals.

    With `relaxation`, one goes across the likelihood's peak. If `fresh`, a proposal from the likelihood follows, and a
    random step, which serves where the prior outweighs the data. `draws` holds two Normals, four uniforms and a χ².

    With u = log σ less its value at the peak, the log-likelihood of n rows is l(u) = -n (u + exp(-2 u) / 2). The log
    acceptance ratio of a move from u to v is the change in the log prior, plus:

    - l(v) - l(u) + n (v² - u²) for the relaxed step, which leaves Normal(0, 1 / 2n) invariant;
    - nothing for the proposal from the likelihood;
    - l(v) - l(u) for the random step.
    """
    refused = 0.0
    for chain in range(len(sums)):
        peak = math.log(sums[chain] / rows) / 2
        noise = draws[:, chain]
        now = log_sigma[chain] - peak
        for kind in range(0 if relaxation else 1, 3 if fresh else 1):
            if kind == 0:
                new = relaxation * now + noise[0] * math.sqrt((1 - relaxation**2) / (2 * rows))
            elif kind == 1:
                new = math.log(rows / noise[6]) / 2
            else:
                new = now + noise[1] * 2 / math.sqrt(rows) * 0.03 ** (noise[5] ** 2)
            gain = log_prior(table, peak + new) - log_prior(table, peak + now)
            if kind != 1:
                gain -= rows * (new - now + (math.expm1(-2 * new) - math.expm1(-2 * now)) / 2)
            if kind == 0:
                gain += rows * (new**2 - now**2)
            if math.log(noise[2 + kind]) < gain:
                now = new
                log_sigma[chain] = peak + new
            elif kind == 0:
                refused += 1 / len(sums)
    return refused
