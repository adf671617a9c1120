"""Rows' log densities with their factors, switches and log rates summed out, by importance sampling.

Each row's cells are replaced by Normal ones that are like them near the posterior. Under those the switches and the
values can be drawn, and the weights put the likelihood itself back.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Generator, Tensor

from pyro_shuffle.distributions.mixed import Columns
from pyro_shuffle.distributions.noises import Noise
from pyro_shuffle.ncfr.parameters import Parameters
from pyro_shuffle.ncfr.row_likelihood import switch_proposal
from pyro_shuffle.ops.buffet import spiked_variance
from pyro_shuffle.ops.noise import normal, uniform

_NEWTON_STEPS = 5
_TEMPER = 0.8  # the power of the Normal cells, which keeps the proposal wider than the posterior
_BURN_IN = 3
_PASSES = 12  # that estimate how often each switch is on
_SAMPLES = 32
_ENTRIES = 500_000  # that are held at once


class _Outputs:
    """Some rows of y (n, q), with NaN where missing, as a function of their standardised predictors (B, n, q)."""

    def __init__(self, columns: Columns, noises: Mapping[str, Noise], y: Tensor) -> None:
        self._columns = columns
        self._noises = noises
        self._centre, self._unit = columns.moments
        self._seen = ~y.isnan()
        self._y = {name: columns.coded(name, y.nan_to_num()) for name in noises}
        self.rough = ((columns.rough_predictors(y) - self._centre) / self._unit).nan_to_num()

    def _parts(self, eta: Tensor) -> list[tuple[Noise, Tensor, Tensor]]:
        in_units = self._centre + self._unit * eta
        return [(noise, self._columns.part(name, in_units), self._y[name]) for name, noise in self._noises.items()]

    def _joined(self, parts: list[Tensor]) -> Tensor:
        return torch.where(self._seen, self._columns.joined(parts), 0.0)

    def log_prob(self, eta: Tensor) -> Tensor:
        """(B, n)."""
        return self._joined([noise.log_prob(centre, y) for noise, centre, y in self._parts(eta)]).sum(2)

    def derivatives(self, eta: Tensor) -> tuple[Tensor, Tensor]:
        """Each cell's slope and curvature."""
        found = [noise.expansion(centre, y) for noise, centre, y in self._parts(eta)]
        slope = self._joined([one.slope for one in found])
        curvature = self._joined([one.curvature for one in found])
        return slope * self._unit, curvature * self._unit.square()


class _Normal(NamedTuple):
    """A row's log-likelihood as a function of its factors z, taken as `information · z − z · gram · z / 2`."""

    information: Tensor  # (B, n, K)
    gram: Tensor  # (B, n, K, K)


class _Prior(NamedTuple):
    """Of the factors, each (B, n, K)."""

    chances: Tensor
    means: Tensor
    variances: Tensor


def _approximate(outputs: _Outputs, linear: Tensor, loadings: Tensor, prior: _Prior) -> tuple[_Normal, Tensor]:
    """Expand the cells at the factors' mode if their prior were Normal, and give that mode too."""
    slots = loadings.shape[1]
    products = (loadings[:, :, None] * loadings[:, None]).flatten(1, 2)
    means = prior.chances * prior.means
    precisions = spiked_variance(*prior).clamp(min=1e-12) ** -1
    eta = outputs.rough.expand_as(linear)
    for _ in range(_NEWTON_STEPS):
        slope, curvature = outputs.derivatives(eta)
        information = (slope + curvature * (eta - linear)) @ loadings.mT
        gram = (curvature @ products.mT).unflatten(2, (slots, slots))
        root = torch.linalg.cholesky_ex(gram + precisions.diag_embed()).L
        mode = torch.cholesky_solve((information + means * precisions)[..., None], root)[..., 0]
        eta = eta + (linear + mode @ loadings - eta).clamp(-2, 2)
    return _Normal(_TEMPER * information, _TEMPER * gram), mode


def _chances_on(cells: _Normal, prior: _Prior, factors: Tensor, generator: Generator) -> Tensor:
    """How often each switch is on, in Gibbs passes from `factors`."""
    factors = factors.clone()
    own = cells.gram.diagonal(0, 2, 3)
    precisions = own + 1 / prior.variances
    fixed = cells.information + prior.means / prior.variances
    log_odds = (
        prior.chances.logit() - (prior.means.square() / prior.variances + (precisions * prior.variances).log()) / 2
    )
    total = torch.zeros_like(factors)
    for done in range(_BURN_IN + _PASSES):
        coins = uniform(factors, generator)
        noise = normal(factors, generator) * precisions.rsqrt()
        for k in range(factors.shape[2]):
            information = fixed[..., k] - (cells.gram[:, :, k] * factors).sum(2) + own[..., k] * factors[..., k]
            centre = information / precisions[..., k]
            chance = (log_odds[..., k] + information * centre / 2).sigmoid()
            factors[..., k] = (centre + noise[..., k]) * (coins[..., k] < chance)
            total[..., k] += chance * (done >= _BURN_IN)
    return total / _PASSES


def _log_likelihood(params: Parameters, x: Tensor, outputs: _Outputs, sparse: bool, generator: Generator) -> Tensor:
    linear = params.linear_part(x).mT
    means = params.factor_means(x).mT
    chances = params.log_odds(x).sigmoid().mT.expand_as(means)
    prior = _Prior(chances, means, params.factor_variance[:, None].expand_as(means))
    cells, mode = _approximate(outputs, linear, params.loadings, prior)
    proposal = chances
    if sparse:
        proposal = switch_proposal(_chances_on(cells, prior, mode, generator), chances, params.usage)

    information = cells.information + means / prior.variances
    terms = []
    for _ in range(_SAMPLES):
        is_on = uniform(proposal, generator) < proposal
        on = is_on.double()
        precision = cells.gram * (on[..., None] * on[..., None, :]) + (on / prior.variances + (1 - on)).diag_embed()
        root = torch.linalg.cholesky_ex(precision).L
        noise = on * normal(on, generator)
        whitened = torch.linalg.solve_triangular(root, (on * information)[..., None], upper=False)
        factors = torch.linalg.solve_triangular(root.mT, whitened + noise[..., None], upper=True)[..., 0]
        # The prior over the proposal: of the switches, and then of the values that are on.
        log_weights = torch.where(is_on, chances / proposal, (1 - chances) / (1 - proposal)).log()
        log_weights += (
            noise.square() - on * ((factors - means).square() / prior.variances + prior.variances.log())
        ) / 2
        log_weights -= root.diagonal(0, 2, 3).log()
        terms.append(log_weights.sum(2) + outputs.log_prob(linear + factors @ params.loadings))
    return torch.stack(terms).logsumexp(0) - math.log(_SAMPLES)


def summed_log_likelihood(
    params: Parameters,
    columns: Columns,
    noises: Mapping[str, Noise],
    x: Tensor,
    y: Tensor,
    sparse: bool,
    generator: Generator,
) -> Tensor:
    """(B, n), for standardised inputs (n, d) and outputs (n, q) in their own units, with NaN where missing.

    Each of `noises` takes the predictor as its centre, and has parameters (B, 1, m).
    """
    chains, slots = params.usage.shape
    size = max(1, _ENTRIES // (chains * (slots**2 + y.shape[1])))
    parts = zip(x.split(size, -2), (_Outputs(columns, noises, part) for part in y.split(size)), strict=True)
    found = torch.cat([_log_likelihood(params, *part, sparse, generator) for part in parts], 1)
    return found.masked_fill(y.isnan().all(1), 0.0)
