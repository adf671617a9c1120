"""Draws of the weights and variances given the factors. Wide regressions are integrated out where that helps."""

from __future__ import annotations

import torch
from torch import Generator, Tensor

from pyro_shuffle.ncfr.moves.columns import Regression
from pyro_shuffle.ncfr.parameters import Parameters
from pyro_shuffle.ncfr.reader import Reader, summary
from pyro_shuffle.ops.buffet import harmonic, log_intensity
from pyro_shuffle.ops.lattice import lattice_draw
from pyro_shuffle.ops.noise import bulk_normal, gamma, normal, uniform
from pyro_shuffle.ops.ridge import log_evidence, shrink


def _regression(model: Reader, at: Parameters, slopes: str, variance: Tensor, mean: str) -> Regression:
    """The prior of `slopes @ x + mean`. A part that is not an own site stays as it is, in the offset."""
    basis, offset, ghosts = model.basis, None, None
    if slopes not in model.own and model.has(slopes):
        offset = getattr(at, slopes) @ model.x.mT
    if mean not in model.own:
        offset = getattr(at, mean)[..., None] + (model.x.new_zeros(model.rows) if offset is None else offset)
    if basis.ghosts is not None:
        ghosts = basis.coordinates(*(getattr(at, name) * (name in model.own) for name in (slopes, mean)))
        ghosts = ghosts @ basis.ghosts.mT
    return Regression(basis, basis.prior(variance * (slopes in model.own), model.mean_variance(mean)), offset, ghosts)


def factor_regression(model: Reader, at: Parameters) -> Regression:
    return _regression(model, at, "slopes", at.slope_variance, "factor_mean")


def _draw_ridge(
    model: Reader, at: Parameters, names: tuple[str, str, str], seen: Tensor, noise: Tensor, generator: Generator
) -> None:
    """Draw slopes, their variance and means, given coordinates `seen` (B, M, r + 1) with variances `noise`."""
    (slopes, variance, mean), basis = names, model.basis
    if slopes in model.own and variance in model.own:
        squares = seen[..., :-1].square()
        counted = (at.usage > 0) if slopes == "slopes" else 1

        def log_density(logs: Tensor) -> Tensor:
            evidence = log_evidence(squares, logs.exp()[..., None, None] * basis.energy + noise)
            return (evidence * counted).sum(-1) + model.log_prior(variance, logs)

        fine = (2 / max(squares[0].numel(), 1)) ** 0.5
        setattr(at, variance, lattice_draw(log_density, getattr(at, variance).log(), fine, generator).exp())
    prior = basis.prior(getattr(at, variance) * (slopes in model.own), model.mean_variance(mean))
    drawn = basis.weights(shrink(seen, prior, noise, generator), getattr(at, variance), generator)
    for name, value in zip((slopes, mean), drawn, strict=True):
        if name in model.own:
            setattr(at, name, value)


def draw_slopes(model: Reader, at: Parameters, means: Tensor, regression: Regression, generator: Generator) -> None:
    """The factors' variances, slopes and means. Those of empty slots are left to `refresh_empty`."""
    on = at.factors.sign().abs_()
    if "factor_variance" in model.own:
        counts, squares = on.sum(2), torch.linalg.vector_norm((at.factors - means).mul_(on), dim=2).square()
        if model.is_shared("factor_variance"):
            counts, squares = counts.sum(1, keepdim=True), squares.sum(1, keepdim=True)
        at.factor_variance = _variance(model, "factor_variance", counts, squares, generator).expand_as(at.usage).clone()
    noise, offset = at.factor_variance[..., None], regression.offset
    values = bulk_normal(means, generator).mul_(noise.sqrt()).add_(means).lerp_(at.factors, on)
    seen = model.basis.project(values if offset is None else values - offset, regression.draw_ghosts(noise, generator))
    _draw_ridge(model, at, ("slopes", "slope_variance", "factor_mean"), seen, noise, generator)


def draw_outputs(model: Reader, at: Parameters, y: Tensor, generator: Generator) -> None:
    """The loadings and sigma with the direct term integrated out, and then that term. `y` is complete."""
    basis, prior, offset, _ = regression = _regression(model, at, "direct", at.direct_variance, "baseline")
    ghosts = regression.draw_ghosts(at.sigma.square()[..., None], generator)  # they use no factor
    y = y if offset is None else y - offset
    seen, energy = model.summary if y is model.fixed_y else summary(basis, y, ghosts)
    factors, own = basis.project(at.factors), at.factors @ at.factors.mT
    cross = (at.factors @ (y[0] if len(y) == 1 else y).mT).mT
    if "loadings" in model.own:
        noise = at.sigma.square()[..., None]
        absorbed = prior / (prior + noise)  # (B, q, r + 1): the share of each coordinate that the direct term takes
        products = (factors[:, :, None] * factors[:, None]).flatten(1, 2)
        gram = own.flatten(1)[:, None] - absorbed @ products.mT
        precision = (gram / noise).unflatten(2, (factors.shape[1],) * 2)
        precision.diagonal(0, 2, 3).add_(1 / at.loading_variance[:, None])
        pull = (cross - (absorbed * seen) @ factors.mT) / noise
        root = torch.linalg.cholesky_ex(precision).L
        white = torch.linalg.solve_triangular(root, pull[..., None], upper=False)
        drawn = torch.linalg.solve_triangular(root.mT, white + bulk_normal(white, generator), upper=True)
        at.loadings = drawn[..., 0].mT.contiguous()
        if "loading_variance" in model.own:
            squares = at.loadings.square().sum(2)
            at.loading_variance = _variance(model, "loading_variance", y.shape[1], squares, generator)
    seen = seen - at.loadings.mT @ factors
    if "sigma" in model.own:
        squares, shared = seen.square(), model.is_shared("sigma")
        rest = energy + ((at.loadings.mT @ own - 2 * cross) * at.loadings.mT).sum(2) - squares.sum(2)
        rest, spare = rest.clamp(min=0), model.rows - seen.shape[2] * (ghosts is None)

        def log_density(logs: Tensor) -> Tensor:
            sigma = floor + logs.exp()
            noise = (sigma / model.y_unit).square()
            total = log_evidence(squares, prior + noise[..., None])
            total = total - (spare * noise.log() + rest / noise) / 2
            total = total.sum(-1, keepdim=True) if shared else total
            return total + model.log_prior("sigma", sigma.log()) + logs - sigma.log()

        # The draws can press against a floor, so move by the logarithm of their height above it.
        floor = getattr(model.priors["sigma"].support, "lower_bound", 0.0)
        logs = ((at.sigma * model.y_unit)[:, : 1 if shared else None] - floor).clamp(min=1e-300).log()
        fine = (2 * model.rows * (y.shape[1] if shared else 1)) ** -0.5
        at.sigma = (floor + lattice_draw(log_density, logs, fine, generator).exp()) / model.y_unit
    _draw_ridge(model, at, ("direct", "direct_variance", "baseline"), seen, at.sigma.square()[..., None], generator)


