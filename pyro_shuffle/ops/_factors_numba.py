"""A sparse factor model's passes over its rows, compiled for the CPU. Random numbers come from the caller."""

import math

import numpy as np

from pyro_shuffle.ops._jit import cached_njit

_TILE = 384  # rows at a time: four vectors of a matrix then stay in the first cache while the chains take turns
_FAST = {"nogil": True, "fastmath": {"contract", "reassoc", "arcp", "nsz"}, "error_model": "numpy"}


@cached_njit(**_FAST)
def _add_rows(totals: np.ndarray, weights: np.ndarray, matrices: np.ndarray) -> None:
    """Add `weights` (B, M) times `matrices` (B or 1, M, N) to `totals` (B, N)."""
    (chains, count), rows = weights.shape, totals.shape[1]
    for start in range(0, rows, _TILE):
        for j in range(0, count, 4):
            for chain in range(chains):
                own, (a, b, c, d) = min(chain, len(matrices) - 1), _four(j, count)
                p, q = weights[chain, a], weights[chain, b] * (b > a)
                r, s = weights[chain, c] * (c > b), weights[chain, d] * (d > c)
                for n in range(np.uint64(start), np.uint64(min(start + _TILE, rows))):
                    totals[chain, n] += (
                        p * matrices[own, a, n]
                        + q * matrices[own, b, n]
                        + r * matrices[own, c, n]
                        + s * matrices[own, d, n]
                    )


@cached_njit(**_FAST)
def _add_products(totals: np.ndarray, matrices: np.ndarray, values: np.ndarray) -> None:
    """Add `matrices` (B or 1, M, N) times `values` (B, N) to `totals` (B, M)."""
    (chains, count), rows = totals.shape, values.shape[1]
    for start in range(0, rows, _TILE):
        for j in range(0, count, 4):
            for chain in range(chains):
                own, (a, b, c, d) = min(chain, len(matrices) - 1), _four(j, count)
                p = q = r = s = 0.0
                for n in range(np.uint64(start), np.uint64(min(start + _TILE, rows))):
                    value = values[chain, n]
                    p, q = p + matrices[own, a, n] * value, q + matrices[own, b, n] * value
                    r, s = r + matrices[own, c, n] * value, s + matrices[own, d, n] * value
                totals[chain, a] += p
                totals[chain, b] += q * (b > a)
                totals[chain, c] += r * (c > b)
                totals[chain, d] += s * (d > c)


@cached_njit(inline="always", **_FAST)
def _four(first: int, count: int) -> tuple[int, int, int, int]:
    """Four indices in a row. Those past the end repeat the last."""
    return first, min(first + 1, count - 1), min(first + 2, count - 1), min(first + 3, count - 1)


