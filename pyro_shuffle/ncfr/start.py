"""First factors. The sampler turns factors only slowly, so warm-up takes them from independent components."""

from __future__ import annotations

import warnings

import numpy as np
import torch
from torch import Generator, Tensor

from pyro_shuffle.distributions.mixed import LOG_RATES
from pyro_shuffle.models import mismatch
from pyro_shuffle.ncfr.parameters import Parameters
from pyro_shuffle.ncfr.reader import Reader
from pyro_shuffle.ops.noise import normal, uniform
from pyro_shuffle.program.density import Density, State

_ICA_ROWS = 10_000
_ADAM_STEPS = 100
_NOISE_EDGE = 1.05  # times √N + √q, which is about the largest singular value of pure noise
_STANDS_OUT = 1.5  # deviations of the noise, from which a row is taken to use a factor
_MOST_OFF = 0.8  # the largest share of rows that are taken not to
_FIRST_STEEPNESS = 30.0  # the variance of a gate's log odds
_FIRST_SLOPE_SHARE = 0.5  # of a factor's variance, that the prior of its slopes gives to the inputs
_FIRST_DIRECT_SHARE = 0.01  # the same for an output and the direct term


def guess_noise(y: Tensor) -> Tensor:
    """(B, q): what the other outputs leave of each one's standard deviation."""
    outputs, rows = y.shape[1:]
    ridge = (0.01 + outputs / rows) * torch.eye(outputs, dtype=y.dtype, device=y.device)
    precision = torch.linalg.inv(y @ y.mT / rows + ridge)
    return precision.diagonal(0, 1, 2).rsqrt().clamp(max=1)


def first_sigma(model: Reader, y: Tensor) -> Tensor:
    """(B, q): that guess, well inside its prior's bounds."""
    sigma = guess_noise(y) * model.y_unit
    if model.is_shared("sigma"):
        sigma = sigma.square().mean(1, keepdim=True).sqrt()
    support = model.priors["sigma"].support
    sigma = sigma.clamp(min=1.1 * model.floor("sigma"))
    if hasattr(support, "upper_bound"):
        sigma = sigma.clamp(max=support.lower_bound + 0.9 * (support.upper_bound - support.lower_bound))
    return sigma / model.y_unit


def noise_edge(rows: int, outputs: int) -> float:
    """The singular value from which a direction of the outputs, over their noise, stands out from that noise."""
    return _NOISE_EDGE * (outputs**0.5 + rows**0.5)


def restart(model: Reader, params: Parameters, y: Tensor, generator: Generator) -> None:
    """Rebuild the factors from the directions of `y / sigma` that stand out from noise."""
    outputs, rows = y.shape[1:]
    edge = noise_edge(rows, outputs) if model.sparse else 1e-6
    factors = torch.zeros_like(params.factors)
    for chain, whitened in enumerate((y - y.mean(2, keepdim=True)) / params.sigma[..., None]):
        eigenvalues, directions = (part.flip(-1) for part in torch.linalg.eigh(whitened @ whitened.T))
        count = min(int((eigenvalues > edge**2).sum()), model.slots, rows - 1)
        sources = directions[:, :count].T @ whitened / (eigenvalues[:count, None] / rows).sqrt()
        if model.sparse and count:
            sources = _unmixed(sources, generator)
            spike, _ = _densest(sources)  # where the rows that do not use a factor lie
            sources = sources - spike
            noise = (whitened @ sources.T / rows).norm(dim=0)[:, None].reciprocal()
            threshold = (_STANDS_OUT * noise).minimum(sources.abs().quantile(_MOST_OFF, 1, keepdim=True))
            sources = sources * (sources.abs() >= threshold)
        factors[chain, :count] = sources
    if not model.sparse:
        factors = torch.where(factors == 0, normal(factors, generator), factors)
    _adopt(model, params, factors, y)


def random_start(model: Reader, params: Parameters, count: int, y: Tensor, generator: Generator) -> None:
    """Start from `count` random mixtures of the outputs, each on in half of the rows."""
    factors = normal(y, generator, len(y), model.slots, y.shape[1]) @ y
    factors = factors / factors.std(2, keepdim=True).clamp(min=1e-9) + 0.1 * normal(factors, generator)
    if model.sparse:
        on = uniform(factors, generator) < 0.5
        on[..., 0] = True  # each factor needs some row
        on[:, count:] = False
        factors = factors * on
    _adopt(model, params, factors, y)


