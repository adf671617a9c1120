"""Draws of the weights and variances given the factors. Wide regressions are integrated out where that helps.

There are two wide regressions on the inputs: that of the factors, and the outputs' direct term. In the inputs' singular
basis, a target's coordinate j is Normal(θ_j, noise), and θ_j has the prior Normal(0, v_j) that `Basis.prior` gives.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Generator, Tensor
from torch.nn.functional import logsigmoid

from pyro_shuffle.ncfr.moves.columns import Regression
from pyro_shuffle.ncfr.parameters import Parameters
from pyro_shuffle.ncfr.reader import Reader
from pyro_shuffle.ncfr.standardised import summary
from pyro_shuffle.ops.lattice import lattice_draw
from pyro_shuffle.ops.noise import bulk_normal, gamma
from pyro_shuffle.ops.ridge import log_evidence, shrink

_SHARE_SPACING = 0.2  # the finest of the lattice for the log odds of `loading_share`


class _Sites(NamedTuple):
    """The names of a wide regression's sites."""

    slopes: str
    variance: str
    mean: str


_FACTORS = _Sites("slopes", "slope_variance", "factor_mean")
_DIRECT = _Sites("direct", "direct_variance", "baseline")


def _if_updated(model: Reader, name: str, value: Tensor) -> Tensor:
    return value if name in model.updated else torch.zeros_like(value)


def _prior(model: Reader, params: Parameters, sites: _Sites) -> Tensor:
    """The variances v. They are 0 for a part that this kernel does not update."""
    variance = _if_updated(model, sites.slopes, getattr(params, sites.variance))
    return model.basis.prior(variance, model.mean_variance(sites.mean))


def direct_prior(model: Reader, params: Parameters) -> Tensor:
    return _prior(model, params, _DIRECT)


def _regression(model: Reader, params: Parameters, sites: _Sites) -> Regression:
    """The prior of `slopes @ x + mean`. A part that this kernel does not update stays as it is, in the offset."""
    basis = model.basis
    slopes = getattr(params, sites.slopes)
    mean = getattr(params, sites.mean)
    offset = None
    if sites.slopes not in model.updated and model.has(sites.slopes):
        offset = slopes @ model.x.mT
    if sites.mean not in model.updated:
        offset = mean[..., None] + (model.x.new_zeros(model.num_rows) if offset is None else offset)
    augmented = None
    if basis.augmented is not None:
        coordinates = basis.coordinates(_if_updated(model, sites.slopes, slopes), _if_updated(model, sites.mean, mean))
        augmented = coordinates @ basis.augmented.mT
    return Regression(basis, _prior(model, params, sites), offset, augmented)


def factor_regression(model: Reader, params: Parameters) -> Regression:
    return _regression(model, params, _FACTORS)


def _draw_ridge(
    model: Reader, params: Parameters, sites: _Sites, coordinates: Tensor, noise: Tensor, generator: Generator
) -> None:
    """Draw a regression's sites, given its targets' `coordinates` (B, M, r + 1), whose variances are `noise`.

    The slopes' variance comes first, with them integrated out: coordinate j is then Normal(0, v_j + noise).
    """
    basis = model.basis
    if sites.slopes in model.updated and sites.variance in model.updated:
        squares = coordinates[..., :-1].square()
        counted = params.usage > 0 if sites is _FACTORS else 1  # empty slots are integrated out too

        def log_density(log_variance: Tensor) -> Tensor:
            evidence = log_evidence(squares, log_variance.exp()[..., None, None] * basis.eigenvalues + noise)
            return (evidence * counted).sum(-1) + model.log_prior(sites.variance, log_variance)

        # A spacing that followed the slots in this sweep would depend on the number of factors.
        targets = model.slots if sites is _FACTORS else squares.shape[1]
        finest = (2 / max(targets * squares.shape[2], 1)) ** 0.5
        log_variance = lattice_draw(log_density, getattr(params, sites.variance).log(), finest, generator)
        setattr(params, sites.variance, log_variance.exp())
    drawn = shrink(coordinates, _prior(model, params, sites), noise, generator)
    slopes, mean = basis.weights(drawn, getattr(params, sites.variance), generator)
    if sites.slopes in model.updated:
        setattr(params, sites.slopes, slopes)
    if sites.mean in model.updated:
        setattr(params, sites.mean, mean)


