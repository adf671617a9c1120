"""One factor's turn in the column update, for a batch of chains. Random numbers come from the caller.

The formulas stand beside the torch form, in `ncfr/moves/columns.py`.
"""

import math

import numpy as np

from pyro_shuffle.ops.factors.numerics import LOWEST_EXPONENT, compiled, exp_negative

_TILE = 384  # rows at a time: four vectors of a matrix then stay in the first cache while the chains take turns


@compiled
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


@compiled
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


@compiled
def _four(first: int, count: int) -> tuple[int, int, int, int]:
    """Four indices in a row. Those past the end repeat the last."""
    return first, min(first + 1, count - 1), min(first + 2, count - 1), min(first + 3, count - 1)


@compiled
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
            is_below = uniforms[chain, n] * (1 + small) < (1.0 if log_odds > 0 else small)
            on[n] = is_below & (log_odds > LOWEST_EXPONENT)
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
