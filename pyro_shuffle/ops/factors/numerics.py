"""Loops over rows in forms that the compiler can vectorise, and the draws that several updates share."""

import math

import numpy as np
from numpy.random import Generator

from pyro_shuffle.ops._jit import cached_njit

compiled = cached_njit(nogil=True, fastmath={"contract", "reassoc", "arcp", "nsz"}, error_model="numpy")

LOWEST_EXPONENT = -40.0
"""Below this, `exp_negative` gives no smaller result."""

_TILE = 512  # numbers from 1 to 2 whose product cannot overflow
_NEGLIGIBLE = 1e-7  # a chance of some row being on below which 1 − P(none) has too few digits
_ROOT_HALF_BITS = 0x3FE6A09E667F3BCD  # those of √½


@compiled
def exp_negative(x: float) -> float:
    """exp(max(x, -40)) for x <= 0, to 13 digits: the Taylor series of exp(x / 128), squared seven times."""
    r = max(x, LOWEST_EXPONENT) / 128
    high = 1 / 5040 + r * (1 / 40320 + r * (1 / 362880 + r * (1 / 3628800 + r / 39916800)))
    value = 1 + r * (1 + r * (1 / 2 + r * (1 / 6 + r * (1 / 24 + r * (1 / 120 + r * (1 / 720 + r * high))))))
    for _ in range(7):
        value *= value
    return value


@compiled
def log(x: float) -> float:
    """log(x) for a positive x, to 13 digits: with x = 2ⁿ m and m near 1, the series of 2 artanh((m − 1) / (m + 1))."""
    bits = np.float64(x).view(np.int64)
    power = (bits - _ROOT_HALF_BITS) >> 52
    mantissa = np.int64(bits - (power << 52)).view(np.float64)
    s = (mantissa - 1) / (mantissa + 1)
    t = s * s
    series = 1 + t * (1 / 3 + t * (1 / 5 + t * (1 / 7 + t * (1 / 9 + t * (1 / 11 + t * (1 / 13 + t / 15))))))
    return np.int32(power) * math.log(2.0) + 2 * s * series


@compiled
def sigmoid(log_odds: float) -> float:
    small = exp_negative(-abs(log_odds))
    return (1.0 if log_odds > 0 else small) / (1 + small)


@compiled
def add_scaled(total: np.ndarray, weight: float, values: np.ndarray) -> None:
    for n in range(len(total)):
        total[n] += weight * values[n]


@compiled
def set_scaled(target: np.ndarray, weight: float, values: np.ndarray) -> None:
    for n in range(len(target)):
        target[n] = weight * values[n]


@compiled
def largest(values: np.ndarray) -> float:
    top = -np.inf
    for n in range(len(values)):
        top = max(top, values[n])
    return top


@compiled
def curve(coefficients: np.ndarray, u: float) -> float:
    return coefficients[0] * u + coefficients[1] * u * u + coefficients[2] * math.exp(u)


@compiled
def log_odds_of_any(log_odds: np.ndarray) -> float:
    """The log odds that some row is on, `log(Π_n (1 + exp(log_odds_n)) − 1)`."""
    total = 0.0
    for start in range(0, len(log_odds), _TILE):
        tile = log_odds[start : start + _TILE]
        product = 1.0
        for n in range(len(tile)):
            total += tile[n] if tile[n] > 0 else 0.0
            product *= 1 + exp_negative(-abs(tile[n]))
        total += math.log(product)
    if total > _NEGLIGIBLE:
        return total + math.log(-math.expm1(-total))
    top = largest(log_odds)
    odds = 0.0
    for n in range(len(log_odds)):
        odds += exp_negative(log_odds[n] - top)
    return top + math.log(odds)


@compiled
def draw_index(weights: np.ndarray, random: Generator) -> int:
    """An index, in proportion to `weights`."""
    total = 0.0
    for n in range(len(weights)):
        total += weights[n]
    left = total * random.random()
    for n in range(len(weights)):
        left -= weights[n]
        if left < 0:
            return n
    return len(weights) - 1


@compiled
def draw_switches(log_odds: np.ndarray, random: Generator) -> np.ndarray:
    """Independent switches, given that some row's is on.

    If a plain draw has none, the first row that is on is n with probability ∝ `p_n Π_{i<n} (1 − p_i)`.
    """
    rows = len(log_odds)
    chances = np.empty(rows)
    for n in range(rows):
        chances[n] = sigmoid(log_odds[n])
    on = np.empty(rows, np.bool_)
    users = 0
    for n in range(rows):
        on[n] = random.random() < chances[n]
        users += on[n]
    if users:
        return on
    top = largest(log_odds)
    weights = np.empty(rows)
    none_yet = 1.0
    for n in range(rows):
        none_yet *= 1 - chances[n]
        weights[n] = exp_negative(log_odds[n] - top) * none_yet
    first = draw_index(weights, random)
    on[first] = True
    for n in range(first + 1, rows):
        on[n] = random.random() < chances[n]
    return on


@compiled
def whitened(loadings: np.ndarray, sigma: np.ndarray) -> np.ndarray:
    """One factor's loadings over sigma."""
    found = np.empty(len(sigma))
    for i in range(len(sigma)):
        found[i] = loadings[i] / sigma[i]
    return found


@compiled
def prior_variances(variance: float, eigenvalues: np.ndarray, of_constant: float) -> np.ndarray:
    """(r + 1,): those of a linear function's coordinates, if its slopes have `variance`."""
    found = np.empty(len(eigenvalues) + 1)
    set_scaled(found[:-1], variance, eigenvalues)
    found[-1] = of_constant
    return found


@compiled
def product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """`np.dot`, which then is compiled once for each kind of argument, and not at each use."""
    return np.dot(left, right)
