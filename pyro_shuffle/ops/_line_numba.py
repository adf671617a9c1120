"""Whole sweeps of a linear regression with Normal outputs, many in one call, as compiled loops.

The mean of input i is `offset[i] + x[:, i] · coefficients`, plus `weights[i]` times its level's effect if there are
levels. The effects are Normal(0, τ²).
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from pyro_shuffle.ops._draws_numba import cholesky, dot, slice_step, solve_lower, solve_upper
from pyro_shuffle.ops._exchange_numba import new_stream, swap_positions, write_matching
from pyro_shuffle.ops._jit import cached_njit
from pyro_shuffle.ops._scales_numba import log_prior, next_log_sigma
from pyro_shuffle.ops._sparse_numba import SparseColumns, add_sparse, draw_one_by_one, sparse_products
from pyro_shuffle.ops.swap_layout import Layout

_compiled = cached_njit(nogil=True, error_model="numpy", fastmath={"reassoc", "contract"})
u32 = np.uint32

_TILE = 1024  # rows that stay in the cache while the columns take turns
_ROUNDS = 2  # of swaps in a sweep, at least
_LEAST_SIGMA = 1e-3  # below which rounding would spoil its density with the coefficients summed out
_BETWEEN_SPREADS = 8  # sweeps, between draws of τ


class Design(NamedTuple):
    """D coefficients of N inputs."""

    x: np.ndarray  # (D, N). With levels, each column is centred within each level
    sparse: SparseColumns  # the same, or no columns
    own_priors: np.ndarray  # (2, D) for `draw_one_by_one`, which then serves after a call's first sweep; or empty
    offset: np.ndarray  # (N,), or empty
    # Axes along which the data's precision and the prior's are both diagonal (D), the data's share of the precision
    # along each, and the prior's pull.
    diagonal: np.ndarray
    sigma_prior: np.ndarray  # a table for `log_prior`, or empty if sigma is fixed


class LevelDesign(NamedTuple):
    """J levels. Sums and means over a level's inputs are weighted."""

    level: np.ndarray  # (N,) int32
    weights: np.ndarray  # (N,)
    sizes: np.ndarray  # (J,): the sums of the squared weights
    centres: np.ndarray  # (D, J): the columns' means
    within: np.ndarray  # (D, D): the products of the centred columns
    precision: np.ndarray  # (D, D), of the coefficients' prior
    pull: np.ndarray  # (D,): that times the prior's mean
    spread_prior: np.ndarray  # a table for `log_prior`, of τ
    keep_their_outputs: bool  # whether the levels' means are the same under every matching


class Values(NamedTuple):
    """Each has a row for each chain, which the sweeps update."""

    coefficients: np.ndarray
    log_sigma: np.ndarray
    effects: np.ndarray
    log_spread: np.ndarray


class Pace(NamedTuple):
    sweeps: int
    rounds: int  # of swaps, which the last sweep makes up if the earlier ones had fewer in all
    relaxation: float  # below 0, a draw lands across its mean from the last
    fresh: int  # in how many sweeps sigma also gets a draw that is not relaxed


class Outcome(NamedTuple):
    """What the sweeps leave, by chain."""

    matching: np.ndarray
    rematched: np.ndarray
    squares: np.ndarray  # of the residuals


@_compiled
def _products(design: Design, held: np.ndarray, sums: np.ndarray) -> None:
    if len(design.sparse.usual):
        sparse_products(design.sparse, held, sums)
        return
    x = design.x
    sums[:] = 0.0
    for start in range(0, len(held), _TILE):
        outputs = held[start : start + _TILE]
        for i in range(len(x)):
            sums[i] += dot(x[i, start : start + _TILE], outputs)


@_compiled
def _add_line(design: Design, coefficients: np.ndarray, means: np.ndarray) -> None:
    if len(design.sparse.usual):
        add_sparse(design.sparse, coefficients, means)
        return
    x = design.x
    for start in range(0, len(means), _TILE):
        mean = means[start : start + _TILE]
        for i in range(0, len(x), 2):  # two columns at a time halve the stores
            j = min(i + 1, len(x) - 1)
            first = x[i, start : start + _TILE]
            second = x[j, start : start + _TILE]
            a = coefficients[i]
            b = coefficients[j] if j > i else 0.0
            for n in range(len(mean)):
                mean[n] += a * first[n] + b * second[n]


@_compiled
def _squares(held: np.ndarray, means: np.ndarray) -> float:
    total = 0.0
    for n in range(len(held)):
        total += (held[n] - means[n]) ** 2
    return total