def _adopt(model: Reader, params: Parameters, factors: Tensor, y: Tensor) -> None:
    """Take these `factors`, with loadings from a regression on them, and neutral values for the other sites."""
    inputs = len(model.x_unit)
    on = (factors != 0).double()
    params.factors = factors
    if model.sparse:
        params.usage = on.mean(2).clamp(max=0.99)

    centred = factors - factors.mean(2, keepdim=True)
    ridge = torch.eye(model.slots, dtype=y.dtype, device=y.device)
    loadings = torch.linalg.solve(centred @ centred.mT + ridge, centred @ y.mT)
    params.loadings = torch.where(on.any(2)[..., None], loadings, params.loadings)
    params.loading_variance = params.loadings.square().mean(2) + 0.01
    params.baseline = (y - params.factor_part()).mean(2)
    params.direct = torch.zeros_like(params.direct)
    params.direct_variance = torch.full_like(params.alpha, _FIRST_DIRECT_SHARE / inputs)

    params.factor_mean = factors.sum(2) / on.sum(2).clamp(min=1)
    params.factor_variance = torch.ones_like(params.usage)
    params.slopes = torch.zeros_like(params.slopes)
    params.slope_variance = torch.full_like(params.alpha, _FIRST_SLOPE_SHARE / inputs)

    params.gate_slopes = torch.zeros_like(params.gate_slopes)
    params.gate_median = torch.full_like(params.alpha, _FIRST_STEEPNESS / inputs)
    params.gate_variance = params.gate_median[:, None].expand_as(params.usage)


def _unmixed(sources: Tensor, generator: Generator) -> Tensor:
    """Independent components, by tails or by skew: whichever leaves the sharper spikes.

    A factor with a large mean that a fifth of the rows use has Normal tails, and one with no mean has no skew.
    """
    from sklearn.decomposition import FastICA
    from sklearn.exceptions import ConvergenceWarning

    rows = torch.randperm(sources.shape[1], generator=generator, device=sources.device)[:_ICA_ROWS]
    first = normal(sources, generator, len(sources), len(sources)).cpu().numpy()
    options = []
    for contrast, iterations in (("exp", 100), (_skew_contrast, 30)):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)  # Normal sources have no best rotation
            ica = FastICA(whiten=False, fun=contrast, w_init=first, max_iter=iterations, tol=1e-3)
            ica.fit(sources[:, rows].T.cpu().numpy())
        options.append(torch.from_numpy(ica.components_).to(sources) @ sources)

    def log_spike_widths(option: Tensor) -> float:
        _, widths = _densest(option)
        return float(widths.log().sum())

    return min(options, key=log_spike_widths)


def _skew_contrast(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The derivative of u³ / 3, and the mean of its second derivative, as FastICA takes them."""
    return values * values, 2 * values.mean(-1)


def _densest(values: Tensor) -> tuple[Tensor, Tensor]:
    """The middle and the width of the shortest interval that holds a third of each row's values."""
    ordered = values.sort(1).values
    span = max(values.shape[1] // 3, 1)
    width, start = (ordered[:, span:] - ordered[:, :-span]).min(1, keepdim=True)
    return ordered.gather(1, start + span // 2), width.clamp(min=1e-12)


def fit_other_sites(model: Reader, density: Density, state: State) -> State:
    """Move the sites that have other priors, which a start cannot set directly, to where they suit the factors."""
    kept = {*model.updated, *model.noise_sites, *mismatch.SITES, "factors", "usage", LOG_RATES}
    others = [name for name, site in model.target.sites.items() if site.discrete is None and name not in kept]
    if not others:
        return state
    index = density.indices(others)
    point = state.point.clone()
    free = point[:, index].requires_grad_()
    adam = torch.optim.Adam([free], maximize=True)
    for step in range(_ADAM_STEPS):
        adam.param_groups[0]["lr"] = 0.1 * (1 - step / _ADAM_STEPS)
        gradient = density.gradient(State(point, state.matching))[1]
        free.grad = gradient[:, index].nan_to_num(0.0, 0.0, 0.0)
        adam.step()
        point[:, index] = free.detach()
    return State(point, state.matching)
