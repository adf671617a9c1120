"""The move along each factor's scale."""

import torch
import triton.language as tl
from torch import Generator
from triton.language import tensor as T

from pyro_shuffle.ncfr.parameters import Parameters
from pyro_shuffle.ncfr.triton_moves.arrays import Fields, Sizes, kernel
from pyro_shuffle.ncfr.triton_moves.numerics import (
    lattice_choice,
    lattice_noise,
    lattice_points,
    load_row,
    program,
    real,
    store_row,
)
from pyro_shuffle.ncfr.triton_moves.setting import Setting
from pyro_shuffle.ops.factors.arrays import Priors


@kernel()
def _rescale(state: Fields, priors: Priors, uniforms: T, scales: T, sizes: Sizes) -> None:
    """A program takes one slot of one chain, but for its values."""
    at = program()
    count = sizes.chains * sizes.slots
    i = tl.arange(0, sizes.OUTPUTS)
    j = tl.arange(0, sizes.INPUTS)
    loadings = load_row(state.loadings, at, i, sizes.outputs)
    slopes = load_row(state.slopes, at, j, sizes.inputs)
    mean = tl.load(state.factor_mean + at)
    factor_variance = tl.load(state.factor_variance + at)
    loading_variance = tl.load(state.loading_variance + at)

    squares = tl.sum(slopes * slopes, 0) / tl.load(state.slope_variance + at // sizes.slots)
    squares += mean * mean / tl.load(priors.mean_variance)
    power = 2 * (tl.load(priors.loading_shape) - tl.load(priors.factor_shape)) + sizes.inputs + 1
    against_growth = squares / 2 + tl.load(priors.loading_rate) / loading_variance
    against_shrinkage = tl.load(priors.factor_rate) / factor_variance
    points = lattice_points(real(0), 1 / tl.sqrt(2 * real(sizes.inputs) + 8), uniforms, at, count)
    log_densities = power * points - tl.exp(2 * points) * against_growth - against_shrinkage / tl.exp(2 * points)
    scale = tl.exp(lattice_choice(points, log_densities, real(0), uniforms, at, count))

    tl.debug_barrier()
    tl.store(scales + at, scale)
    store_row(state.loadings, at, i, sizes.outputs, loadings / scale)
    store_row(state.slopes, at, j, sizes.inputs, slopes * scale)
    tl.store(state.factor_mean + at, mean * scale)
    tl.store(state.factor_variance + at, factor_variance * scale * scale)
    tl.store(state.loading_variance + at, loading_variance / (scale * scale))


def rescale(setting: Setting, params: Parameters, generator: Generator) -> None:
    state = Fields.of(params)
    scales = torch.empty_like(state.usage)
    sizes = Sizes.of(setting.model, params)
    _rescale[(scales.numel(),)](state, setting.priors, lattice_noise(scales, generator), scales, sizes)
    params.factors.mul_(scales[..., None])
