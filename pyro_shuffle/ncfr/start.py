"""First factors. The sampler turns factors only slowly, so warm-up takes them from independent components."""

from __future__ import annotations

import warnings

import torch
from torch import Generator, Tensor

from pyro_shuffle.models import mismatch
from pyro_shuffle.ncfr.parameters import Parameters
from pyro_shuffle.ncfr.reader import Reader
from pyro_shuffle.ops.noise import normal, uniform
from pyro_shuffle.program.density import Density, State

_ICA_ROWS, _SETTLING = 10_000, 100
_FIRST_STEEPNESS = 30.0  # the variance of a gate's log odds


def first_sigma(model: Reader, y: Tensor) -> Tensor:
    """(B, q): a guess at the noise, from what the other outputs leave of each."""
    outputs, rows = y.shape[1:]
    covariance = y @ y.mT / rows + (0.01 + outputs / rows) * torch.eye(outputs, dtype=y.dtype, device=y.device)
    sigma = torch.linalg.inv(covariance).diagonal(0, 1, 2).rsqrt().clamp(max=1) * model.y_unit
    if model.is_shared("sigma"):
        sigma = sigma.square().mean(1, keepdim=True).sqrt()
    support = model.priors["sigma"].support
    sigma = sigma.clamp(min=1.1 * getattr(support, "lower_bound", 0.0))
    if hasattr(support, "upper_bound"):
        sigma = sigma.clamp(max=support.lower_bound + 0.9 * (support.upper_bound - support.lower_bound))
    return sigma / model.y_unit


def restart(model: Reader, at: Parameters, y: Tensor, generator: Generator) -> None:
    """Rebuild the factors from the directions of `y / sigma` that stand out from noise."""
    found = torch.zeros_like(at.factors)
    for chain, white in enumerate((y - y.mean(2, keepdim=True)) / at.sigma[..., None]):
        energy, directions = (part.flip(-1) for part in torch.linalg.eigh(white @ white.T))
        edge = 1.05 * sum(size**0.5 for size in white.shape) if model.sparse else 1e-6
        count = min(int((energy > edge**2).sum()), model.slots, white.shape[1] - 1)
        sources = directions[:, :count].T @ white / (energy[:count, None] / white.shape[1]).sqrt()
        if model.sparse and count:
            sources = _unmixed(sources, generator)
            sources = sources - _densest(sources)[0]
            # A row is taken to use a factor that stands out from the noise, which is judged by the rows that do not.
            noise = (white @ sources.T / white.shape[1]).norm(dim=0)[:, None].reciprocal()
            sources = sources * (sources.abs() >= (1.5 * noise).minimum(sources.abs().quantile(0.8, 1, keepdim=True)))
        found[chain, :count] = sources
    if not model.sparse:
        found = torch.where(found == 0, normal(found, generator), found)
    _adopt(model, at, found, y)


def scatter(model: Reader, at: Parameters, count: int, y: Tensor, generator: Generator) -> None:
    """Start from `count` random mixtures of the outputs, each on in half of the rows."""
    found = normal(y, generator, len(y), model.slots, y.shape[1]) @ y
    found = found / found.std(2, keepdim=True).clamp(min=1e-9) + 0.1 * normal(found, generator)
    if model.sparse:
        on = uniform(found, generator) < 0.5
        on[..., 0], on[:, count:] = True, False
        found = found * on
    _adopt(model, at, found, y)


def _adopt(model: Reader, at: Parameters, factors: Tensor, y: Tensor) -> None:
    on, ridge = (factors != 0).double(), torch.eye(model.slots, dtype=y.dtype, device=y.device)
    centred, used = factors - factors.mean(2, keepdim=True), on.any(2)
    loadings = torch.linalg.solve(centred @ centred.mT + ridge, centred @ y.mT)
    at.factors, at.usage = factors, on.mean(2).clamp(max=0.99) if model.sparse else at.usage
    at.loadings = torch.where(used[..., None], loadings, at.loadings)
    at.baseline, at.direct = (y - at.factor_part()).mean(2), torch.zeros_like(at.direct)
    at.slopes, at.factor_mean = torch.zeros_like(at.slopes), factors.sum(2) / on.sum(2).clamp(min=1)
    at.factor_variance = torch.ones_like(at.usage)
    at.gate_slopes = torch.zeros_like(at.gate_slopes)
    at.gate_median = torch.full_like(at.alpha, _FIRST_STEEPNESS / len(model.x_unit))
    at.gate_variance = at.gate_median[:, None].expand_as(at.usage)
    at.loading_variance = at.loadings.square().mean(2) + 0.01
    at.slope_variance, at.direct_variance = (
        torch.full_like(at.alpha, share / len(model.x_unit)) for share in (0.5, 0.01)
    )


def _unmixed(sources: Tensor, generator: Generator) -> Tensor:
    """Independent components, by tails or by skew: whichever leaves the sharper spikes.

    A factor with a large mean that a fifth of the rows use has Normal tails, and one with no mean has no skew.
    """
    from sklearn.decomposition import FastICA
    from sklearn.exceptions import ConvergenceWarning

    rows = torch.randperm(sources.shape[1], generator=generator, device=sources.device)[:_ICA_ROWS]
    first, options = normal(sources, generator, len(sources), len(sources)).cpu().numpy(), []
    for contrast, iterations in (("exp", 100), (lambda u: (u * u, 2 * u.mean(-1)), 30)):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)  # Normal sources have no best rotation
            ica = FastICA(whiten=False, fun=contrast, w_init=first, max_iter=iterations, tol=1e-3)
            ica.fit(sources[:, rows].T.cpu().numpy())
        options.append(torch.from_numpy(ica.components_).to(sources) @ sources)
    return min(options, key=lambda option: float(_densest(option)[1].log().sum()))


def _densest(values: Tensor) -> tuple[Tensor, Tensor]:
    """The middle and the width of the shortest interval that holds a third of each row's values."""
    ordered, span = values.sort(1).values, max(values.shape[1] // 3, 1)
    width, start = (ordered[:, span:] - ordered[:, :-span]).min(1, keepdim=True)
    return ordered.gather(1, start + span // 2), width.clamp(min=1e-12)


def settle(model: Reader, density: Density, state: State) -> State:
    """Move the sites that have other priors, which a start cannot set directly, to where they suit the factors."""
    sites = model.target.sites
    kept = {*model.own, *mismatch.SITES, "factors", "usage"}
    others = [name for name, site in sites.items() if site.discrete is None and name not in kept]
    if not others:
        return state
    index, point = density.indices(others), state.point.clone()
    free = point[:, index].requires_grad_()
    adam = torch.optim.Adam([free], 0.05, maximize=True)
    for step in range(_SETTLING):
        adam.param_groups[0]["lr"] = 0.1 * (1 - step / _SETTLING)
        free.grad = density.gradient(State(point, state.matching))[1][:, index].nan_to_num(0.0, 0.0, 0.0)
        adam.step()
        point[:, index] = free.detach()
    return State(point, state.matching)
