"""Reversible jumps that add a whole factor, or remove one."""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from torch import Generator, Tensor
from torch.nn.functional import softplus

from pyro_shuffle.ncfr.moves.columns import Observations
from pyro_shuffle.ncfr.moves.proposals import log_aimed, with_second, with_second_from_prior
from pyro_shuffle.ncfr.moves.two_factors import PairMove
from pyro_shuffle.ncfr.parameters import Parameters
from pyro_shuffle.ncfr.reader import Reader
from pyro_shuffle.ops.buffet import draw_new_usage, harmonic
from pyro_shuffle.ops.noise import draw_category, normal, uniform

AIMS = 1000  # rows at whose residuals one birth may aim
RARE = 3.0  # rows; a factor with more is less often offered a death


def birth_or_death(model: Reader, params: Parameters, rows: Observations, generator: Generator) -> Tensor:
    """Add a factor with a rate from the prior and loadings aimed at a row's residual, or remove one.

    A birth is accepted with the ratio below, and a death with its reciprocal:

        αH / (1 − (1 − π)^N)  ·  δ  ·  prior(q) / g(q)  ·  L(new) / L(old)

    - The first term is λ(π) over the density of the rate's proposal, which is its prior given that some row uses it.
    - δ is the chance that a death would pick the new factor. Rare factors are the ones that come and go, so a death
      picks in proportion to `1 / (N π_k + 3)`. That spoils the order of the slots.
    - g, the loadings' proposal, is an equal mixture of their prior and `_AimedLoadings`.
    - L is the likelihood of `PairPosterior`, for this factor and a random other, whose switches are redrawn with it.

    The factor's other weights are those of its empty slot, which are draws from their priors, and so cancel.
    """
    size = rows.x.shape[-2]
    used = params.usage > 0
    count = used.sum(1)
    birth_coin, aim_coin, offset_coin = uniform(params.alpha, generator, 3, len(count))
    birth = birth_coin < 0.5
    death_weights = used / (size * params.usage + RARE)
    dying = draw_category(death_weights.log(), generator)
    slot = torch.where(birth, count, dying).clamp(max=used.shape[1] - 1)
    other_weights = death_weights.scatter(1, slot[:, None], 0.0)
    companion = (uniform(other_weights, generator) + (other_weights > 0)).argmax(1)  # uniform among the other factors
    move = PairMove(params, rows, companion, slot)
    old = move.old
    new = replace(old)

    usage = torch.where(birth, draw_new_usage(size, params.concentration, generator), old.usage[:, 1])
    new.usage = torch.stack([old.usage[:, 0], usage * birth], 1)
    expected_factors = params.alpha * harmonic(size, params.concentration)
    death_chance = 1 / (1 + other_weights.sum(1) * (size * usage + RARE))
    some_row_chance = -torch.expm1(size * torch.log1p(-usage))
    log_ratio = (expected_factors * death_chance / some_row_chance).log()

    if "loadings" in model.updated:
        aimed = _AimedLoadings(params, rows, move, offset_coin[0])
        prior = old.loading_prior.of_slot(1)
        new.loadings = with_second(old.loadings, birth & (aim_coin < 0.5), aimed.draw(generator) * params.sigma)
        whitened = new.loadings[:, 1] / params.sigma
        # prior / g = 2 / (1 + aimed / prior)
        log_prior = (prior.log_prob(new.loadings[:, 1]) + params.sigma.log()).sum(1)
        log_aimed_over_prior = aimed.log_density(whitened) - log_prior
        log_ratio = log_ratio - softplus(log_aimed_over_prior, threshold=40) + math.log(2)
        new.loadings = with_second_from_prior(new.loadings, ~birth, prior, generator)

    larger_count = count + birth
    possible = (larger_count > 0) & (larger_count <= model.slots)
    log_ratio = torch.where(birth, log_ratio, -log_ratio)
    return move.accept_or_reject(new, move.means, move.projections_with_second(new), log_ratio, possible, generator)


def birth_or_death_in_one_slot(model: Reader, params: Parameters, rows: Observations, generator: Generator) -> Tensor:
    """The same for a model with one slot. The move needs two, so it is lent an empty one, which the cap keeps empty."""
    only_slot = torch.zeros_like(params.usage, dtype=torch.long)
    padded = params.take(only_slot.expand(-1, 2))
    padded.usage[:, 1] = 0.0
    padded.factors[:, 1] = 0.0
    padded_rows = Observations.of(padded, rows.x, rows.y, rows.observed)
    accept = birth_or_death(model, padded, padded_rows, generator)
    params.put(only_slot, padded.take(only_slot), accept)
    rows.projections.copy_(padded_rows.projections[:, :1])
    return accept


class _AimedLoadings:
    """A proposal for the loadings over sigma: `Σ_n w_n Normal(0, I + r_n r_nᵀ)`, with `w_n ∝ ‖r_n‖⁴`.

    r_n is a row's residual over sigma. It must be the same for a birth and for the death that undoes it, so it leaves
    out the second slot, and takes the first at its mean, since its values are about to be redrawn.
    """

    def __init__(self, params: Parameters, rows: Observations, move: PairMove, offset: Tensor) -> None:
        # Rows at a fixed stride from a random first one are enough to aim at.
        size = rows.x.shape[-2]
        stride = math.ceil(size / AIMS)
        some = (torch.arange(0, size, stride, device=offset.device) + (offset * size).long()) % size
        residuals = torch.baddbmm(rows.whitened(params, some), move.others.mT, params.factors[..., some], alpha=-1)
        mean_loadings = move.old.loadings[:, 0] * move.old.usage[:, :1] / params.sigma
        residuals -= mean_loadings[..., None] * move.means[:, :1, some]
        if rows.observed is not None:
            residuals = residuals * rows.observed[:, None, some]
        self._residuals = residuals
        self._lengths = residuals.square().sum(1)
        self._log_weights = (self._lengths + 1e-9).log().mul(2).log_softmax(1)

    def draw(self, generator: Generator) -> Tensor:
        chains = torch.arange(len(self._residuals), device=self._residuals.device)
        aim = self._residuals[chains, :, draw_category(self._log_weights, generator)]
        return normal(aim, generator) + normal(aim, generator, len(aim), 1) * aim

    def log_density(self, whitened: Tensor) -> Tensor:
        dots = (whitened[:, None] @ self._residuals)[:, 0]
        return (self._log_weights + log_aimed(whitened, dots, self._lengths, whitened.new_ones(()))).logsumexp(1)
