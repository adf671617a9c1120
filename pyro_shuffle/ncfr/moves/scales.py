"""A move along each factor's scale, which the likelihood does not feel and the other updates change only slowly."""

from __future__ import annotations

import torch
from torch import Generator, Tensor

from pyro_shuffle.ncfr.parameters import Parameters
from pyro_shuffle.ncfr.reader import Reader
from pyro_shuffle.ops.lattice import lattice_draw

_MOVED = {"loadings", "loading_variance", "slopes", "factor_mean", "factor_variance"}


def rescale(model: Reader, params: Parameters, generator: Generator) -> None:
    """Multiply each factor's values, slopes and mean by γ, and divide its loadings by it. Their variances follow.

    The values and loadings keep their density, Jacobian included. With the priors InverseGamma(a, b) for ψ_k and
    InverseGamma(a', b') for the loadings' variance ω_k, what is left is the log density of log γ:

        (d + 1 + 2 (a' − a)) log γ  −  γ² (S / 2 + b' / ω_k)  −  b / (γ² ψ_k),

    where S is the sum of the squares of p_k and c_k, each over its prior variance.
    """
    if not model.updated >= _MOVED or model.is_shared("factor_variance"):
        return
    inputs = params.slopes.shape[2]
    squares = params.slopes.square().sum(2) / params.slope_variance[:, None]
    squares = squares + params.factor_mean.square() / model.mean_variance("factor_mean")
    factor_prior = model.priors["factor_variance"]
    loading_prior = model.priors["loading_variance"]
    power = inputs + 1 + 2 * (loading_prior.concentration[0] - factor_prior.concentration[0])
    against_growth = squares / 2 + loading_prior.rate[0] / params.loading_variance
    against_shrinkage = factor_prior.rate[0] / params.factor_variance

    def log_density(log_scale: Tensor) -> Tensor:
        square = (2 * log_scale).exp()
        return power * log_scale - square * against_growth - against_shrinkage / square

    scale = lattice_draw(log_density, torch.zeros_like(squares), (2 * inputs + 8) ** -0.5, generator).exp()
    params.factors = params.factors * scale[..., None]
    params.slopes = params.slopes * scale[..., None]
    params.factor_mean = params.factor_mean * scale
    params.factor_variance = params.factor_variance * scale**2
    params.loadings = params.loadings / scale[..., None]
    params.loading_variance = params.loading_variance / scale**2
