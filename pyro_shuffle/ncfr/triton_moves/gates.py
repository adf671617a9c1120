"""The gates' update. A program takes one slot of one chain."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Generator, Tensor
from triton.language import tensor as T

from pyro_shuffle.ncfr.moves.gates import INTERCEPT_PRECISION, LEAPFROG_STEPS, SMALLEST_LEAPFROG, SMALLEST_STRETCH
from pyro_shuffle.ncfr.parameters import Parameters
from pyro_shuffle.ncfr.triton_moves.arrays import Fields, Sizes, kernel
from pyro_shuffle.ncfr.triton_moves.numerics import (
    accepted,
    at_lane,
    gate_gain,
    gate_intercept,
    inside,
    lattice_choice,
    lattice_noise,
    lattice_points,
    load_odds,
    load_row,
    log1p,
    log_used,
    program,
    real,
    sigmoid,
    store_odds,
    store_row,
    tile_rows,
)
from pyro_shuffle.ncfr.triton_moves.setting import Setting
from pyro_shuffle.ops.factors.arrays import Priors
from pyro_shuffle.ops.noise import normal, uniform

_LOG_SMALLEST_LEAPFROG = tl.constexpr(math.log(SMALLEST_LEAPFROG))
_LOG_SMALLEST_STRETCH = tl.constexpr(math.log(SMALLEST_STRETCH))
_INTERCEPT_PRECISION = tl.constexpr(INTERCEPT_PRECISION)


class _Gates(NamedTuple):
    eigenvalues: Tensor  # (r,)
    statistics: Tensor  # (B, W, r + 1), like the next four. The last is the number of users.
    point: Tensor
    proposal: Tensor
    rounded: Tensor  # the proposal in float32
    momentum: Tensor
    log_variance: Tensor  # (B, W), like the rest
    proposed_log_variance: Tensor
    log_density: Tensor
    log_ratio: Tensor  # of the proposal, but for its density


@triton.jit
def _eigenvalues(gates: _Gates, j: T, sizes: Sizes) -> T:
    return tl.load(gates.eigenvalues + j, j < sizes.rank, 1.0)


@triton.jit
def _scales(gates: _Gates, log_variance: T, j: T, sizes: Sizes) -> T:
    prior = tl.exp(log_variance) * _eigenvalues(gates, j, sizes)
    steepness = tl.sum(tl.where(j < sizes.rank, prior, 0.0), 0) / sizes.rows
    users = tl.load(gates.statistics + program() * (sizes.rank + 1) + sizes.rank)
    rate = (users + 1) / (sizes.rows + 2)
    curvature = rate * (1 - rate) / tl.sqrt(1 + steepness * 0.4)
    return 1 / tl.sqrt(tl.where(j < sizes.rank, 1 / prior + curvature, curvature * sizes.rows + _INTERCEPT_PRECISION))


@triton.jit
def _log_prior(state: Fields, gates: _Gates, priors: Priors, point: T, log_variance: T, sizes: Sizes) -> T:
    """For one `log_variance`, or for a vector of them."""
    j = tl.arange(0, sizes.RANK)
    squares = tl.sum(tl.where(j < sizes.rank, point * point / _eigenvalues(gates, j, sizes), 0.0), 0)
    variance = tl.exp(log_variance)
    gain = gate_gain(variance, sizes.inputs)
    usage = sigmoid(at_lane(point, j, sizes.rank) / gain)
    total = log_used(usage, sizes.rows) + tl.load(priors.concentration) * log1p(-usage) - tl.log(gain)
    log_median = tl.log(tl.load(state.gate_median + program() // sizes.slots))
    deviation = (log_variance - log_median) / tl.load(priors.gate_spread)
    total -= (log_variance * sizes.rank + squares / variance + deviation * deviation) / 2
    return tl.where(usage == inside(usage), total, -math.inf)


@triton.jit
def _propose(gates: _Gates, point: T, log_variance: T, log_ratio: T, sizes: Sizes) -> None:
    at = program()
    j = tl.arange(0, sizes.RANK)
    store_row(gates.proposal, at, j, sizes.rank + 1, point)
    store_row(gates.rounded, at, j, sizes.rank + 1, point.to(tl.float32))
    tl.store(gates.proposed_log_variance + at, log_variance)
    tl.store(gates.log_ratio + at, log_ratio)


@kernel()
def _start(state: Fields, gates: _Gates, coordinates: T, sizes: Sizes) -> None:
    """The point is proposed to itself, which is how it gets its density."""
    at = program()
    j = tl.arange(0, sizes.RANK)
    usage = tl.load(state.usage + at)
    variance = tl.load(state.gate_variance + at)
    intercept = tl.where(usage > 0, gate_intercept(usage, variance, sizes.inputs), 0.0)
    point = tl.where(j == sizes.rank, intercept, load_row(coordinates, at, j, sizes.rank + 1))
    store_row(gates.point, at, j, sizes.rank + 1, point)
    tl.store(gates.log_variance + at, tl.log(variance))
    tl.store(gates.log_density + at, real(-math.inf))
    _propose(gates, point, tl.log(variance), real(0), sizes)


@kernel()
def _sum_odds(log_odds: T, sums: T, sizes: Sizes) -> None:
    n = tile_rows(tl.program_id(1))
    store_odds(sums, program(), sizes.tiles, load_row(log_odds, program(), n, sizes.rows), n < sizes.rows)


@kernel()
def _accept(state: Fields, gates: _Gates, priors: Priors, sums: T, uniforms: T, moved: T, sizes: Sizes) -> None:
    at = program()
    j = tl.arange(0, sizes.RANK)
    point = load_row(gates.proposal, at, j, sizes.rank + 1)
    log_variance = tl.load(gates.proposed_log_variance + at)
    log_none, log_any = load_odds(sums, at, sizes)
    proposed = tl.sum(point * load_row(gates.statistics, at, j, sizes.rank + 1), 0) + log_none - log_any
    proposed += _log_prior(state, gates, priors, point, log_variance, sizes)
    log_ratio = tl.load(gates.log_ratio + at) + proposed - tl.load(gates.log_density + at)
    accept = (tl.load(state.usage + at) > 0) & accepted(log_ratio, tl.load(uniforms + at))
    tl.debug_barrier()
    tl.store(moved + at, accept.to(tl.float64))
    if accept:
        store_row(gates.point, at, j, sizes.rank + 1, point)
        tl.store(gates.log_variance + at, log_variance)
        tl.store(gates.log_density + at, proposed)


@kernel(varying=["leap", "leaps"])
def _leap(gates: _Gates, expected: T, uniforms: T, normals: T, leap: T, leaps: T, sizes: Sizes) -> None:
    """A kick and then a drift. `expected` (B, W, r + 1) are the statistics that the proposal expects, in float32."""
    at = program()
    j = tl.arange(0, sizes.RANK)
    size = sizes.rank + 1
    log_variance = tl.load(gates.log_variance + at)
    step = 2 * tl.exp(tl.load(uniforms + at) * _LOG_SMALLEST_LEAPFROG - tl.log(real(size)) / 4)
    steps = step * _scales(gates, log_variance, j, sizes)
    point = load_row(gates.proposal, at, j, size)
    score = load_row(gates.statistics, at, j, size) - load_row(expected, at, j, size).to(tl.float64)
    prior_precision = tl.where(j < sizes.rank, 1 / (tl.exp(log_variance) * _eigenvalues(gates, j, sizes)), 0.0)
    impulse = steps * (score - prior_precision * point)
    first_momentum = load_row(normals, at, j, size)
    momentum = first_momentum
    if leap > 0:
        momentum = load_row(gates.momentum, at, j, size)
    momentum += tl.where((leap == 0) | (leap == leaps), impulse / 2, impulse)
    point = tl.where(leap == leaps, point, point + steps * momentum)
    kinetic_energy_lost = tl.sum(first_momentum * first_momentum - momentum * momentum, 0) / 2
    tl.debug_barrier()
    store_row(gates.momentum, at, j, size, momentum)
    _propose(gates, point, log_variance, kinetic_energy_lost, sizes)


@kernel(varying=["whole"])
def _stretch(gates: _Gates, normals: T, uniforms: T, whole: T, sizes: Sizes) -> None:
    at = program()
    j = tl.arange(0, sizes.RANK)
    log_variance = tl.load(gates.log_variance + at)
    step = 2 * tl.load(normals + at) * tl.exp(tl.load(uniforms + at) * _LOG_SMALLEST_STRETCH)
    ratios = _scales(gates, log_variance + step, j, sizes) / _scales(gates, log_variance, j, sizes)
    multipliers = tl.where(whole != 0, tl.exp(step / 2), tl.where(j < sizes.rank, ratios, 1.0))
    log_jacobian = tl.sum(tl.where(j <= sizes.rank, tl.log(multipliers), 0.0), 0)
    point = load_row(gates.point, at, j, sizes.rank + 1)
    _propose(gates, point * multipliers, log_variance + step, log_jacobian, sizes)


@kernel()
def _finish(state: Fields, gates: _Gates, priors: Priors, noise: T, sizes: Sizes) -> None:
    """Draw the variance given the point, and write it and the rate."""
    at = program()
    j = tl.arange(0, sizes.RANK)
    count = sizes.chains * sizes.slots
    used = tl.load(state.usage + at) > 0
    point = load_row(gates.point, at, j, sizes.rank + 1)
    current = tl.load(gates.log_variance + at)
    points = lattice_points(current, tl.sqrt(2 / real(sizes.rank)), noise, at, count)
    drawn = lattice_choice(points, _log_prior(state, gates, priors, point, points, sizes), current, noise, at, count)
    variance = tl.exp(tl.where(used, drawn, current))
    usage = sigmoid(at_lane(point, j, sizes.rank) / gate_gain(variance, sizes.inputs))
    tl.debug_barrier()
    tl.store(state.gate_variance + at, variance)
    tl.store(state.usage + at, tl.where(used, usage, 0.0))


def draw_gates(setting: Setting, params: Parameters, generator: Generator) -> Tensor:
    """Update the rates, the gates and their variances. Gives the share of the factors whose gates moved."""
    basis = setting.model.basis
    sizes = Sizes.of(setting.model, params)
    state = Fields.of(params)
    usage = params.usage
    grid = (usage.numel(),)
    statistics = (params.factors != 0).double() @ setting.design
    point, proposal, momentum = (torch.empty_like(statistics) for _ in range(3))
    rounded = torch.empty_like(statistics, dtype=torch.float32)
    scalars = (torch.empty_like(usage) for _ in range(4))
    work = _Gates(basis.eigenvalues, statistics, point, proposal, rounded, momentum, *scalars)
    sums = usage.new_empty(*usage.shape, 2, sizes.tiles)

    def accept(uniforms: Tensor) -> Tensor:
        moved = torch.empty_like(usage)
        _sum_odds[usage.numel(), sizes.tiles](proposal @ setting.design.T, sums, sizes)
        _accept[grid](state, work, setting.priors, sums, uniforms, moved, sizes)
        return moved

    _start[grid](state, work, basis.coordinates(params.gate_slopes, usage), sizes)
    accept(usage)  # any number in place of a uniform draw accepts a ratio that is infinite

    uniforms = uniform(usage, generator)
    normals = normal(point, generator)
    for leap in range(LEAPFROG_STEPS + 1):
        expected = (rounded @ setting.rounded.T).sigmoid_() @ setting.rounded
        _leap[grid](work, expected, uniforms, normals, leap, LEAPFROG_STEPS, sizes)
    moved = accept(uniform(usage, generator))

    for whole in (1, 0):
        _stretch[grid](work, normal(usage, generator), uniform(usage, generator), whole, sizes)
        accept(uniform(usage, generator))
    _finish[grid](state, work, setting.priors, lattice_noise(usage, generator), sizes)
    params.gate_slopes, _ = basis.weights(point, params.gate_variance, generator)
    return moved.sum(1) / usage.count_nonzero(1).clamp(min=1)
