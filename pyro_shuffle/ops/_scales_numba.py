"""The scales of the fused line and network, as compiled loops: their priors, and the draw of sigma."""

import math

import numpy as np
from numpy.random import Generator

from pyro_shuffle.ops._draws_numba import interpolated
from pyro_shuffle.ops._jit import cached_njit

# The table of a scale's log prior, by its logarithm
LOWEST = -40.0
STEP = 2.0**-10
NODES = 52 * 2**10

_compiled = cached_njit(nogil=True, error_model="numpy")
_compiled_sums = cached_njit(nogil=True, error_model="numpy", fastmath={"reassoc", "contract"})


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
def log_prior(table: np.ndarray, log_scale: float) -> float:
    """The nodes are so close that, for a smooth prior, the error is that of rounding."""
    return interpolated(table, (log_scale - LOWEST) / STEP)


@_compiled
def next_log_sigma(
    log_sigma: float, squares: float, rows: int, table: np.ndarray, relaxation: float, fresh: bool, random: Generator
) -> tuple[float, bool]:
    """Metropolis steps given the sum of the residuals' `squares`. Also tells whether the relaxed one was refused.

    With `relaxation`, one goes across the likelihood's peak. If `fresh`, a proposal from the likelihood follows, and a
    random step, which serves where the prior outweighs the data.

    With u = log σ less its value at the peak, the log-likelihood of n rows is l(u) = -n (u + exp(-2 u) / 2). The log
    acceptance ratio of a move from u to v is the change in the log prior, plus:

    - l(v) - l(u) + n (v² - u²) for the relaxed step, which leaves Normal(0, 1 / 2n) invariant;
    - nothing for the proposal from the likelihood;
    - l(v) - l(u) for the random step.
    """
    refused = False
    peak = math.log(squares / rows) / 2
    now = log_sigma - peak
    for kind in range(0 if relaxation else 1, 3 if fresh else 1):
        if kind == 0:
            new = relaxation * now + random.standard_normal() * math.sqrt((1 - relaxation**2) / (2 * rows))
        elif kind == 1:
            new = math.log(rows / random.chisquare(rows)) / 2
        else:
            new = now + random.standard_normal() * 2 / math.sqrt(rows) * 0.03 ** (random.random() ** 2)
        gain = log_prior(table, peak + new) - log_prior(table, peak + now)
        if kind != 1:
            gain -= rows * (new - now + (math.expm1(-2 * new) - math.expm1(-2 * now)) / 2)
        if kind == 0:
            gain += rows * (new**2 - now**2)
        if math.log(random.random()) < gain:
            now = new
            log_sigma = peak + new
        elif kind == 0:
            refused = True
    return log_sigma, refused
