"""The arithmetic that several kernels share. Triton's interpreter lacks CUDA's `log1p` and `expm1`."""

import math

import triton
import triton.language as tl
from torch import Generator, Tensor
from triton.language import tensor as T

from pyro_shuffle.ncfr.triton_moves.arrays import TILE, Sizes
from pyro_shuffle.ops import buffet, lattice
from pyro_shuffle.ops.noise import uniform

_LOGISTIC_NORMAL = tl.constexpr(buffet.LOGISTIC_NORMAL)
_LOWEST_USAGE = tl.constexpr(buffet.LOWEST_USAGE)
_HIGHEST_USAGE = tl.constexpr(buffet.HIGHEST_USAGE)
_NEGLIGIBLE = tl.constexpr(buffet.NEGLIGIBLE)
POINTS = tl.constexpr(lattice.POINTS)


@triton.jit
def program() -> T:
    """This program's place on the grid's first axis, wide enough for any offset."""
    return tl.program_id(0).to(tl.int64)


@triton.jit
def tile_rows(tile: T) -> T:
    return tile * TILE + tl.arange(0, TILE)


@triton.jit
def real(number: T) -> T:
    return tl.zeros((), tl.float64) + number


@triton.jit
def load_row(table: T, row: T, lanes: T, size: T) -> T:
    """A row of `size` numbers, with 0 in the `lanes` beyond them."""
    return tl.load(table + row * size + lanes, lanes < size, 0.0)


@triton.jit
def store_row(table: T, row: T, lanes: T, size: T, values: T) -> None:
    tl.store(table + row * size + lanes, values, lanes < size)


@triton.jit
def at_lane(values: T, lanes: T, index: T) -> T:
    return tl.sum(tl.where(lanes == index, values, 0.0), 0)


@triton.jit
def argmax(values: T, lanes: T, size: T) -> T:
    """Among the first `size` lanes. It is one of those even if the values are NaN."""
    values = tl.where(lanes < size, values, -math.inf)
    return tl.min(tl.where(values == tl.max(values, 0), tl.minimum(lanes, size - 1), size - 1), 0)


@triton.jit
def gumbel(uniforms: T) -> T:
    return -tl.log(-tl.log(tl.where(uniforms < 1e-30, 1e-30, uniforms)))


@triton.jit
def accepted(log_ratio: T, uniform: T) -> T:
    return tl.log(uniform) < log_ratio


@triton.jit
def log1p(x: T) -> T:
    """Kahan's, in which the rounding of 1 + x cancels."""
    rounded = 1 + x
    return tl.where(rounded == 1, x, tl.log(rounded) * (x / (rounded - 1)))


@triton.jit
def complement(x: T) -> T:
    """`1 − exp(x)` for x ≤ 0, likewise."""
    rounded = tl.exp(x)
    return tl.where(rounded == 1, -x, (1 - rounded) * tl.where(x < -1, 1.0, x / tl.log(rounded)))


@triton.jit
def softplus(x: T) -> T:
    return tl.where(x > 0, x, 0.0) + log1p(tl.exp(-tl.abs(x)))


@triton.jit
def sigmoid(x: T) -> T:
    return 1 / (1 + tl.exp(-x))


@triton.jit
def logaddexp(first: T, second: T) -> T:
    top = tl.where(first > second, first, second)
    return tl.where(top == -math.inf, top, top + log1p(tl.exp(-tl.abs(first - second))))


@triton.jit
def logsumexp(values: T, mask: T) -> T:
    values = tl.where(mask, values, -math.inf)
    top = tl.max(values, 0)
    top = tl.where(top == -math.inf, 0.0, top)
    return top + tl.log(tl.sum(tl.exp(values - top), 0))


@triton.jit
def log_aimed(squares: T, size: T, dots: T, lengths: T, variance: T) -> T:
    """That of `moves/proposals.py`, for `size` values with this sum of `squares`, and a width of √variance."""
    squares = (squares - dots * dots / (variance + lengths)) / variance
    return -(squares + size * tl.log(variance) + log1p(lengths / variance)) / 2


# The buffet, as in `ops/buffet.py`


@triton.jit
def inside(usage: T) -> T:
    return tl.where(usage < _LOWEST_USAGE, _LOWEST_USAGE, tl.where(usage > _HIGHEST_USAGE, _HIGHEST_USAGE, usage))


@triton.jit
def log_used(usage: T, rows: T) -> T:
    return tl.log(complement(rows * log1p(-usage)))


@triton.jit
def gate_gain(variance: T, inputs: T) -> T:
    return tl.sqrt(1 + variance * inputs * _LOGISTIC_NORMAL)


@triton.jit
def gate_intercept(usage: T, variance: T, inputs: T) -> T:
    return tl.log(usage / (1 - usage)) * gate_gain(variance, inputs)


@triton.jit
def log_any(log_none: T, log_total_odds: T) -> T:
    return tl.where(log_none < -_NEGLIGIBLE, tl.log(complement(log_none)), log_total_odds)


@triton.jit
def store_odds(sums: T, at: T, tiles: T, log_odds: T, mask: T) -> None:
    """This program's tile's part of the arguments of `log_any`, into row `at` of `sums` (..., 2, tiles)."""
    place = sums + 2 * at * tiles + tl.program_id(1)
    tl.store(place, -tl.sum(tl.where(mask, softplus(log_odds), 0.0), 0))
    tl.store(place + tiles, logsumexp(log_odds, mask))


@triton.jit
def load_odds(sums: T, at: T, sizes: Sizes) -> tuple:
    """The log probabilities that no row is on, and that some row is, from all those parts."""
    tiles = tl.arange(0, sizes.TILES)
    log_none = tl.sum(load_row(sums, 2 * at, tiles, sizes.tiles), 0)
    log_total_odds = logsumexp(load_row(sums, 2 * at + 1, tiles, sizes.tiles), tiles < sizes.tiles)
    return log_none, log_any(log_none, log_total_odds)


# The two halves of `lattice_draw`, for scalar number `at` of `count`


def lattice_noise(like: Tensor, generator: Generator) -> Tensor:
    return uniform(like, generator, 2 + lattice.POINTS, like.numel())


@triton.jit
def lattice_points(current: T, finest: T, noise: T, at: T, count: T) -> T:
    coarseness = tl.load(noise + at)
    place = tl.floor(tl.load(noise + count + at) * POINTS)
    spacing = tl.exp(tl.log(tl.where(finest < 0.5, finest, 0.5)) * (1 - coarseness * coarseness))
    return current + (tl.arange(0, POINTS) - place) * spacing


@triton.jit
def lattice_choice(points: T, log_densities: T, current: T, noise: T, at: T, count: T) -> T:
    lanes = tl.arange(0, POINTS)
    scores = tl.where(log_densities == log_densities, log_densities, -math.inf)
    scores += gumbel(tl.load(noise + (2 + lanes) * count + at))
    return tl.where(tl.max(scores, 0) > -math.inf, at_lane(points, lanes, argmax(scores, lanes, POINTS)), current)


@triton.jit
def curve(curves: T, row: T, u: T) -> T:
    """A log density from `Priors`."""
    coefficients = curves + 3 * row
    return tl.load(coefficients) * u + tl.load(coefficients + 1) * u * u + tl.load(coefficients + 2) * tl.exp(u)