def draw_variance(model: Reader, name: str, count: Tensor | int, squares: Tensor, generator: Generator) -> Tensor:
    """`InverseGamma(a + count / 2, b + squares / 2)`, for a site whose prior is InverseGamma(a, b)."""
    prior = model.priors[name]
    shape = prior.concentration.reshape(-1)[0].double()
    rate = prior.rate.reshape(-1)[0].double()
    return rate.add(squares, alpha=0.5) / gamma(shape.add(count, alpha=0.5).expand_as(squares), generator)


def draw_slopes(model: Reader, params: Parameters, means: Tensor, regression: Regression, generator: Generator) -> None:
    """The factors' variances, slopes and means. Those of empty slots are left to `refresh_empty`."""
    coordinates = draw_factor_targets(model, params, means, regression, generator)
    _draw_ridge(model, params, _FACTORS, coordinates, params.factor_variance[..., None], generator)


def draw_factor_targets(
    model: Reader, params: Parameters, means: Tensor, regression: Regression, generator: Generator
) -> Tensor:
    """Draw the factors' variances, and give the coordinates (B, W, r + 1) of their regression's targets."""
    on = params.factors.sign().abs_()
    if "factor_variance" in model.updated:
        # ψ_k, from the deviations z_nk − μ_nk of the rows that use the factor.
        counts = on.sum(2)
        squares = torch.linalg.vector_norm((params.factors - means).mul_(on), dim=2).square()
        if model.is_shared("factor_variance"):
            counts = counts.sum(1, keepdim=True)
            squares = squares.sum(1, keepdim=True)
        drawn = draw_variance(model, "factor_variance", counts, squares, generator)
        params.factor_variance = drawn.expand_as(params.usage).contiguous()
    # The other rows get an imputed z_nk ~ Normal(μ_nk, ψ_k), so that every factor shares one design.
    noise = params.factor_variance[..., None]
    imputed = means.addcmul(noise.sqrt(), bulk_normal(means, generator))
    targets = imputed.lerp_(params.factors, on)
    if regression.offset is not None:
        targets = targets - regression.offset
    return model.basis.project(targets, regression.draw_augmented(noise, generator))


class Residuals(NamedTuple):
    """The outputs less the factors' part, which are the targets of the direct term."""

    coordinates: Tensor  # (B, q, r + 1)
    squares: Tensor  # (B, q): their sum over the rows
    spare: int  # their dimensions outside the basis
    prior: Tensor  # (B, 1, r + 1): the direct term's variances v


def draw_outputs(model: Reader, params: Parameters, y: Tensor, generator: Generator) -> None:
    """The loadings and sigma with the direct term integrated out, and then that term. `y` is complete."""
    residuals = draw_loadings(model, params, y, generator)
    if "sigma" in model.updated:
        _draw_sigma(model, params, residuals, generator)
    _draw_ridge(model, params, _DIRECT, residuals.coordinates, params.sigma.square()[..., None], generator)


def draw_loadings(model: Reader, params: Parameters, y: Tensor, generator: Generator) -> Residuals:
    """With their variances and their share, and the direct term integrated out."""
    regression = _regression(model, params, _DIRECT)
    basis = regression.basis
    augmented = regression.draw_augmented(params.sigma.square()[..., None], generator)  # those rows use no factor
    if regression.offset is not None:
        y = y - regression.offset
    y_coordinates, y_squares = model.summary if y is model.fixed_y else summary(basis, y, augmented)
    factor_coordinates = basis.project(params.factors)
    gram = params.factors @ params.factors.mT
    cross = (params.factors @ (y[0] if len(y) == 1 else y).mT).mT

    if "loadings" in model.updated:
        variances = params.loading_prior.draw_variances(params.loadings, generator)
        _draw_normal(params, variances, regression.prior, gram, cross, factor_coordinates, y_coordinates, generator)
        if "loading_variance" in model.updated:
            squares = (params.loadings.square() / variances).sum(2) * params.loading_variance
            params.loading_variance = draw_variance(model, "loading_variance", y.shape[1], squares, generator)
    if "loading_share" in model.updated:
        _draw_loading_share(model, params, generator)

    loadings = params.loadings.mT
    coordinates = y_coordinates.baddbmm(loadings, factor_coordinates, alpha=-1)
    squares = y_squares + (cross.baddbmm(loadings, gram, beta=-2) * loadings).sum(2)
    # There are as many augmented rows as the basis has vectors.
    spare = model.num_rows - y_coordinates.shape[2] if augmented is None else model.num_rows
    return Residuals(coordinates, squares, spare, regression.prior)


