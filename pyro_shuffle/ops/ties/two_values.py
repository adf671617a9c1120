"""Groups whose outputs take one value or two, at a cost in proportion to their size.

If m of a group's K outputs are high, its total weight is a multiple of the chance that K independent Bernoulli draws
add up to m. Adding one number, the *tilt*, to all their log odds changes that multiple, and nothing else. The tilt that
makes m about the mean of the sum keeps the chance far from underflow, whatever the scores.

The chance is then `(1 / L) Σ_ω ω^-m Π_k (q_k + p_k ω)`, over the L-th roots of unity. That also counts the sums m ± L,
m ± 2L and so on, so L is large enough that they are impossible, or below rounding by Bernstein's inequality. The
product is at most `exp(-variance (1 - Re ω))`, so at most 30 conjugate pairs of roots matter at any K.
"""

import math

import numpy as np
from numba import njit

from pyro_shuffle.ops._jit import cached_njit
from pyro_shuffle.ops._lanes import WIDTH, exp, full, load, store

_NEGLIGIBLE = 40.0  # a term below exp(-40) is lost in rounding
_ROOT_ROWS = 5  # of `WIDTH` roots
_NEWTON_STEPS = 4

_compiled = cached_njit(nogil=True, error_model="numpy")


@_compiled
def _log_odds(scores: np.ndarray, inputs: np.ndarray, highs: int, odds: np.ndarray) -> float:
    """Fill `odds`. Return 0, or the log sum where that is NaN or -inf."""
    never_low = 0
    never_high = 0
    is_impossible = False
    for k in range(len(inputs)):
        low = scores[0, inputs[k]]
        high = scores[1, inputs[k]]
        if not (low < np.inf and high < np.inf):
            return np.nan
        never_low += low == -np.inf
        never_high += high == -np.inf
        is_impossible |= max(low, high) == -np.inf
        odds[k] = min(max(high - low, -1e300), 1e300)
    return -np.inf if is_impossible or never_low > highs or never_high > len(inputs) - highs else 0.0


@_compiled
def _ranked(values: np.ndarray, rank: int) -> float:
    """The value of that rank, from 1 for the largest."""
    below = -np.inf
    above = np.inf
    place = 0
    while True:
        place = (place + int(0.618 * len(values))) % len(values)  # so that sorted values are no worse than others
        while not below < values[place] < above:
            place = (place + 1) % len(values)
        pivot = values[place]
        larger = 0
        equal = 0
        for value in values:
            larger += value > pivot
            equal += value == pivot
        if larger >= rank:
            below = pivot
        elif larger + equal < rank:
            above = pivot
        else:
            return pivot


