"""The factors of any rows, given the shared sites: draws of them, and the rows' likelihood with them summed out."""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from torch import Generator, Tensor

from pyro_shuffle.compat import without_autograd
from pyro_shuffle.ncfr.moves.columns import Observations, draw_columns, project
from pyro_shuffle.ncfr.parameters import Parameters
from pyro_shuffle.ops.buffet import spiked_variance
from pyro_shuffle.ops.noise import uniform

_PASSES = 3  # Gibbs passes for a draw of the factors
_PASSES_IF_MISSING = 9
_PROPOSAL_PASSES = 16  # that estimate how often each switch is on
_SAMPLES = 32  # of the switches
_MOST_DEFENSIVE = 0.2  # the largest share of their proposal that ignores that estimate
_ENTRIES = 2_000_000  # that are held at once


def dense_means(params: Parameters, x: Tensor, y: Tensor) -> Tensor:
    """(B, W, n): the factors' posterior means if they were Normal. `y` (q, n) is standardised, with NaN if missing."""
    loadings = params.whitened_loadings()
    rates = params.log_odds(x).sigmoid()
    means_if_on = params.factor_means(x)
    means = rates * means_if_on
    variances = spiked_variance(rates, means_if_on, params.factor_variance[..., None]).mean(2)
    residuals = ((y - params.linear_part(x)) / params.sigma[..., None] - loadings.mT @ means).nan_to_num()
    precision = loadings @ loadings.mT + variances.clamp(min=1e-12).reciprocal().diag_embed()
    return means + torch.linalg.solve_ex(precision, loadings @ residuals).result


def draw_factors(params: Parameters, x: Tensor, y: Tensor, sparse: bool, passes: int, generator: Generator) -> Tensor:
    """Gibbs passes over `params.factors`, which they leave at the last. Gives how often each was on."""
    missing = y.isnan()
    complete = not bool(missing.any())
    times_on = torch.zeros_like(params.factors)
    is_blank = missing.all(0)
    observed = (~is_blank).double().expand(len(times_on), -1) if not complete and is_blank.any() else None
    rows = Observations.of(params, x, y[None], observed)
    with without_autograd():
        for _ in range(passes):
            if not complete:
                imputed = torch.where(missing, params.draw_outputs(x, generator), y)
                rows = rows._replace(y=imputed, projections=project(params, params.loadings, x, imputed))
            draw_columns(params, rows, sparse, generator, nonempty=False)
            times_on += params.factors != 0
    return times_on / passes


def with_factors(params: Parameters, x: Tensor, y: Tensor, sparse: bool, generator: Generator) -> Parameters:
    """`params` with nearly a posterior draw of these rows' factors."""
    params = replace(params, factors=dense_means(params, x, y))
    draw_factors(params, x, y, sparse, _PASSES_IF_MISSING if y.isnan().any() else _PASSES, generator)
    return params


def switch_proposal(posterior: Tensor, prior: Tensor, usage: Tensor) -> Tensor:
    """(B, n, W): the switches' chances for importance sampling, from an estimate of their `posterior` ones."""
    defensive = torch.where(usage[:, None] > 0, (prior + 0.5) / 2, 0.0)  # it keeps the weights bounded
    return posterior.lerp(defensive.expand_as(posterior), min(1 / usage.shape[1], _MOST_DEFENSIVE))


def log_likelihood(params: Parameters, x: Tensor, y: Tensor, sparse: bool, generator: Generator) -> Tensor:
    """(B, n): each row's log density in standardised units. The switches are summed by importance sampling.

    With r the row less its linear part, and over the factors that are on, let `P = Qᵀ Ψy⁻¹ Q + ψ⁻¹` and
    `h = Qᵀ Ψy⁻¹ r + μ / ψ`. Given the switches, the log density is that with all of them off, plus

        (hᵀ P⁻¹ h − log det P − Σ_k (μ_k² / ψ_k + log ψ_k)) / 2
    """
    observed = (~y.isnan()).double()
    loadings = params.whitened_loadings()
    slots = loadings.shape[1]
    residuals = ((y - params.linear_part(x)) / params.sigma[..., None]).nan_to_num()
    log_normalisers = 2 * params.sigma.log()[..., None] + math.log(2 * math.pi)
    all_off = -(residuals.square() + observed * log_normalisers).sum(1) / 2
    products = (loadings[:, :, None] * loadings[:, None]).flatten(1, 2)
    gram = (observed.T @ products.mT).unflatten(2, (slots, slots))  # for each row, over its observed cells
    means = params.factor_means(x).mT
    variances = params.factor_variance[:, None]
    information = (loadings @ residuals).mT + means / variances
    prior_terms = means.square() / variances + variances.log()

    def given(on: Tensor) -> Tensor:
        precision = gram * (on[..., None] * on[..., None, :]) + (on / variances + (1 - on)).diag_embed()
        root = torch.linalg.cholesky_ex(precision).L
        whitened = torch.linalg.solve_triangular(root, (on * information)[..., None], upper=False)[..., 0]
        return all_off + ((whitened.square() - on * prior_terms) / 2 - root.diagonal(0, 2, 3).log()).sum(2)

    if not sparse:
        return given(torch.ones_like(means))
    prior = params.log_odds(x).sigmoid().mT
    started = with_factors(params, x, y, sparse, generator)
    posterior = draw_factors(started, x, y, sparse, _PROPOSAL_PASSES, generator).mT
    proposal = switch_proposal(posterior, prior, params.usage)
    terms = []
    for _ in range(_SAMPLES):
        on = uniform(proposal, generator) < proposal
        weights = torch.where(on, prior / proposal, (1 - prior) / (1 - proposal))
        terms.append(given(on.double()) + weights.log().sum(2))
    return torch.stack(terms).logsumexp(0) - math.log(_SAMPLES)


def used_slots(params: Parameters) -> Parameters:
    """The shared fields, with as few empty slots as the batch allows."""
    return replace(params, factors=params.usage[..., None]).trimmed()


def rows_log_likelihood(params: Parameters, x: Tensor, y: Tensor, sparse: bool, generator: Generator) -> Tensor:
    """As `log_likelihood`, without the empty slots and in pieces of bounded size. `x` may be (B, n, d)."""
    params = used_slots(params)
    chains, slots = params.usage.shape
    size = max(1, _ENTRIES // (chains * (slots**2 + len(y))))
    parts = zip(x.split(size, -2), y.split(size, 1), strict=True)
    return torch.cat([log_likelihood(params, *part, sparse, generator) for part in parts], 1)