def _variance(model: Reader, name: str, count: Tensor | int, squares: Tensor, generator: Generator) -> Tensor:
    prior = model.priors[name]
    shape, rate = (value.reshape(-1)[0].double() for value in (prior.concentration, prior.rate))
    return (rate + squares / 2) / gamma((shape + count * 0.5).expand_as(squares), generator)


def rescale(model: Reader, at: Parameters, generator: Generator) -> None:
    """Multiply each factor by a number and divide its loadings by it, which the likelihood does not feel."""
    needed = {"loadings", "loading_variance", "slopes", "factor_mean", "factor_variance"}
    if not needed <= model.own or model.is_shared("factor_variance"):
        return
    size = at.slopes.square().sum(2) / at.slope_variance[:, None]
    size = size + at.factor_mean.square() / model.mean_variance("factor_mean")
    (z_shape, z_rate), (q_shape, q_rate) = (
        (model.priors[name].concentration[0], model.priors[name].rate[0])
        for name in ("factor_variance", "loading_variance")
    )

    def log_density(logs: Tensor) -> Tensor:
        square, power = (2 * logs).exp(), at.slopes.shape[2] + 1 + 2 * (q_shape - z_shape)
        return power * logs - square * (size / 2 + q_rate / at.loading_variance) - z_rate / at.factor_variance / square

    gain = lattice_draw(log_density, torch.zeros_like(size), (2 * at.slopes.shape[2] + 8) ** -0.5, generator).exp()
    at.factors, at.slopes, at.loadings = (
        at.factors * gain[..., None],
        at.slopes * gain[..., None],
        at.loadings / gain[..., None],
    )
    at.factor_mean = at.factor_mean * gain
    at.factor_variance, at.loading_variance = at.factor_variance * gain**2, at.loading_variance / gain**2


def draw_buffet(model: Reader, at: Parameters, generator: Generator) -> None:
    """The buffet's two parameters, given its features' rates."""
    used, rows = at.usage > 0, model.rows
    if "alpha" in model.own:
        prior = model.priors["alpha"]
        shape = prior.concentration + used.sum(1).double()
        at.alpha = (gamma(shape, generator) / (prior.rate + harmonic(rows, at.concentration))).clamp(min=1e-30)
    if "concentration" in model.own:
        usage = torch.where(used, at.usage, 0.5)

        def log_density(logs: Tensor) -> Tensor:
            rates = (used * log_intensity(usage, at.alpha[:, None], logs.exp()[..., None])).sum(-1)
            return rates - at.alpha * harmonic(rows, logs.exp()) + model.log_prior("concentration", logs)

        at.concentration = lattice_draw(log_density, at.concentration.log(), 0.2, generator).exp()


def refresh_empty(model: Reader, at: Parameters, generator: Generator) -> None:
    """Draw the own sites of the empty slots from their priors, ready for births."""
    empty = at.usage == 0

    def refresh(name: str, drawn: Tensor) -> None:
        setattr(at, name, torch.where(empty.view(*empty.shape, *(1,) * (drawn.dim() - 2)), drawn, getattr(at, name)))

    for name, weights in (("factor_variance", None), ("loading_variance", "loadings")):
        if name in model.own and not model.is_shared(name) and (weights is None or weights in model.own):
            refresh(name, _variance(model, name, 0, torch.zeros_like(at.usage), generator))
    if "gate_variance" in model.own:
        refresh("gate_variance", at.gate_median[:, None] * (model.gate_spread * normal(at.usage, generator)).exp())
    if "factor_mean" in model.own:
        refresh("factor_mean", model.mean_variance("factor_mean") ** 0.5 * normal(at.usage, generator))
    variances = {"loadings": at.loading_variance, "slopes": at.slope_variance[:, None], "gate_slopes": at.gate_variance}
    for name, variance in variances.items():
        if name in model.own:
            refresh(name, variance.sqrt()[..., None] * bulk_normal(getattr(at, name), generator))


def shuffle_slots(at: Parameters, generator: Generator) -> Tensor:
    """(B, slots): each chain's factors in random order, and then its empty slots in random order."""
    return (uniform(at.usage, generator) + (at.usage == 0)).argsort(1)
