"""A sparse factor model's passes over its rows, compiled for the CPU. Random numbers come from the caller.

The formulas stand beside the torch forms, in `ncfr/moves/columns.py` and `ncfr/moves/two_factors.py`.
"""

import math

import numpy as np

from pyro_shuffle.ops._jit import cached_njit

_TILE = 384  # rows at a time: four vectors of a matrix then stay in the first cache while the chains take turns
_LOWEST = -40.0  # a log probability below which `exp_negative` gives no smaller result
_FAST = {"nogil": True, "fastmath": {"contract", "reassoc", "arcp", "nsz"}, "error_model": "numpy"}


@cached_njit(**_FAST)
def _add_rows(totals: np.ndarray, weights: np.ndarray, matrices: np.ndarray) -> None:
    """Add `weights` (B, M) times `matrices` (B or 1, M, N) to `totals` (B, N)."""
    chains, count = weights.shape
    rows = totals.shape[1]
    for start in range(0, rows, _TILE):
        for j in range(0, count, 4):
            for chain in range(chains):
                matrix = min(chain, len(matrices) - 1)
                a, b, c, d = _four(j, count)
                weight_a = weights[chain, a]
                weight_b = weights[chain, b] if b > a else 0.0
                weight_c = weights[chain, c] if c > b else 0.0
                weight_d = weights[chain, d] if d > c else 0.0
                for n in range(np.uint64(start), np.uint64(min(start + _TILE, rows))):
                    totals[chain, n] += (
                        weight_a * matrices[matrix, a, n]
                        + weight_b * matrices[matrix, b, n]
                        + weight_c * matrices[matrix, c, n]
                        + weight_d * matrices[matrix, d, n]
                    )


@cached_njit(**_FAST)
def _add_products(totals: np.ndarray, matrices: np.ndarray, values: np.ndarray) -> None:
    """Add `matrices` (B or 1, M, N) times `values` (B, N) to `totals` (B, M)."""
    chains, count = totals.shape
    rows = values.shape[1]
    for start in range(0, rows, _TILE):
        for j in range(0, count, 4):
            for chain in range(chains):
                matrix = min(chain, len(matrices) - 1)
                a, b, c, d = _four(j, count)
                sum_a = sum_b = sum_c = sum_d = 0.0
                for n in range(np.uint64(start), np.uint64(min(start + _TILE, rows))):
                    value = values[chain, n]
                    sum_a += matrices[matrix, a, n] * value
                    sum_b += matrices[matrix, b, n] * value
                    sum_c += matrices[matrix, c, n] * value
                    sum_d += matrices[matrix, d, n] * value
                totals[chain, a] += sum_a
                totals[chain, b] += sum_b if b > a else 0.0
                totals[chain, c] += sum_c if c > b else 0.0
                totals[chain, d] += sum_d if d > c else 0.0


@cached_njit(inline="always", **_FAST)
def _four(first: int, count: int) -> tuple[int, int, int, int]:
    """Four indices in a row. Those past the end repeat the last."""
    return first, min(first + 1, count - 1), min(first + 2, count - 1), min(first + 3, count - 1)


@cached_njit(**_FAST)
def draw_column(
    k: int,
    factors: np.ndarray,
    means: np.ndarray,
    projections: np.ndarray,
    overlaps: np.ndarray,
    precisions: np.ndarray,
    variances: np.ndarray,
    prior_log_odds: np.ndarray,
    vectors: np.ndarray,
    prior: np.ndarray,
    uniforms: np.ndarray,
    noise: np.ndarray,
    coordinate_noise: np.ndarray,
    coordinates: np.ndarray,
) -> None:
    """One turn of `draw_columns`, which names the arguments. It writes slot `k` of `factors` and `means`.

    `vectors` (B or 1, r + 1, N) is the basis. `coordinates` (B, r + 1) come in as those of any augmented rows'
    targets, and leave as those of the new means.
    """
    chains, _, rows = factors.shape
    estimates = np.zeros((chains, rows))
    switches = np.empty((chains, rows), np.bool_)
    targets = np.empty((chains, rows))
    _add_rows(estimates, overlaps[:, k].copy(), factors)

    # The switches.
    for chain in range(chains):
        estimate = estimates[chain]
        on = switches[chain]
        mean = means[chain, k]
        prior_odds = prior_log_odds[chain, k]
        gated = len(prior_odds) > 1
        constant_odds = prior_odds[0]
        precision = precisions[chain, k]
        on_variance = variances[chain, k] + 1 / precision
        on_deviation = math.sqrt(on_variance)
        penalty = math.log(on_variance * precision)
        users = 0
        for n in range(rows):
            estimate[n] = (estimate[n] + projections[chain, k, n]) / precision
            log_odds = (precision * estimate[n] ** 2 - (estimate[n] - mean[n]) ** 2 / on_variance - penalty) / 2
            log_odds += prior_odds[n] if gated else constant_odds
            small = exp_negative(-abs(log_odds))  # the sigmoid is 1 / (1 + small), or small / (1 + small)
            on[n] = (uniforms[chain, n] * (1 + small) < (1.0 if log_odds > 0 else small)) & (log_odds > _LOWEST)
            users += on[n]
        if not users:
            for n in range(rows):
                on[n] = factors[chain, k, n] != 0
        for n in range(rows):
            imputed = mean[n] + on_deviation * noise[chain, n]
            real = estimate[n]
            targets[chain, n] = real if on[n] else imputed

    # The regression.
    _add_products(coordinates, vectors, targets)
    for chain in range(chains):
        on_variance = variances[chain, k] + 1 / precisions[chain, k]
        for j in range(coordinates.shape[1]):
            weight = prior[chain, j] / (prior[chain, j] + on_variance)
            deviation = math.sqrt(weight * on_variance)
            coordinates[chain, j] = weight * coordinates[chain, j] + deviation * coordinate_noise[chain, j]
    new_means = targets  # its memory is free now
    new_means.fill(0.0)
    _add_rows(new_means, coordinates, vectors)

    # The values.
    for chain in range(chains):
        reliability = variances[chain, k] / (variances[chain, k] + 1 / precisions[chain, k])
        deviation = math.sqrt(variances[chain, k] * (1 - reliability))
        for n in range(rows):
            new_mean = new_means[chain, n]
            means[chain, k, n] = new_mean
            value = new_mean + reliability * (estimates[chain, n] - new_mean) + deviation * noise[chain, n]
            factors[chain, k, n] = value if switches[chain, n] else 0.0