@cached_njit(**_FAST)
def draw_column(
    k: int,
    factors: np.ndarray,
    means: np.ndarray,
    pulls: np.ndarray,
    others: np.ndarray,
    strengths: np.ndarray,
    variances: np.ndarray,
    priors: np.ndarray,
    vectors: np.ndarray,
    prior: np.ndarray,
    coins: np.ndarray,
    noise: np.ndarray,
    shocks: np.ndarray,
    coordinates: np.ndarray,
) -> None:
    """One turn of `draw_columns`, which names the arguments. It writes slot `k` of `factors` and `means`.

    `vectors` (B or 1, r + 1, N) is the basis, and `coins` (B, N) are uniform. `coordinates` (B, r + 1) come in as
    those of any ghost rows' targets, and leave as those of the new means.
    """
    chains, _, rows = factors.shape
    seen, on, held = np.zeros((chains, rows)), np.empty((chains, rows), np.bool_), np.empty((chains, rows))
    _add_rows(seen, others[:, k].copy(), factors)
    for chain in range(chains):
        sight, used, mean, odds = seen[chain], on[chain], means[chain, k], priors[chain, k]
        strength, gated = strengths[chain, k], len(odds) > 1
        wide = variances[chain, k] + 1 / strength
        penalty, width, level, users = math.log(wide * strength), math.sqrt(wide), odds[0], 0
        for n in range(rows):
            sight[n] = (sight[n] + pulls[chain, k, n]) / strength
            evidence = (strength * sight[n] ** 2 - (sight[n] - mean[n]) ** 2 / wide - penalty) / 2
            evidence += odds[n] if gated else level
            small, coin = _exp(-abs(evidence)), coins[chain, n]
            used[n] = (coin * (1 + small) < (1.0 if evidence > 0 else small)) & (evidence > -40)
            users += used[n]
        if not users:
            for n in range(rows):
                used[n] = factors[chain, k, n] != 0
        for n in range(rows):
            made_up, real = mean[n] + width * noise[chain, n], sight[n]
            held[chain, n] = real if used[n] else made_up
    _add_products(coordinates, vectors, held)
    for chain in range(chains):
        wide = variances[chain, k] + 1 / strengths[chain, k]
        for j in range(coordinates.shape[1]):
            weight = prior[chain, j] / (prior[chain, j] + wide)
            coordinates[chain, j] = weight * coordinates[chain, j] + math.sqrt(weight * wide) * shocks[chain, j]
    held.fill(0.0)
    _add_rows(held, coordinates, vectors)
    for chain in range(chains):
        trust = variances[chain, k] / (variances[chain, k] + 1 / strengths[chain, k])
        spread = math.sqrt(variances[chain, k] * (1 - trust))
        for n in range(rows):
            means[chain, k, n] = fresh = held[chain, n]
            value = fresh + trust * (seen[chain, n] - fresh) + spread * noise[chain, n]
            factors[chain, k, n] = value if on[chain, n] else 0.0


@cached_njit(inline="always", **_FAST)
def _exp(x: float) -> float:
    """exp(max(x, -40)) for x <= 0, to 13 digits, in a form that the compiler can vectorise."""
    r = max(x, -40.0) / 128
    high = 1 / 5040 + r * (1 / 40320 + r * (1 / 362880 + r * (1 / 3628800 + r / 39916800)))
    value = 1 + r * (1 + r * (1 / 2 + r * (1 / 6 + r * (1 / 24 + r * (1 / 120 + r * (1 / 720 + r * high))))))
    for _ in range(7):
        value *= value
    return value


@cached_njit(**_FAST)
def pair_log_likelihood(
    means: np.ndarray, pulls: np.ndarray, gram: np.ndarray, variances: np.ndarray, usage: np.ndarray
) -> np.ndarray:
    """(B,): that of two factors with constant gates, with their switches and values summed out.

    `means` and `pulls` are (B, 2, N), `gram` (B, 2, 2), and the rest (B, 2).
    """
    chains, _, rows = means.shape
    totals, sums = np.zeros(chains), np.empty(rows)
    for chain in range(chains):
        v, w, (on, off) = variances[chain, 0], variances[chain, 1], (np.log(usage[chain]), np.log1p(-usage[chain]))
        a, b, share = (
            gram[chain, 0, 0] + 1 / v,
            gram[chain, 1, 1] + 1 / w,
            gram[chain, 0, 1] / (gram[chain, 0, 0] + 1 / v),
        )
        c, odds = b - share * gram[chain, 0, 1], np.maximum(on - off, -1e100)
        levels = odds[0] - math.log(a * v) / 2, odds[1] - math.log(b * w) / 2, odds[1] - math.log(c * w) / 2
        total = rows * off.sum()
        for n in range(rows):
            m, h = means[chain, 0, n], means[chain, 1, n]
            p, q = pulls[chain, 0, n] + m / v, pulls[chain, 1, n] + h / w
            first, second = levels[0] + (p * p / a - m * m / v) / 2, levels[1] + (q * q / b - h * h / w) / 2
            both = first + levels[2] + ((q - share * p) ** 2 / c - h * h / w) / 2
            top = max(max(first, second), max(both, 0.0))
            sums[n] = _exp(-top) + _exp(first - top) + _exp(second - top) + _exp(both - top)
            total += top
        for start in range(0, rows, _TILE):  # each sum is from 1 to 4, so a tile's product cannot overflow
            product = 1.0
            for n in range(np.uint64(start), np.uint64(min(start + _TILE, rows))):
                product *= sums[n]
            total += math.log(product)
        totals[chain] = total
    return totals
