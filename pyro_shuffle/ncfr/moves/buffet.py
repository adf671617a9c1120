"""Updates of the buffet itself: its two parameters, the order of its slots, and what the empty ones hold."""

from __future__ import annotations

import torch
from torch import Generator, Tensor

from pyro_shuffle.ncfr.moves.regressions import draw_variance
from pyro_shuffle.ncfr.parameters import Parameters
from pyro_shuffle.ncfr.reader import Reader
from pyro_shuffle.ops.buffet import draw_usage, harmonic, log_intensity
from pyro_shuffle.ops.lattice import lattice_draw
from pyro_shuffle.ops.noise import bulk_normal, gamma, normal, uniform

_CONCENTRATION_SPACING = 0.2  # the finest of the lattice for log β


def draw_rates(model: Reader, params: Parameters, generator: Generator) -> None:
    """For constant gates."""
    users = params.factors.sign().abs_().sum(2)
    params.usage = draw_usage(users, model.num_rows, params.concentration[:, None], generator)


def draw_parameters(model: Reader, params: Parameters, generator: Generator) -> None:
    """α and β given the rates, whose density as a function of them is ∝ `exp(−αH) Π_k λ(π_k)`."""
    used = params.usage > 0
    if "alpha" in model.updated:
        # α ~ Gamma(a + K, b + H), for the prior Gamma(a, b).
        prior = model.priors["alpha"]
        shape = prior.concentration + used.sum(1).double()
        rate = prior.rate + harmonic(model.num_rows, params.concentration)
        params.alpha = (gamma(shape, generator) / rate).clamp(min=1e-30)
    if "concentration" in model.updated:
        usage = torch.where(used, params.usage, 0.5)  # any rate keeps an empty slot's unused term finite

        def log_density(log_concentration: Tensor) -> Tensor:
            concentration = log_concentration.exp()
            total = (used * log_intensity(usage, params.alpha[:, None], concentration[..., None])).sum(-1)
            total = total - params.alpha * harmonic(model.num_rows, concentration)
            return total + model.log_prior("concentration", log_concentration)

        drawn = lattice_draw(log_density, params.concentration.log(), _CONCENTRATION_SPACING, generator)
        params.concentration = drawn.exp()


def refresh_empty(model: Reader, params: Parameters, generator: Generator) -> None:
    """Draw the empty slots' part of each updated site from its prior, ready for births."""
    empty = params.usage == 0

    def refresh(name: str, drawn: Tensor) -> None:
        where = empty if drawn.dim() == 2 else empty[..., None]
        setattr(params, name, torch.where(where, drawn, getattr(params, name)))

    def refresh_variance(name: str) -> None:
        if name in model.updated and not model.is_shared(name):
            refresh(name, draw_variance(model, name, 0, torch.zeros_like(params.usage), generator))

    def refresh_weights(name: str, variance: Tensor) -> None:
        if name in model.updated:
            refresh(name, variance.sqrt()[..., None] * bulk_normal(getattr(params, name), generator))

    refresh_variance("factor_variance")
    if "loadings" in model.updated:
        refresh_variance("loading_variance")
    if "gate_variance" in model.updated:
        ratios = (model.gate_spread * normal(params.usage, generator)).exp()
        refresh("gate_variance", params.gate_median[:, None] * ratios)
    if "factor_mean" in model.updated:
        refresh("factor_mean", model.mean_variance("factor_mean") ** 0.5 * normal(params.usage, generator))
    if "loadings" in model.updated:
        refresh("loadings", params.loading_prior.scaled(bulk_normal(params.loadings, generator), generator))
    refresh_weights("slopes", params.slope_variance[:, None])
    refresh_weights("gate_slopes", params.gate_variance)


def shuffle_slots(params: Parameters, generator: Generator) -> Tensor:
    """(B, slots): each chain's factors in random order, and then its empty slots in random order."""
    return (uniform(params.usage, generator) + (params.usage == 0)).argsort(1)
