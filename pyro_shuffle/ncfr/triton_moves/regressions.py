"""The two wide regressions with their variances, and sigma. The loadings and the targets are torch's own."""

import triton
import triton.language as tl
from torch import Generator, Tensor
from triton.language import tensor as T

from pyro_shuffle.ncfr.moves import regressions
from pyro_shuffle.ncfr.moves.columns import Regression
from pyro_shuffle.ncfr.parameters import Parameters
from pyro_shuffle.ncfr.triton_moves.arrays import Sizes, kernel
from pyro_shuffle.ncfr.triton_moves.numerics import (
    POINTS,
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
from pyro_shuffle.ops.factors.arrays import DIRECT_VARIANCE, SLOPE_VARIANCE, Priors
from pyro_shuffle.ops.noise import normal


@triton.jit
def _log_evidence(coordinates: T, variances: T, mask: T) -> T:
    """For each of the lattice's points, from their `variances` (points, r + 1)."""
    terms = tl.log(variances) + (coordinates * coordinates)[None, :] / variances
    return -tl.sum(tl.where(mask[None, :], terms, 0.0), 1) / 2


@kernel(varying=["count", "most"])
def _draw_variance(
    variance: T,
    prior: T,
    targets: T,
    noise: T,
    counted: T,
    eigenvalues: T,
    uniforms: T,
    count: T,
    most: T,
    sizes: Sizes,
) -> None:
    """A program takes a chain's `count` targets, of the `most` that it could have, and sums those `counted`."""
    chain = program()
    j = tl.arange(0, sizes.RANK)
    current = tl.log(tl.load(variance + chain))
    points = lattice_points(current, tl.sqrt(2 / (real(most) * sizes.rank)), uniforms, chain, sizes.chains)
    priors = tl.exp(points)[:, None] * load_row(eigenvalues, 0, j, sizes.rank)[None, :]
    total = tl.zeros((POINTS,), tl.float64)
    for m in range(count):
        at = chain * count + m
        if tl.load(counted + at) > 0:
            coordinates = load_row(targets, at, j, sizes.rank + 1)
            total += _log_evidence(coordinates, priors + tl.load(noise + at), j < sizes.rank)
    drawn = lattice_choice(points, total + curve(prior, 0, points), current, uniforms, chain, sizes.chains)
    tl.debug_barrier()
    tl.store(variance + chain, tl.exp(drawn))


@kernel(varying=["count"])
def _shrink(variance: T, of_mean: T, targets: T, noise: T, eigenvalues: T, normals: T, count: T, sizes: Sizes) -> None:
    """Replace one target with a draw of its regression's coordinates."""
    at = program()
    j = tl.arange(0, sizes.RANK)
    size = sizes.rank + 1
    prior = tl.load(variance + at // count) * load_row(eigenvalues, 0, j, sizes.rank)
    prior = tl.where(j == sizes.rank, tl.load(of_mean) * sizes.rows, prior)
    spread = tl.load(noise + at)
    weight = prior / (prior + spread)
    drawn = weight * load_row(targets, at, j, size) + tl.sqrt(weight * spread) * load_row(normals, at, j, size)
    tl.debug_barrier()
    store_row(targets, at, j, size, drawn)


@kernel()
def _draw_sigma(sigma: T, priors: Priors, prior: T, coordinates: T, squares: T, uniforms: T, sizes: Sizes) -> None:
    """A program takes one output of one chain."""
    at = program()
    output = at % sizes.outputs
    count = sizes.chains * sizes.outputs
    j = tl.arange(0, sizes.RANK)
    size = sizes.rank + 1
    residuals = load_row(coordinates, at, j, size)
    spare_squares = tl.load(squares + at) - tl.sum(residuals * residuals, 0)
    spare_squares = tl.where(spare_squares > 0, spare_squares, 0.0)
    floor = tl.load(priors.floor + output)
    height = tl.load(sigma + at) - floor
    current = tl.log(tl.where(height < 1e-300, 1e-300, height))
    points = lattice_points(current, 1 / tl.sqrt(2 * real(sizes.rows)), uniforms, at, count)
    deviations = floor + tl.exp(points)
    noise = deviations * deviations
    total = _log_evidence(residuals, load_row(prior, at // sizes.outputs, j, size)[None, :] + noise[:, None], j < size)
    total += curve(priors.sigma, output, points) - (tl.log(noise) * (sizes.rows - size) + spare_squares / noise) / 2
    drawn = lattice_choice(points, total, current, uniforms, at, count)
    tl.debug_barrier()
    tl.store(sigma + at, floor + tl.exp(drawn))


def _draw_ridge(
    setting: Setting, params: Parameters, which: int, targets: Tensor, noise: Tensor, generator: Generator
) -> tuple[Tensor, Tensor]:
    """Update the variance `which`, and give the slopes and means. `targets` (B, M, r + 1) have `noise` (B, M)."""
    basis = setting.model.basis
    priors = setting.priors
    sizes = Sizes.of(setting.model, params)
    chains, count = noise.shape
    if which == SLOPE_VARIANCE:
        params.slope_variance = variance = params.slope_variance.contiguous()
        of_mean = priors.mean_variance
        counted = params.usage
        most = sizes.cap
    else:
        params.direct_variance = variance = params.direct_variance.contiguous()
        of_mean = priors.baseline_variance
        counted = noise  # which is never 0
        most = count
    uniforms = lattice_noise(variance, generator)
    prior = priors.scalars[which]
    _draw_variance[(chains,)](variance, prior, targets, noise, counted, basis.eigenvalues, uniforms, count, most, sizes)
    normals = normal(targets, generator)
    _shrink[(chains * count,)](variance, of_mean, targets, noise, basis.eigenvalues, normals, count, sizes)
    return basis.weights(targets, variance, generator)


def draw_slopes(
    setting: Setting, params: Parameters, means: Tensor, regression: Regression, generator: Generator
) -> None:
    targets = regressions.draw_factor_targets(setting.model, params, means, regression, generator)
    drawn = _draw_ridge(setting, params, SLOPE_VARIANCE, targets, params.factor_variance, generator)
    params.slopes, params.factor_mean = drawn


def draw_outputs(setting: Setting, params: Parameters, y: Tensor, generator: Generator) -> None:
    residuals = regressions.draw_loadings(setting.model, params, y, generator)
    coordinates = residuals.coordinates.contiguous()
    sigma = params.sigma = params.sigma.contiguous()
    uniforms = lattice_noise(sigma, generator)
    sizes = Sizes.of(setting.model, params)
    squares = residuals.squares.contiguous()
    _draw_sigma[(sigma.numel(),)](sigma, setting.priors, residuals.prior, coordinates, squares, uniforms, sizes)
    drawn = _draw_ridge(setting, params, DIRECT_VARIANCE, coordinates, sigma.square(), generator)
    params.direct, params.baseline = drawn
