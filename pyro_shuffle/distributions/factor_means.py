"""The means of a new row's outputs, over its factors, where the outputs are not linear in them."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from pyro_shuffle.compat import largest_in_batch
from pyro_shuffle.distributions.noises import Counts, Noise, Thresholds
from pyro_shuffle.distributions.outputs import cells
from pyro_shuffle.distributions.spiked import SpikeAndSlab
from pyro_shuffle.ops.buffet import spiked_variance

CEILING = 5  # times one more than a column's largest count: the most that one factor raises a mean to
_SETTINGS = 16  # of the switches, over which a category's chance is averaged


class UsedFactors(NamedTuple):
    """Each row uses each factor with some chance, and its value is then Normal."""

    chances: Tensor  # (N, K)
    means: Tensor  # (N, K)
    variances: Tensor  # (N, K)
    loadings: Tensor  # (K, columns)

    @staticmethod
    def of(prior: Distribution, loadings: Tensor) -> UsedFactors:
        """Without the slots that no point of the batch uses."""
        slab = cells(prior)
        variances = slab.scale.square().expand_as(slab.loc)
        if not isinstance(prior, SpikeAndSlab):
            return UsedFactors(torch.ones_like(slab.loc), slab.loc, variances, loadings)
        usage = prior.switches.usage
        kept = usage.argsort(descending=True)[: largest_in_batch((usage > 0).sum())]
        chances, means, variances = (part.index_select(-1, kept) for part in (prior.switches.mean, slab.loc, variances))
        return UsedFactors(chances, means, variances, loadings.index_select(0, kept))

    def moments(self, chances: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the variance of what the factors add to each predictor, if they are used with these chances."""
        variances = spiked_variance(chances, self.means, self.variances)
        return (chances * self.means) @ self.loadings, variances @ self.loadings.square()


def output_means(noise: Noise, linear: Tensor, factors: UsedFactors) -> Tensor:
    """(N, columns), where the predictors are `linear` plus what the `factors` add."""
    if isinstance(noise, Counts):
        return _count_means(noise, linear, factors)
    if isinstance(noise, Thresholds):
        return _category_means(noise, linear, factors)
    return linear + factors.moments(factors.chances)[0]


def _count_means(noise: Counts, linear: Tensor, factors: UsedFactors) -> Tensor:
    """`exp(linear + σ² / 2) Π_k (1 − p_k + p_k exp(q_k μ_k + q_k² ψ_k / 2))`.

    A factor that few rows use has a heavy-tailed posterior, whose exponential has no finite mean. So no factor counts
    as raising a rate above the ceiling, from where the others' means leave it.
    """
    log_mean = linear + noise.sigma.square() / 2
    room = noise.log_ceiling - log_mean - factors.moments(factors.chances)[0]
    for k, loadings in enumerate(factors.loadings):
        chance = factors.chances[:, k, None]
        shift = factors.means[:, k, None] * loadings
        log_multiplier = shift + factors.variances[:, k, None] / 2 * loadings.square()
        log_multiplier = log_multiplier.minimum((room + chance * shift).clamp(min=0))
        log_mean = log_mean + (1 - chance + chance * log_multiplier.exp()).log()
    return log_mean.exp()


@cache
def _strata(count: int) -> np.ndarray:
    """(settings, factors): a Latin hypercube, whose first columns do not depend on `count`."""
    return np.random.default_rng(0).random((count, _SETTINGS)).argsort(1).T.copy()


def _category_means(noise: Thresholds, linear: Tensor, factors: UsedFactors) -> Tensor:
    """The predictor is taken as a mixture of Normals, one for each of a few settings of the switches.

    Each factor is on in its share of the settings, and on in part in one more, so the result is continuous in the
    chances. The mixture is given the predictor's exact mean and variance.
    """
    strata = torch.as_tensor(_strata(factors.chances.shape[1])).to(linear)
    shifts, variances = factors.moments((_SETTINGS * factors.chances - strata[:, None]).clamp(0, 1))
    mean, variance = factors.moments(factors.chances)
    # The settings' means should spread by what their own variances leave of the whole.
    wanted = (variance - variances.mean(0)).clamp(min=0)
    spread = (shifts - mean).square().mean(0)
    shifts = mean + (shifts - mean) * (wanted / (spread + 1e-12)).sqrt()
    parts = zip(shifts, variances, strict=True)
    return sum((noise.mean(linear + shift, (1 + own).sqrt()) for shift, own in parts), 0 * linear) / _SETTINGS
