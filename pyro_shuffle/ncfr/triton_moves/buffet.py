"""The buffet's α, the median of the gates' variances, and what the empty slots hold."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Generator, Tensor
from triton.language import tensor as T

from pyro_shuffle.ncfr.moves.gates import MEDIAN_SPACING
from pyro_shuffle.ncfr.parameters import Parameters
from pyro_shuffle.ncfr.triton_moves.arrays import Fields, Sizes, kernel
from pyro_shuffle.ncfr.triton_moves.numerics import (
    curve,
    lattice_choice,
    lattice_noise,
    lattice_points,
    load_row,
    program,
    real,
    store_row,
)
from pyro_shuffle.ncfr.triton_moves.setting import Setting
from pyro_shuffle.ops.factors.arrays import GATE_MEDIAN, Priors
from pyro_shuffle.ops.noise import gamma, normal

_GATE_MEDIAN = tl.constexpr(GATE_MEDIAN)
_MEDIAN_SPACING = tl.constexpr(MEDIAN_SPACING)


@kernel()
def _draw_parameters(state: Fields, priors: Priors, gammas: T, uniforms: T, sizes: Sizes) -> None:
    """A program takes one chain. A site that is not drawn has None for its noise."""
    chain = program()
    if gammas is not None:
        alpha = tl.load(gammas + chain) / (tl.load(priors.alpha_rate) + tl.load(priors.harmonic))
        tl.store(state.alpha + chain, tl.where(alpha < 1e-30, 1e-30, alpha))
    if uniforms is not None:
        lanes = tl.arange(0, sizes.CAP)
        used = load_row(state.usage, chain, lanes, sizes.slots) > 0
        log_variances = tl.log(load_row(state.gate_variance, chain, lanes, sizes.slots))
        current = tl.log(tl.load(state.gate_median + chain))
        points = lattice_points(current, real(_MEDIAN_SPACING), uniforms, chain, sizes.chains)
        deviations = (log_variances[None, :] - points[:, None]) / tl.load(priors.gate_spread)
        squares = tl.sum(tl.where(used[None, :], deviations * deviations, 0.0), 1)
        total = curve(priors.scalars, _GATE_MEDIAN, points) - squares / 2
        drawn = lattice_choice(points, total, current, uniforms, chain, sizes.chains)
        tl.debug_barrier()
        tl.store(state.gate_median + chain, tl.exp(drawn))


def draw_parameters(setting: Setting, params: Parameters, generator: Generator) -> None:
    priors = setting.priors
    state = Fields.of(params)
    gammas = None
    if "alpha" in setting.model.updated:
        gammas = gamma(priors.alpha_shape + params.usage.count_nonzero(1), generator)
    uniforms = lattice_noise(params.alpha, generator) if params.gated else None
    sizes = Sizes.of(setting.model, params)
    _draw_parameters[(sizes.chains,)](state, priors, gammas, uniforms, sizes)


class _Noise(NamedTuple):
    """For each field: gamma draws of rate 1 for the first two, and standard Normal ones for the rest."""

    factor_variance: Tensor
    loading_variance: Tensor
    gate_variance: Tensor | None
    factor_mean: Tensor
    loadings: Tensor
    slopes: Tensor
    gate_slopes: Tensor | None


@triton.jit
def _store_weights(weights: T, normals: T, variance: T, lanes: T, size: T) -> None:
    store_row(weights, program(), lanes, size, tl.sqrt(variance) * load_row(normals, program(), lanes, size))


@kernel()
def _refresh(state: Fields, priors: Priors, noise: _Noise, sizes: Sizes) -> None:
    """A program takes one slot of one chain."""
    at = program()
    chain = at // sizes.slots
    j = tl.arange(0, sizes.INPUTS)
    if tl.load(state.usage + at) == 0:
        tl.store(state.factor_variance + at, tl.load(priors.factor_rate) / tl.load(noise.factor_variance + at))
        tl.store(state.factor_mean + at, tl.sqrt(tl.load(priors.mean_variance)) * tl.load(noise.factor_mean + at))
        _store_weights(state.slopes, noise.slopes, tl.load(state.slope_variance + chain), j, sizes.inputs)
        variance = tl.load(priors.loading_rate) / tl.load(noise.loading_variance + at)
        tl.store(state.loading_variance + at, variance)
        _store_weights(state.loadings, noise.loadings, variance, tl.arange(0, sizes.OUTPUTS), sizes.outputs)
        if noise.gate_slopes is not None:
            ratio = tl.exp(tl.load(priors.gate_spread) * tl.load(noise.gate_variance + at))
            variance = tl.load(state.gate_median + chain) * ratio
            tl.store(state.gate_variance + at, variance)
            _store_weights(state.gate_slopes, noise.gate_slopes, variance, j, sizes.inputs)


def refresh_empty(setting: Setting, params: Parameters, generator: Generator) -> None:
    priors = setting.priors
    state = Fields.of(params)
    usage = state.usage
    noise = _Noise(
        factor_variance=gamma(torch.as_tensor(priors.factor_shape).expand_as(usage), generator),
        loading_variance=gamma(torch.as_tensor(priors.loading_shape).expand_as(usage), generator),
        gate_variance=normal(usage, generator) if params.gated else None,
        factor_mean=normal(usage, generator),
        loadings=normal(state.loadings, generator),
        slopes=normal(state.slopes, generator),
        gate_slopes=normal(state.gate_slopes, generator) if params.gated else None,
    )
    _refresh[(usage.numel(),)](state, priors, noise, Sizes.of(setting.model, params))
