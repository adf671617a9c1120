"""The proposal to split a factor in two, or to merge two into one."""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Generator, Tensor
from triton.language import tensor as T

from pyro_shuffle.ncfr.moves import splits
from pyro_shuffle.ncfr.triton_moves.arrays import Fields, Sizes, kernel
from pyro_shuffle.ncfr.triton_moves.numerics import (
    argmax,
    at_lane,
    complement,
    gumbel,
    inside,
    load_row,
    log1p,
    log_aimed,
    logsumexp,
    program,
    real,
)
from pyro_shuffle.ncfr.triton_moves.two_factors import (
    Pair,
    PairMoves,
    count_factors,
    load_sigma,
    load_slot,
    offer,
    take_slots,
)
from pyro_shuffle.ops.factors.arrays import Priors
from pyro_shuffle.ops.noise import normal, uniform

_WIDTHS = tl.constexpr(splits.WIDTHS)
_LOG_WIDTHS = tl.constexpr(math.log(splits.WIDTHS))
_LOG_NARROWING = tl.constexpr(math.log(10) * splits.NARROWEST / (splits.WIDTHS - 1))  # from one width to the next
_LIKENESS = tl.constexpr(splits.LIKENESS)


class _Noise(NamedTuple):
    """For a proposal of n weights."""

    widths: Tensor  # (B, 4), uniform
    around: Tensor  # (B, n), standard Normal like the rest
    along: Tensor  # (B,)
    emptied: Tensor  # (B, n)


@triton.jit
def _direction(state: Fields, loadings: T, sizes: Sizes) -> T:
    whitened = loadings / load_sigma(state, sizes)
    length = tl.sqrt(tl.sum(whitened * whitened, 0))
    return whitened / tl.where(length < 1e-12, 1e-12, length)


@triton.jit
def _log_partner_chances(state: Fields, loadings: T, partners: T, sizes: Sizes) -> T:
    """log r for each slot, if the last factor has these `loadings` and the first `partners` slots come before it."""
    lanes = tl.arange(0, sizes.CAP)
    direction = _direction(state, loadings, sizes)
    scores = tl.full((sizes.CAP,), -math.inf, tl.float64)
    for k in range(partners):
        other = load_row(state.loadings, program() * sizes.slots + k, tl.arange(0, sizes.OUTPUTS), sizes.outputs)
        cosine = tl.sum(direction * _direction(state, other, sizes), 0)
        scores = tl.where(lanes == k, cosine * cosine * _LIKENESS, scores)
    return scores - logsumexp(scores, lanes < partners)


@triton.jit
def _propose_weights(aim: T, old: T, variance: T, split: T, noise: _Noise, lanes: T, size: T) -> tuple:
    """The fields of `_Weights`, of which the first is only the second slot's."""
    chain = program()
    each = tl.arange(0, _WIDTHS)
    widths = tl.exp(each.to(tl.float64) * _LOG_NARROWING) * tl.sqrt(variance)
    width = at_lane(widths, each, argmax(load_row(noise.widths, chain, each, _WIDTHS), each, _WIDTHS))
    drawn = width * load_row(noise.around, chain, lanes, size) + tl.load(noise.along + chain) * aim
    second = tl.where(split, drawn, old)
    squares = tl.sum(second * second, 0)
    densities = log_aimed(squares, size, tl.sum(aim * second, 0), tl.sum(aim * aim, 0), widths * widths)
    log_proposal = logsumexp(densities, each < _WIDTHS) - _LOG_WIDTHS
    log_prior = -(squares / variance + tl.log(variance) * size) / 2
    emptied = tl.sqrt(variance) * load_row(noise.emptied, chain, lanes, size)
    return tl.where(split, drawn, emptied), second, log_prior - log_proposal


@triton.jit
def _log_intensity(state: Fields, priors: Priors, usage: T) -> T:
    concentration = tl.load(priors.concentration)
    return tl.log(tl.load(state.alpha + program()) * concentration / usage) + (concentration - 1) * log1p(-usage)


@kernel()
def _propose(
    state: Fields, pair: Pair, priors: Priors, coins: T, picks: T, of_loadings: _Noise, of_slopes: _Noise, sizes: Sizes
) -> None:
    chain = program()
    lanes = tl.arange(0, sizes.CAP)
    count = count_factors(state, sizes)
    split = tl.load(coins + chain) < 0.5
    larger_count = count + split.to(tl.int32)
    partners = tl.maximum(larger_count - 1, 1)
    last = tl.minimum(tl.maximum(larger_count - 1, 0), sizes.slots - 1)
    first = (tl.load(coins + sizes.chains + chain) * count).to(tl.int32)
    if not split:
        log_chances = _log_partner_chances(state, load_slot(state, last, sizes)[1], partners, sizes)
        first = argmax(log_chances + gumbel(load_row(picks, chain, lanes, sizes.slots)), lanes, sizes.slots)
    first_slot, second_slot = take_slots(state, pair, first, last, sizes)
    first_usage, first_loadings, first_slopes, first_mean = load_slot(state, first_slot, sizes)
    usage, loadings, slopes, mean = load_slot(state, second_slot, sizes)

    total = -log1p(-first_usage) - log1p(-usage)
    share = tl.load(coins + 2 * sizes.chains + chain)
    one_rate = complement(-total)
    first_rate = tl.where(split, inside(complement(-total * share)), first_usage)
    second_rate = tl.where(split, inside(complement(-total * (1 - share))), usage)
    log_ratio = _log_intensity(state, priors, first_rate) + _log_intensity(state, priors, second_rate)
    log_ratio += tl.log(total) - _log_intensity(state, priors, one_rate)

    variance = tl.load(state.loading_variance + chain * sizes.slots + second_slot)
    i = tl.arange(0, sizes.OUTPUTS)
    new_loadings = _propose_weights(first_loadings, loadings, variance, split, of_loadings, i, sizes.outputs)
    variance = tl.load(state.slope_variance + chain)
    j = tl.arange(0, sizes.INPUTS)
    new_slopes = _propose_weights(first_slopes, slopes, variance, split, of_slopes, j, sizes.inputs)
    log_ratio += new_loadings[2] + new_slopes[2]
    log_ratio += at_lane(_log_partner_chances(state, new_loadings[1], partners, sizes), lanes, first)
    log_ratio += tl.log(real(larger_count - 1) / larger_count)

    first_usage = tl.where(split, first_rate, inside(one_rate))
    offer(state, pair, 2, (first_usage, first_loadings, first_slopes, first_mean), sizes)
    offer(state, pair, 3, (tl.where(split, second_rate, 0.0), new_loadings[0], new_slopes[0], mean), sizes)
    possible = (larger_count > 1) & (larger_count <= sizes.cap)
    tl.store(pair.log_ratio + chain, tl.where(possible, tl.where(split, log_ratio, -log_ratio), -math.inf))


def split_or_merge(moves: PairMoves, generator: Generator) -> Tensor:
    sizes = moves.sizes
    chains = sizes.chains
    like = moves.y

    def noise(size: int) -> _Noise:
        widths = uniform(like, generator, chains, splits.WIDTHS)
        return _Noise(widths, *(normal(like, generator, chains, count) for count in (size, 1, size)))

    coins = uniform(like, generator, 3, chains)
    picks = uniform(like, generator, chains, sizes.slots)
    priors = moves.setting.priors
    _propose[(chains,)](moves.state, moves.pair, priors, coins, picks, noise(sizes.outputs), noise(sizes.inputs), sizes)
    return moves.accept_or_reject(generator)