@_compiled
def _relaxed(now: float, mean: float, relaxation: float, random: Generator) -> float:
    """Adler's step, which leaves Normal(mean, 1) invariant."""
    return mean + relaxation * (now - mean) + math.sqrt(1 - relaxation**2) * random.standard_normal()


@_compiled
def _draw_coefficients(
    coefficients: np.ndarray,
    along: np.ndarray,
    diagonal: np.ndarray,
    variance: float,
    relaxation: float,
    random: Generator,
) -> None:
    size = len(coefficients)
    for axis in range(size):
        share = diagonal[-2, axis]
        root = math.sqrt(share / variance + (1 - share))
        mean = (diagonal[-1, axis] + along[axis] / variance) / root
        along[axis] = _relaxed(0.0, mean, relaxation, random) / root
    drawn = along @ diagonal[:size]
    for i in range(size):
        coefficients[i] = drawn[i] + relaxation * coefficients[i]


@_compiled
def _summed_density(log_sigma: float, given: tuple) -> float:
    """That of log σ with the coefficients summed out. `along` holds the outputs' products with each axis."""
    design, along, rows, squares = given
    if log_sigma < math.log(_LEAST_SIGMA):
        return -np.inf
    weight = math.exp(-2 * log_sigma)
    total = log_prior(design.sigma_prior, log_sigma) - rows * log_sigma - weight * squares / 2
    for axis in range(len(along)):
        share = design.diagonal[-2, axis]
        precision = share * weight + (1 - share)
        total += ((design.diagonal[-1, axis] + weight * along[axis]) ** 2 / precision - math.log(precision)) / 2
    return total


@_compiled
def _draw_line(
    values: Values, chain: int, design: Design, held: np.ndarray, sums: np.ndarray, relaxation: float, random: Generator
) -> None:
    """The coefficients. If they are many for the rows, σ could hardly move given them, so it is drawn without them."""
    along = design.diagonal[: len(sums)] @ sums
    log_sigma = values.log_sigma[chain]
    if 2 * len(sums) > len(held) and len(design.sigma_prior) and log_sigma > math.log(_LEAST_SIGMA):
        given = (design, along, len(held), dot(held, held))
        log_sigma = slice_step(_summed_density, given, log_sigma, 6.0, random)
        values.log_sigma[chain] = log_sigma
        relaxation = 0.0  # the last coefficients do not go with this σ
    _draw_coefficients(values.coefficients[chain], along, design.diagonal, math.exp(2 * log_sigma), relaxation, random)


@_compiled
def _level_means(levels: LevelDesign, held: np.ndarray) -> np.ndarray:
    found = np.zeros(len(levels.sizes))
    for n in range(len(held)):
        found[u32(levels.level[n])] += levels.weights[n] * held[n]
    for j in range(len(found)):
        found[j] = found[j] / levels.sizes[j] if levels.sizes[j] else 0.0
    return found


@_compiled
def _draw_between_levels(
    coefficients: np.ndarray,
    sums: np.ndarray,
    levels: LevelDesign,
    level_means: np.ndarray,
    variance: float,
    spread: float,
    relaxation: float,
    random: Generator,
) -> None:
    """With the effects summed out, a level's mean output is Normal(centre · coefficients, σ² / size + τ²)."""
    size = len(coefficients)
    weights = np.empty(len(level_means))
    for j in range(len(weights)):
        weights[j] = levels.sizes[j] / (variance + levels.sizes[j] * spread**2)
    weighted = np.empty(len(weights))
    precision = np.empty((size, size))
    mean = np.empty(size)
    for i in range(size):
        for j in range(len(weights)):
            weighted[j] = weights[j] * levels.centres[i, j]
        mean[i] = levels.pull[i] + sums[i] / variance + dot(weighted, level_means)
        for k in range(i + 1):
            precision[i, k] = levels.precision[i, k] + levels.within[i, k] / variance + dot(weighted, levels.centres[k])
    root = cholesky(precision)
    solve_lower(root, mean)
    for i in range(size):
        now = 0.0
        for k in range(i, size):
            now += root[k, i] * coefficients[k]
        coefficients[i] = _relaxed(now, mean[i], relaxation, random)
    solve_upper(root, coefficients)


@_compiled
def _spread_density(log_spread: float, given: tuple) -> float:
    table, sizes, gaps, variance = given
    square = math.exp(2 * log_spread)
    total = 0.0
    for j in range(len(sizes)):
        whole = variance + sizes[j] * square
        total += math.log(whole) + sizes[j] * gaps[j] ** 2 / whole
    return log_prior(table, log_spread) - total / 2


