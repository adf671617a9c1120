"""The proposal to add a whole factor, or to remove one."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Generator, Tensor
from triton.language import tensor as T

from pyro_shuffle.ncfr.moves import births
from pyro_shuffle.ncfr.triton_moves.arrays import Fields, Sizes, block, kernel
from pyro_shuffle.ncfr.triton_moves.numerics import (
    argmax,
    complement,
    gumbel,
    inside,
    load_row,
    log1p,
    log_aimed,
    log_used,
    logsumexp,
    program,
    real,
    softplus,
    store_row,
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

_RARE = tl.constexpr(births.RARE)
_LOG_TWO = tl.constexpr(math.log(2))
_LINES = tl.constexpr(4)  # outputs that a program takes at once


class _Noise(NamedTuple):
    coins: Tensor  # (3, B), uniform like the next four
    dying: Tensor  # (B, W)
    companions: Tensor  # (B, W)
    rates: Tensor  # (2, B)
    aims: Tensor  # (B, S)
    around: Tensor  # (B, q), standard Normal like the rest
    along: Tensor  # (B,)
    emptied: Tensor  # (B, q)


class _Aims(NamedTuple):
    """The S rows at whose residuals a birth may aim."""

    number: int
    stride: int
    NUMBER: tl.constexpr
    rows: Tensor  # (B, S), of integers
    regressors: Tensor  # (B, W + d + 1, S): the factors and the inputs there, as `_AimedLoadings` takes them


@triton.jit
def _gather(state: Fields, aims: _Aims, x: T, offset: T, first: T, second: T, sizes: Sizes) -> None:
    chain = program()
    each = tl.arange(0, aims.NUMBER)
    n = (each * aims.stride + (offset * sizes.rows).to(tl.int64)) % sizes.rows
    store_row(aims.rows, chain, each, aims.number, n)
    top = chain * (sizes.slots + sizes.inputs + 1)
    at = chain * sizes.slots + first
    means = tl.zeros((aims.NUMBER,), tl.float64) + tl.load(state.factor_mean + at)
    column = x + n
    for j in range(sizes.inputs + 1):
        inputs = tl.load(column)
        means += inputs * tl.load(state.slopes + at * sizes.inputs + j, j < sizes.inputs, 0.0)
        store_row(aims.regressors, top + sizes.slots + j, each, aims.number, inputs)
        column += sizes.rows
    for k in range(sizes.slots):
        values = tl.load(state.factors + (chain * sizes.slots + k) * sizes.rows + n)
        values = tl.where(first == k, tl.load(state.usage + at) * means, tl.where(second == k, 0.0, values))
        store_row(aims.regressors, top + k, each, aims.number, values)


@kernel(warps=8)
def _choose(
    state: Fields, pair: Pair, priors: Priors, noise: _Noise, first_users: T, aims: _Aims, x: T, sizes: Sizes
) -> None:
    """All but the loadings. It leaves a birth's log ratio, or −∞ if the move is not possible."""
    chain = program()
    lanes = tl.arange(0, sizes.CAP)
    rates = load_row(state.usage, chain, lanes, sizes.slots)
    count = count_factors(state, sizes)
    birth = tl.load(noise.coins + chain) < 0.5
    death_weights = tl.where(rates > 0, 1 / (rates * sizes.rows + _RARE), 0.0)
    scores = tl.log(death_weights) + gumbel(load_row(noise.dying, chain, lanes, sizes.slots))
    slot = tl.minimum(tl.where(birth, count, argmax(scores, lanes, sizes.slots)), sizes.slots - 1)
    other_weights = tl.where(lanes == slot, 0.0, death_weights)
    scores = load_row(noise.companions, chain, lanes, sizes.slots) + (other_weights > 0).to(tl.float64)
    first, second = take_slots(state, pair, argmax(scores, lanes, sizes.slots), slot, sizes)

    rows_before = tl.minimum(tl.load(first_users + chain), sizes.rows - 1)
    log_rest = log1p(-tl.load(noise.rates + sizes.chains + chain)) / (tl.load(priors.concentration) + rows_before)
    usage, loadings, slopes, mean = load_slot(state, second, sizes)
    usage = tl.where(birth, inside(complement(log_rest)), usage)
    offer(state, pair, 2, load_slot(state, first, sizes), sizes)
    offer(state, pair, 3, (tl.where(birth, usage, 0.0), loadings, slopes, mean), sizes)

    expected_factors = tl.load(state.alpha + chain) * tl.load(priors.harmonic)
    death_chance = 1 / (1 + tl.sum(other_weights, 0) * (usage * sizes.rows + _RARE))
    log_ratio = tl.log(expected_factors * death_chance) - log_used(usage, sizes.rows)
    larger_count = count + birth.to(tl.int32)
    possible = (larger_count > 0) & (larger_count <= sizes.cap)
    tl.store(pair.log_ratio + chain, tl.where(possible, log_ratio, -math.inf))
    _gather(state, aims, x, tl.load(noise.coins + 2 * sizes.chains), first, second, sizes)


