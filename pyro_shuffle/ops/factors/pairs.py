"""The likelihood of two factors, with their switches and values summed out, for a batch of chains.

The terms are those of `PairPosterior`, in `ncfr/moves/two_factors.py`. Let f_n be the first factor's posterior log odds
while the second is off, s_n the second's with the first summed out, η each one's prior log odds, and A the log odds
that some row is on. The log-likelihood is `Σ_n softplus(f_n)` plus

    softplus(A(s)) + N Σ_k log(1 − π_k)                 under constant gates
    A(s) + Σ_k (log(1 − (1 − π_k)^N) − A(η_k))          under input-dependent ones

An empty slot has no terms.
"""

import math

import numpy as np

from pyro_shuffle.ops.factors.numerics import compiled, exp_negative, log, log_odds_of_any


@compiled
def _softplus(x: float) -> float:
    return (x if x > 0 else 0.0) + log(1 + exp_negative(-abs(x)))


@compiled
def pair_log_likelihood(
    means: np.ndarray,
    projections: np.ndarray,
    log_odds: np.ndarray,
    gram: np.ndarray,
    variances: np.ndarray,
    usage: np.ndarray,
    gated: bool,
) -> np.ndarray:
    """(B,). The first three arguments are (B, 2, N), `gram` is (B, 2, 2), and the next two are (B, 2).

    Names that end in 1 or 2 are the first or second factor's, and those that end in 21 are the second's with the first
    integrated out.
    """
    chains, _, rows = means.shape
    totals = np.empty(chains)
    second = np.empty(rows)
    for chain in range(chains):
        variance_1 = variances[chain, 0]
        variance_2 = variances[chain, 1]
        precision_1 = gram[chain, 0, 0] + 1 / variance_1
        precision_2 = gram[chain, 1, 1] + 1 / variance_2
        share = gram[chain, 0, 1] / precision_1
        precision_21 = precision_2 - share * gram[chain, 0, 1]
        penalty_1 = math.log(precision_1 * variance_1)
        penalty_2 = math.log(precision_2 * variance_2)
        penalty_21 = math.log(precision_21 * variance_2)
        total = 0.0
        for n in range(rows):
            mean_1 = means[chain, 0, n]
            mean_2 = means[chain, 1, n]
            information_1 = projections[chain, 0, n] + mean_1 / variance_1
            information_2 = projections[chain, 1, n] + mean_2 / variance_2
            information_21 = information_2 - share * information_1
            gain_1 = (information_1**2 / precision_1 - mean_1**2 / variance_1 - penalty_1) / 2
            gain_2 = (information_2**2 / precision_2 - mean_2**2 / variance_2 - penalty_2) / 2
            gain_21 = (information_21**2 / precision_21 - mean_2**2 / variance_2 - penalty_21) / 2
            first = log_odds[chain, 0, n] + gain_1
            second_off = _softplus(first)
            second[n] = log_odds[chain, 1, n] + gain_2 + _softplus(first + gain_21 - gain_2) - second_off
            total += second_off

        if usage[chain, 1] > 0:
            some_row = log_odds_of_any(second)
            total += some_row if gated else _softplus(some_row)
        for k in range(2):
            log_none = rows * math.log1p(-usage[chain, k])
            if not gated:
                total += log_none
            elif usage[chain, k] > 0:
                total += math.log(-math.expm1(log_none)) - log_odds_of_any(log_odds[chain, k])
        totals[chain] = total
    return totals
