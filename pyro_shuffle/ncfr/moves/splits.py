"""Reversible jumps that split a factor in two, or merge two into one."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Generator, Tensor
from torch.nn.functional import normalize

from pyro_shuffle.ncfr.moves.columns import Observations
from pyro_shuffle.ncfr.moves.proposals import log_aimed, with_second, with_second_from_prior
from pyro_shuffle.ncfr.moves.two_factors import PairMove
from pyro_shuffle.ncfr.parameters import Parameters
from pyro_shuffle.ncfr.reader import Reader
from pyro_shuffle.ncfr.weight_prior import WeightPrior
from pyro_shuffle.ops.buffet import inside, log_intensity
from pyro_shuffle.ops.noise import draw_category, normal, uniform

WIDTHS = 4  # from 1 to 0.03 prior deviations, of a split's new weights around the line through the old ones
NARROWEST = -1.5  # the last of those, as a power of 10
LIKENESS = 8.0  # how strongly a merge prefers a partner with parallel loadings


def split_or_merge(model: Reader, params: Parameters, rows: Observations, generator: Generator) -> Tensor:
    """Share a factor's rate with a new factor that resembles it, or give the last factor's rate to another.

    Rates add as `t = −log(1 − π)`. A split picks one of the K factors uniformly, and gives it `u t` and the new one
    `(1 − u) t`, with u uniform. It is accepted with the ratio below, and a merge with its reciprocal:

        λ(π_1) λ(π_2) / λ(π)  ·  t  ·  prior(q_2, p_2) / g(q_2, p_2)  ·  r K / (K + 1)  ·  L(new) / L(old)

    - t is the Jacobian of (π, u) → (π_1, π_2).
    - g is the proposal of `_propose_weights`, for the new factor's loadings and slopes.
    - r is the chance that a merge would pick the old factor as the new one's partner, against the split's 1 / K.
      1 / (K + 1) is the chance that the new factor is the last, in a random order.
    - L is the likelihood of `PairPosterior`.
    """
    count = (params.usage > 0).sum(1)
    chains = torch.arange(len(count), device=count.device)
    split_coin, slot_coin, share = uniform(params.alpha, generator, 3, len(count))
    split = split_coin < 0.5
    larger_count = count + split
    directions = normalize(params.whitened_loadings(), dim=2)
    not_before_last = torch.arange(directions.shape[1], device=count.device) >= (larger_count - 1).clamp(min=1)[:, None]

    def log_partner_chances(loadings: Tensor) -> Tensor:
        """(B, W): log r for each slot, if the last factor has these `loadings`."""
        cosines = (directions @ normalize(loadings / params.sigma, dim=1)[..., None])[..., 0]
        return (LIKENESS * cosines.square()).masked_fill(not_before_last, -torch.inf).log_softmax(1)

    last = (larger_count - 1).clamp(0, directions.shape[1] - 1)
    partner = draw_category(log_partner_chances(params.loadings[chains, last]), generator)
    first = torch.where(split, (slot_coin * count).long(), partner)
    move = PairMove(params, rows, first, last)
    old = move.old
    new = replace(old)

    total = -torch.log1p(-old.usage).sum(1, keepdim=True)
    shares = total * torch.stack([share, 1 - share], 1)
    two_rates = torch.where(split[:, None], inside(-torch.expm1(-shares)), old.usage)
    one_rate = -torch.expm1(-total)
    new.usage = torch.where(split[:, None], two_rates, torch.cat([inside(one_rate), torch.zeros_like(one_rate)], 1))
    alpha = params.alpha[:, None]
    concentration = params.concentration[:, None]
    log_ratio = log_intensity(two_rates, alpha, concentration).sum(1)
    log_ratio = log_ratio + (total.log() - log_intensity(one_rate, alpha, concentration))[:, 0]

    last_loadings = old.loadings[:, 1]
    if "loadings" in model.updated:
        loadings = _propose_weights(old.loadings, old.loading_prior.of_slot(1), split, generator)
        new.loadings = loadings.proposed
        last_loadings = loadings.second
        log_ratio = log_ratio + loadings.log_ratio
    if "slopes" in model.updated:
        slopes = _propose_weights(old.slopes, WeightPrior(params.slope_variance[:, None]), split, generator)
        new.slopes = slopes.proposed
        log_ratio = log_ratio + slopes.log_ratio
    log_ratio = log_ratio + log_partner_chances(last_loadings)[chains, first]
    log_ratio = log_ratio + ((larger_count - 1).double() / larger_count).log()

    possible = (larger_count > 1) & (larger_count <= model.slots)
    log_ratio = torch.where(split, log_ratio, -log_ratio)
    second_means = new.slopes[:, 1:] @ rows.x.mT + new.factor_mean[:, 1:, None]
    means = torch.cat([move.means[:, :1], second_means], 1)
    return move.accept_or_reject(new, means, move.projections_with_second(new), log_ratio, possible, generator)


class _Weights(NamedTuple):
    proposed: Tensor  # (B, 2, n): those of both slots after the move
    second: Tensor  # (B, n): those of the factor that a split adds or a merge removes
    log_ratio: Tensor  # (B,): the log of their prior over their proposal


def _propose_weights(weights: Tensor, prior: WeightPrior, split: Tensor, generator: Generator) -> _Weights:
    """Loadings or slopes near the line through the first slot's, w: `Normal(0, width² I + w wᵀ)` at a random width."""
    aim = weights[:, 0]
    chains = torch.arange(len(aim), device=aim.device)
    widths = torch.logspace(0, NARROWEST, WIDTHS, dtype=aim.dtype, device=aim.device) * prior.variance.sqrt()
    width = widths[chains, draw_category(torch.zeros_like(widths), generator), None]
    drawn = width * normal(aim, generator) + normal(width, generator) * aim
    proposed = with_second(weights, split, drawn)
    second = proposed[:, 1]
    dots = (aim * second).sum(1, keepdim=True)
    lengths = aim.square().sum(1, keepdim=True)
    log_proposal = log_aimed(second, dots, lengths, widths).logsumexp(1) - math.log(WIDTHS)
    proposed = with_second_from_prior(proposed, ~split, prior, generator)
    return _Weights(proposed, second, prior.log_prob(second).sum(1) - log_proposal)