@_compiled
def _draw_effects(
    values: Values,
    chain: int,
    levels: LevelDesign,
    level_means: np.ndarray,
    draws_spread: bool,
    means: np.ndarray,
    random: Generator,
) -> None:
    """τ with the effects summed out, and then the effects. Each level's part of the mean goes into `means`."""
    variance = math.exp(2 * values.log_sigma[chain])
    effects = values.effects[chain]
    gaps = level_means.copy()
    for i in range(len(levels.centres)):
        for j in range(len(gaps)):
            gaps[j] -= values.coefficients[chain, i] * levels.centres[i, j]
    if draws_spread:
        given = (levels.spread_prior, levels.sizes, gaps, variance)
        values.log_spread[chain] = slice_step(_spread_density, given, values.log_spread[chain], 4.0, random)
    prior = math.exp(-2 * values.log_spread[chain])
    heights = np.empty(len(gaps))
    for j in range(len(gaps)):
        seen = levels.sizes[j] / variance
        effects[j] = (seen * gaps[j] + math.sqrt(seen + prior) * random.standard_normal()) / (seen + prior)
        heights[j] = level_means[j] - gaps[j] + effects[j]
    for n in range(len(means)):
        means[n] = levels.weights[n] * heights[u32(levels.level[n])]


@_compiled
def sweep(
    values: Values,
    before: np.ndarray,
    design: Design,
    levels: LevelDesign | None,
    layout: Layout,
    pace: Pace,
    work: np.ndarray,
    outcome: Outcome,
    random: Generator,
) -> float:
    """Sweep each chain from its matching `before`. Gives the share of the relaxed steps of sigma that were refused.

    With no rounds of swaps, a matching may give one output to several inputs. `work` has three rows as long as the
    layout's values.
    """
    rows = len(layout.outputs)
    held = work[0, :rows]
    means = work[1, :rows]
    slope = work[2]
    holder = np.empty(len(slope), np.int32)
    sums = np.empty(len(design.x))
    stream = new_stream(random.integers(0, 2**62))
    level_means = np.empty(0)
    refused = 0
    for chain in range(len(before)):
        coefficients = values.coefficients[chain]
        for row in range(rows):
            place = u32(layout.places[np.uint64(before[chain, row])])
            holder[place] = row
            held[row] = layout.values[place]
        for number in range(pace.sweeps):
            later = pace.sweeps - 1 - number
            is_joint = number == 0 or not design.own_priors.size
            if number and pace.rounds:
                for position in range(rows):
                    held[u32(holder[position])] = layout.values[position]
            if pace.rounds or not number:
                for row in range(len(design.offset)):
                    held[row] -= design.offset[row]
                if is_joint:
                    _products(design, held, sums)
            variance = math.exp(2 * values.log_sigma[chain])
            if not is_joint:
                prior = design.own_priors
                draw_one_by_one(design.sparse, prior, coefficients, held, means, variance, pace.relaxation, random)
            elif levels is None:
                _draw_line(values, chain, design, held, sums, pace.relaxation, random)
                means[:] = 0.0
                _add_line(design, coefficients, means)
            else:
                if number == 0 or not levels.keep_their_outputs:
                    level_means = _level_means(levels, held)
                spread = math.exp(values.log_spread[chain])
                _draw_between_levels(coefficients, sums, levels, level_means, variance, spread, pace.relaxation, random)
                _draw_effects(values, chain, levels, level_means, later % _BETWEEN_SPREADS == 0, means, random)
                _add_line(design, coefficients, means)
            squares = _squares(held, means)
            if len(design.sigma_prior):
                fresh = number < pace.fresh
                values.log_sigma[chain], was_refused = next_log_sigma(
                    values.log_sigma[chain], squares, rows, design.sigma_prior, pace.relaxation, fresh, random
                )
                refused += was_refused
            if pace.rounds:
                for row in range(len(design.offset)):
                    means[row] += design.offset[row]
                sigma = math.exp(values.log_sigma[chain])
                weight = 1 / sigma**2
                for position in range(rows):
                    slope[position] = weight * means[u32(holder[position])]
                rounds = _ROUNDS if later else max(pace.rounds - _ROUNDS * number, _ROUNDS)
                noise = sigma / layout.spread if later else 0.0
                swap_positions(holder, slope, layout.values, layout.tiles, rounds, noise, stream)
                if not later:
                    squares = 0.0
                    for position in range(rows):
                        squares += (layout.values[position] - slope[position] / weight) ** 2
            outcome.squares[chain] = squares
        if pace.rounds:
            outcome.rematched[chain] = write_matching(holder, layout.outputs, before[chain], outcome.matching[chain])
    return refused / (len(before) * pace.sweeps)