@_compiled
def _logistic(odds: np.ndarray, centre: float, tilt: float, tails: np.ndarray, chances: np.ndarray) -> None:
    """Fill `chances` from the tilted log odds. `tails` is room for them, in rows of `WIDTH`."""
    flat = tails.reshape(-1)
    for k in range(len(odds)):
        flat[k] = -abs(odds[k] - centre + tilt)
    for row in range((len(odds) + WIDTH - 1) // WIDTH):
        store(tails, row, exp(load(tails, row)))
    for k in range(len(odds)):
        chances[k] = (1.0 if odds[k] - centre + tilt > 0 else flat[k]) / (1 + flat[k])


@njit(fastmath={"reassoc"}, no_cpython_wrapper=True, no_cfunc_wrapper=True)
def _moments(chances: np.ndarray) -> tuple[float, float]:
    """The mean and the variance of the draws' sum."""
    mean = 0.0
    variance = 0.0
    for k in range(len(chances)):
        mean += chances[k]
        variance += chances[k] * (1 - chances[k])
    return mean, variance


@_compiled
def _tilted(odds: np.ndarray, highs: int, tails: np.ndarray, chances: np.ndarray) -> tuple[float, float]:
    """Fill `chances`, whose sum is then close to `highs`. Return the tilt, and the variance of the draws' sum.

    A few Newton steps from 0 nearly always do. Otherwise bisection does, since a tilt that will do lies within
    `reach` of minus the log odds of rank `highs`.
    """
    reach = math.log(4 * len(odds)) + 1
    centre = 0.0
    tilt = 0.0
    steps = 0
    while True:
        _logistic(odds, centre, tilt, tails, chances)
        mean, variance = _moments(chances)
        if 4 * (mean - highs) ** 2 <= max(variance, 0.25):
            return tilt - centre, variance
        steps += 1
        if steps < _NEWTON_STEPS:
            tilt += min(max((highs - mean) / variance, -reach), reach)
        elif steps == _NEWTON_STEPS:
            centre = _ranked(odds, highs)
            tilt = 0.0
        else:
            reach /= 2
            tilt += reach if mean < highs else -reach


@_compiled
def _log_multiple(scores: np.ndarray, inputs: np.ndarray, highs: int, chances: np.ndarray, tilt: float) -> float:
    """The log of the total weight over the chance of the sum. It counts from each input's likelier value."""
    total = 0.0
    product = 1.0
    surplus = -highs
    for k in range(len(inputs)):
        is_high = int(chances[k] > 0.5)
        total += scores[is_high, inputs[k]]
        surplus += is_high
        product *= max(chances[k], 1 - chances[k])
        if product < 1e-200:
            total -= math.log(product)
            product = 1.0
    return total - math.log(product) + surplus * tilt


@_compiled
def _roots(size: int, highs: int, variance: float, cosines: np.ndarray, sines: np.ndarray) -> tuple[int, int]:
    """Fill in the roots that matter above the real axis. Return their number, and L.

    L is odd, since at ω = -1 a factor could be 0.
    """
    third = _NEGLIGIBLE / 3
    tail = third + math.sqrt(third**2 + 2 * _NEGLIGIBLE * variance)
    order = min(max(highs, size - highs) + 1, int(tail + math.sqrt(variance) / 2) + 3) | 1
    first = complex(math.cos(2 * math.pi / order), math.sin(2 * math.pi / order))
    root = first
    count = 0
    while 2 * count + 1 < order and variance * (1 - root.real) < _NEGLIGIBLE + 1:
        cosines[count // WIDTH, count % WIDTH] = root.real
        sines[count // WIDTH, count % WIDTH] = root.imag
        root *= first
        count += 1
    return count, order


@_compiled
def _products(
    chances: np.ndarray, count: int, cosines: np.ndarray, sines: np.ndarray, reals: np.ndarray, imaginaries: np.ndarray
) -> None:
    """`Π_k (q_k + p_k ω)` at the first `count` roots."""
    for row in range((count + WIDTH - 1) // WIDTH):
        real = full(1.0)
        imaginary = full(0.0)
        for chance in chances:
            along = full(1 - chance) + full(chance) * load(cosines, row)
            across = full(chance) * load(sines, row)
            real, imaginary = real * along - imaginary * across, real * across + imaginary * along
        store(reals, row, real)
        store(imaginaries, row, imaginary)


@_compiled
def _chance_of_sum(chances: np.ndarray, highs: int, variance: float, work: np.ndarray, given: np.ndarray) -> float:
    """The chance that the draws add up to `highs`. `given` gets that of each draw being 1 if they do.

    For that, input k's factor `q + p ω` gives way to `p ω`.
    """
    cosines, sines, reals, imaginaries = work[0], work[1], work[2], work[3]
    count, order = _roots(len(chances), highs, variance, cosines, sines)
    _products(chances, count, cosines, sines, reals, imaginaries)
    angle = -2 * math.pi * (highs % order) / order
    turn = complex(math.cos(angle), math.sin(angle))
    phase = turn
    total = 0.5  # ω = 1 has no conjugate
    for k in range(len(chances)):
        given[k] = 0.5
    for number in range(count):
        at = divmod(number, WIDTH)
        term = phase * complex(reals[at], imaginaries[at])
        phase *= turn
        total += term.real
        turned = term.real * cosines[at] - term.imag * sines[at]
        bend = 2 * (1 - cosines[at])
        for k in range(len(chances)):
            p = chances[k]
            given[k] += ((1 - p) * turned + p * term.real) / (1 - p * (1 - p) * bend)
    for k in range(len(chances)):
        given[k] = min(max(chances[k] * given[k] / total, 0.0), 1.0)
    return 2 * total / order


@_compiled
def solve(
    scores: np.ndarray,
    inputs: np.ndarray,
    starts: np.ndarray,
    counts: np.ndarray,
    groups: np.ndarray,
    log_sums: np.ndarray,
    marginals: np.ndarray,
) -> None:
    """Fill `log_sums` (B, G) and `marginals` (B, D, N), which holds zeros, for some `groups`."""
    by_input = np.empty((3, len(inputs)))
    tails = np.zeros((len(inputs) // WIDTH + 1, WIDTH))
    work = np.zeros((4, _ROOT_ROWS, WIDTH))
    for b in range(len(scores)):
        for g in groups:
            highs = counts[g, 1]
            size = counts[g, 0] + highs
            own = inputs[starts[g] : starts[g] + size]
            odds, chances, given = by_input[0, :size], by_input[1, :size], by_input[2, :size]
            if highs:
                log_sum = _log_odds(scores[b], own, highs, odds)
            else:
                log_sum = 0.0
                for k in range(size):
                    log_sum += scores[b, 0, own[k]]
                    given[k] = 0.0
            if highs and log_sum == 0:
                tilt, variance = _tilted(odds, highs, tails, chances)
                log_sum = _log_multiple(scores[b], own, highs, chances, tilt)
                log_sum += math.log(_chance_of_sum(chances, highs, variance, work, given))
            log_sums[b, g] = log_sum if log_sum < np.inf else np.nan
            if log_sum != -np.inf:
                for k in range(size):
                    high = given[k] if log_sum < np.inf else np.nan
                    marginals[b, 0, own[k]] = 1 - high
                    marginals[b, 1, own[k]] = high


@_compiled
def draw(
    scores: np.ndarray,
    inputs: np.ndarray,
    starts: np.ndarray,
    counts: np.ndarray,
    groups: np.ndarray,
    random: np.random.Generator,
    values: np.ndarray,
) -> None:
    """Fill `values` (B, N) by position, for some `groups`. The tilted draws are repeated until their sum is right."""
    by_input = np.empty((2, len(inputs)))
    tails = np.zeros((len(inputs) // WIDTH + 1, WIDTH))
    for b in range(len(scores)):
        for g in groups:
            highs = counts[g, 1]
            size = counts[g, 0] + highs
            odds, chances = by_input[0, :size], by_input[1, :size]
            own = values[b, starts[g] : starts[g] + size]
            if not highs or _log_odds(scores[b], inputs[starts[g] : starts[g] + size], highs, odds) != 0:
                for k in range(size):
                    own[k] = k < highs
                continue
            _tilted(odds, highs, tails, chances)
            total = -1
            while total != highs:
                total = 0
                for k in range(size):
                    is_high = random.random() < chances[k]
                    own[k] = is_high
                    total += is_high