def _draw_loading_share(model: Reader, params: Parameters, generator: Generator) -> None:
    """Given the loadings of the slots in use. The empty ones are integrated out, so they must be refreshed next."""
    used = params.usage > 0

    def log_density(log_odds: Tensor) -> Tensor:
        prior = params.loading_prior._replace(share=log_odds.sigmoid()[..., None])
        total = (prior.log_prob(params.loadings).sum(-1) * used).sum(-1, keepdim=True)
        return total + model.log_prior("loading_share", logsigmoid(log_odds)) + logsigmoid(-log_odds)

    params.loading_share = lattice_draw(log_density, params.loading_share.logit(), _SHARE_SPACING, generator).sigmoid()


def _draw_normal(
    params: Parameters,
    variances: Tensor,
    prior: Tensor,
    gram: Tensor,
    cross: Tensor,
    factor_coordinates: Tensor,
    y_coordinates: Tensor,
    generator: Generator,
) -> None:
    """Each output's loadings are Normal(P⁻¹ h, P⁻¹), given `gram = Z Zᵀ` and `cross = Z y` for the factors Z (W, N).

    The direct term absorbs the share `A = diag(v / (v + σ²))` of each coordinate in the basis V, so that

        P = (Z Zᵀ − Z V A Vᵀ Zᵀ) / σ² + diag(1 / variances),    h = (Z y − Z V A Vᵀ y) / σ²
    """
    noise = params.sigma.square()[..., None]
    absorbed = prior / (prior + noise)  # (B, q, r + 1)
    information = (cross - (absorbed * y_coordinates) @ factor_coordinates.mT) / noise
    root = loadings_root(gram, factor_coordinates, absorbed, noise, variances.mT)
    whitened = torch.linalg.solve_triangular(root, information[..., None], upper=False)
    drawn = torch.linalg.solve_triangular(root.mT, whitened + bulk_normal(whitened, generator), upper=True)
    params.loadings = drawn[..., 0].mT.contiguous()


def loadings_root(gram: Tensor, coordinates: Tensor, absorbed: Tensor, noise: Tensor, variances: Tensor) -> Tensor:
    """(B, q, W, W): the Cholesky factor of that P, from the factors' `coordinates` and the `variances` (B, q, W)."""
    products = (coordinates[:, :, None] * coordinates[:, None]).flatten(1, 2)
    precision = ((gram.flatten(1)[:, None] - absorbed @ products.mT) / noise).unflatten(2, gram.shape[1:])
    precision.diagonal(0, 2, 3).add_(1 / variances)
    return torch.linalg.cholesky_ex(precision).L


def _draw_sigma(model: Reader, params: Parameters, residuals: Residuals, generator: Generator) -> None:
    """The residuals' coordinate j is Normal(0, v_j + σ²), and their `spare` other dimensions are Normal(0, σ²).

    The draws can press against a floor, so they move by the logarithm of their height above it.
    """
    coordinates, total_squares, spare, prior = residuals
    shared = model.is_shared("sigma")
    floor = model.floor("sigma")
    squares = coordinates.square()
    spare_squares = (total_squares - squares.sum(2)).clamp(min=0)

    def log_density(log_height: Tensor) -> Tensor:
        sigma = floor + log_height.exp()
        noise = (sigma / model.y_unit).square()
        total = log_evidence(squares, prior + noise[..., None])
        total = total - (spare * noise.log() + spare_squares / noise) / 2
        if shared:
            total = total.sum(-1, keepdim=True)
        # `log_prior` is that of log σ, and d log σ / d log height = height / σ.
        return total + model.log_prior("sigma", sigma.log()) + log_height - sigma.log()

    sigma = params.sigma * model.y_unit
    cells = model.num_rows
    if shared:
        cells *= sigma.shape[1]
        sigma = sigma[:, :1]
    log_height = (sigma - floor).clamp(min=1e-300).log()
    log_height = lattice_draw(log_density, log_height, (2 * cells) ** -0.5, generator)
    params.sigma = (floor + log_height.exp()) / model.y_unit
