"""A move that mixes two factors, which draws of one factor at a time do only slowly."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Generator, Tensor

from pyro_shuffle.ncfr.moves.columns import Observations
from pyro_shuffle.ncfr.moves.proposals import log_normal
from pyro_shuffle.ncfr.moves.two_factors import PairMove
from pyro_shuffle.ncfr.parameters import Parameters
from pyro_shuffle.ncfr.reader import Reader
from pyro_shuffle.ops.noise import normal, uniform

SMALLEST_SCALE = 0.02  # the angle's standard deviation is log-uniform from this to 1


def rotate(model: Reader, params: Parameters, rows: Observations, generator: Generator) -> Tensor:
    """Rotate or shear two factors' regressions, and their loadings the opposite way.

    A 2 × 2 matrix M multiplies the slopes and means, and M⁻ᵀ the loadings. Its determinant is 1, and the opposite
    angle, which is as likely, undoes it. So with L the likelihood of `PairPosterior`, the acceptance ratio is

        prior(new q, p, c) / prior(old q, p, c)  ·  L(new) / L(old)
    """
    count = (params.usage > 0).sum(1)
    first_coin, second_coin, scale_coin, rotation_coin = uniform(params.alpha, generator, 4, len(count))
    first = (first_coin * count).long()
    second = (first + 1 + (second_coin * (count - 1)).long()) % count.clamp(min=1)
    move = PairMove(params, rows, first, second)

    angle = normal(params.alpha, generator) * SMALLEST_SCALE**scale_coin
    rotation = rotation_coin < 0.5  # else the shear [[1, angle], [0, 1]]
    diagonal = torch.where(rotation, angle.cos(), 1.0)
    upper = torch.where(rotation, angle.sin(), angle)
    lower = torch.where(rotation, -upper, 0.0)
    matrix = torch.stack([diagonal, upper, lower, diagonal], 1).view(-1, 2, 2)
    opposite = torch.stack([diagonal, -lower, -upper, diagonal], 1).view(-1, 2, 2)
    old = move.old
    new = replace(
        old,
        loadings=opposite @ old.loadings,
        slopes=matrix @ old.slopes,
        factor_mean=(matrix @ old.factor_mean[..., None])[..., 0],
    )

    def log_prior(pair: Parameters) -> Tensor:
        total = pair.loading_prior.log_prob(pair.loadings).sum(2)
        total = total + log_normal(pair.slopes, params.slope_variance[:, None, None])
        total = total - pair.factor_mean.square() / (2 * model.mean_variance("factor_mean"))
        return total.sum(1)

    log_ratio = log_prior(new) - log_prior(old)
    return move.accept_or_reject(new, matrix @ move.means, opposite @ move.projections, log_ratio, count > 1, generator)
