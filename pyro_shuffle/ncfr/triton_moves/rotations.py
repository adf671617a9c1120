"""The proposal to rotate or shear two factors."""

import math

import triton
import triton.language as tl
from torch import Generator, Tensor
from triton.language import tensor as T

from pyro_shuffle.ncfr.moves.rotations import SMALLEST_SCALE
from pyro_shuffle.ncfr.triton_moves.arrays import Fields, Sizes, kernel
from pyro_shuffle.ncfr.triton_moves.numerics import program
from pyro_shuffle.ncfr.triton_moves.two_factors import Pair, PairMoves, count_factors, load_slot, offer, take_slots
from pyro_shuffle.ops.factors.arrays import Priors
from pyro_shuffle.ops.noise import normal, uniform

_LOG_SMALLEST_SCALE = tl.constexpr(math.log(SMALLEST_SCALE))


@triton.jit
def _log_prior(state: Fields, priors: Priors, slot: T, weights: tl.tuple, sizes: Sizes) -> T:
    """Without the terms that a rotation leaves as they are."""
    _usage, loadings, slopes, mean = weights
    squares = tl.sum(loadings * loadings, 0) / tl.load(state.loading_variance + program() * sizes.slots + slot)
    squares += tl.sum(slopes * slopes, 0) / tl.load(state.slope_variance + program())
    return -(squares + mean * mean / tl.load(priors.mean_variance)) / 2


@triton.jit
def _turn(state: Fields, pair: Pair, priors: Priors, k: T, slots: tl.tuple, row: tl.tuple, sizes: Sizes) -> T:
    """Offer new slot k, and give its log prior ratio.

    `row` has M's diagonal, and this slot's share of the other's regression and of the other's loadings.
    """
    diagonal, of_regression, of_loadings = row
    old = load_slot(state, slots[0], sizes)
    usage, loadings, slopes, mean = old
    _usage, other_loadings, other_slopes, other_mean = load_slot(state, slots[1], sizes)
    loadings = diagonal * loadings + of_loadings * other_loadings
    slopes = diagonal * slopes + of_regression * other_slopes
    new = (usage, loadings, slopes, diagonal * mean + of_regression * other_mean)
    offer(state, pair, 2 + k, new, sizes)
    return _log_prior(state, priors, slots[0], new, sizes) - _log_prior(state, priors, slots[0], old, sizes)


@kernel()
def _propose(state: Fields, pair: Pair, priors: Priors, coins: T, normals: T, sizes: Sizes) -> None:
    chain = program()
    count = count_factors(state, sizes)
    first = (tl.load(coins + chain) * count).to(tl.int32)
    second = (first + 1 + (tl.load(coins + sizes.chains + chain) * (count - 1)).to(tl.int32)) % tl.maximum(count, 1)
    first, second = take_slots(state, pair, first, second, sizes)

    angle = tl.load(normals + chain) * tl.exp(tl.load(coins + 2 * sizes.chains + chain) * _LOG_SMALLEST_SCALE)
    rotation = tl.load(coins + 3 * sizes.chains + chain) < 0.5
    diagonal = tl.where(rotation, tl.cos(angle), 1.0)
    upper = tl.where(rotation, tl.sin(angle), angle)
    lower = tl.where(rotation, -upper, 0.0)
    log_ratio = _turn(state, pair, priors, 0, (first, second), (diagonal, upper, -lower), sizes)
    log_ratio += _turn(state, pair, priors, 1, (second, first), (diagonal, lower, -upper), sizes)
    tl.store(pair.log_ratio + chain, tl.where(count > 1, log_ratio, -math.inf))


def rotate(moves: PairMoves, generator: Generator) -> Tensor:
    chains = moves.sizes.chains
    coins = uniform(moves.y, generator, 4, chains)
    normals = normal(moves.y, generator, chains)
    _propose[(chains,)](moves.state, moves.pair, moves.setting.priors, coins, normals, moves.sizes)
    return moves.accept_or_reject(generator)