@triton.jit
def _residuals(residuals: T, aims: _Aims, i: T, sizes: Sizes) -> T:
    each = tl.arange(0, aims.NUMBER)
    places = (program() * sizes.outputs + i)[:, None] * aims.number + each[None, :]
    return tl.load(residuals + places, (i < sizes.outputs)[:, None] & (each < aims.number)[None, :], 0.0)


@kernel(warps=8)
def _aim(state: Fields, pair: Pair, noise: _Noise, aims: _Aims, residuals: T, whitened: T, sizes: Sizes) -> None:
    """The loadings, and the rest of the ratio. `residuals` (B, q, S) are over sigma, and `whitened` (B, q) is room."""
    chain = program()
    each = tl.arange(0, aims.NUMBER)
    i = tl.arange(0, sizes.OUTPUTS)
    lengths = tl.zeros((aims.NUMBER,), tl.float64)
    for line in range(0, sizes.outputs, _LINES):
        part = _residuals(residuals, aims, line + tl.arange(0, _LINES), sizes)
        lengths += tl.sum(part * part, 0)
    log_weights = 2 * tl.log(lengths + 1e-9)
    log_weights -= logsumexp(log_weights, each < aims.number)
    row = argmax(log_weights + gumbel(load_row(noise.aims, chain, each, aims.number)), each, aims.number)
    aim = tl.load(residuals + (chain * sizes.outputs + i) * aims.number + row, i < sizes.outputs, 0.0)

    birth = tl.load(noise.coins + chain) < 0.5
    is_aimed = birth & (tl.load(noise.coins + sizes.chains + chain) < 0.5)
    sigma = load_sigma(state, sizes)
    drawn = (load_row(noise.around, chain, i, sizes.outputs) + tl.load(noise.along + chain) * aim) * sigma
    loadings = tl.where(is_aimed, drawn, load_row(pair.loadings, 4 * chain + 1, i, sizes.outputs))
    store_row(whitened, chain, i, sizes.outputs, loadings / sigma)
    log_ratio = tl.load(pair.log_ratio + chain)
    possible = log_ratio > -math.inf
    tl.debug_barrier()

    dots = tl.zeros((aims.NUMBER,), tl.float64)
    for line in range(0, sizes.outputs, _LINES):
        some = line + tl.arange(0, _LINES)
        part = _residuals(residuals, aims, some, sizes)
        dots += tl.sum(load_row(whitened, chain, some, sizes.outputs)[:, None] * part, 0)
    densities = log_aimed(tl.sum(loadings * loadings / (sigma * sigma), 0), sizes.outputs, dots, lengths, real(1))
    variance = tl.load(state.loading_variance + chain * sizes.slots + tl.load(pair.slots + 2 * chain + 1))
    log_prior = tl.sum(tl.log(sigma) - loadings * loadings / (2 * variance), 0) - tl.log(variance) * sizes.outputs / 2
    log_ratio += _LOG_TWO - softplus(logsumexp(log_weights + densities, each < aims.number) - log_prior)

    loadings = tl.where(birth, loadings, tl.sqrt(variance) * load_row(noise.emptied, chain, i, sizes.outputs))
    store_row(pair.loadings, 4 * chain + 3, i, sizes.outputs, loadings)
    store_row(pair.weighted, 4 * chain + 3, i, sizes.outputs, loadings / (sigma * sigma))
    tl.store(pair.log_ratio + chain, tl.where(possible, tl.where(birth, log_ratio, -log_ratio), -math.inf))


def birth_or_death(moves: PairMoves, generator: Generator) -> Tensor:
    setting = moves.setting
    state = moves.state
    pair = moves.pair
    sizes = moves.sizes
    like = moves.y
    chains = sizes.chains
    stride = triton.cdiv(sizes.rows, births.AIMS)
    number = triton.cdiv(sizes.rows, stride)
    shapes = ((3, chains), (chains, sizes.slots), (chains, sizes.slots), (2, chains), (chains, number))
    uniforms = [uniform(like, generator, *shape) for shape in shapes]
    noise = _Noise(*uniforms, *(normal(like, generator, chains, count) for count in (sizes.outputs, 1, sizes.outputs)))
    rows = like.new_empty(chains, number, dtype=torch.long)
    regressors = like.new_empty(chains, sizes.slots + sizes.inputs + 1, number)
    aims = _Aims(number, stride, block(number), rows, regressors)
    first_users = torch.searchsorted(setting.first_users, noise.rates[0], right=True)
    _choose[(chains,)](state, pair, setting.priors, noise, first_users, aims, setting.x, sizes)

    residuals = moves.y.expand(chains, -1, -1).gather(2, rows[:, None].expand(-1, sizes.outputs, -1))
    residuals.baddbmm_(torch.cat([state.loadings.mT, moves.direct], 2), regressors, alpha=-1)
    residuals.div_(state.sigma[..., None])
    if moves.observed is not None:
        residuals.mul_(moves.observed.gather(1, rows)[:, None])
    _aim[(chains,)](state, pair, noise, aims, residuals, torch.empty_like(state.sigma), sizes)
    return moves.accept_or_reject(generator)