@cached_njit(inline="always", **_FAST)
def exp_negative(x: float) -> float:
    """exp(max(x, -40)) for x <= 0, to 13 digits, in a form that the compiler can vectorise.

    It is the Taylor series of exp(x / 128), squared seven times.
    """
    r = max(x, _LOWEST) / 128
    high = 1 / 5040 + r * (1 / 40320 + r * (1 / 362880 + r * (1 / 3628800 + r / 39916800)))
    value = 1 + r * (1 + r * (1 / 2 + r * (1 / 6 + r * (1 / 24 + r * (1 / 120 + r * (1 / 720 + r * high))))))
    for _ in range(7):
        value *= value
    return value


@cached_njit(**_FAST)
def pair_log_likelihood(
    means: np.ndarray, projections: np.ndarray, gram: np.ndarray, variances: np.ndarray, usage: np.ndarray
) -> np.ndarray:
    """(B,): that of two factors with constant gates, with their switches and values summed out.

    `means` and `projections` are (B, 2, N), `gram` (B, 2, 2), and the rest (B, 2). Names that end in 1 or 2 are the
    first or second factor's, and those that end in 21 are the second's with the first integrated out.
    """
    chains, _, rows = means.shape
    totals = np.zeros(chains)
    sums = np.empty(rows)
    for chain in range(chains):
        variance_1 = variances[chain, 0]
        variance_2 = variances[chain, 1]
        precision_1 = gram[chain, 0, 0] + 1 / variance_1
        precision_2 = gram[chain, 1, 1] + 1 / variance_2
        share = gram[chain, 0, 1] / precision_1
        precision_21 = precision_2 - share * gram[chain, 0, 1]
        log_off = np.log1p(-usage[chain])
        log_odds = np.maximum(np.log(usage[chain]) - log_off, -1e100)  # finite, for an empty slot too
        level_1 = log_odds[0] - math.log(precision_1 * variance_1) / 2
        level_2 = log_odds[1] - math.log(precision_2 * variance_2) / 2
        level_21 = log_odds[1] - math.log(precision_21 * variance_2) / 2
        total = rows * log_off.sum()
        for n in range(rows):
            mean_1 = means[chain, 0, n]
            mean_2 = means[chain, 1, n]
            information_1 = projections[chain, 0, n] + mean_1 / variance_1
            information_2 = projections[chain, 1, n] + mean_2 / variance_2
            information_21 = information_2 - share * information_1
            # The log odds of each setting of the switches, against both being off.
            first = level_1 + (information_1 * information_1 / precision_1 - mean_1 * mean_1 / variance_1) / 2
            second = level_2 + (information_2 * information_2 / precision_2 - mean_2 * mean_2 / variance_2) / 2
            both = first + level_21 + (information_21**2 / precision_21 - mean_2 * mean_2 / variance_2) / 2
            top = max(max(first, second), max(both, 0.0))
            sums[n] = exp_negative(-top) + exp_negative(first - top)
            sums[n] += exp_negative(second - top) + exp_negative(both - top)
            total += top
        for start in range(0, rows, _TILE):  # each sum is from 1 to 4, so a tile's product cannot overflow
            product = 1.0
            for n in range(np.uint64(start), np.uint64(min(start + _TILE, rows))):
                product *= sums[n]
            total += math.log(product)
        totals[chain] = total
    return totals
