"""The density of each output, with its factors, at each input, as one matrix product."""

from __future__ import annotations

import torch
from torch import Generator, Tensor
from torch.nn.functional import softplus

from pyro_shuffle.ncfr.parameters import Parameters
from pyro_shuffle.ops.noise import uniform

_ENTRIES = 4_000_000  # of a table of pairs that are held at once
_LOWEST = -60  # log density below the best; an exponential that underflows is slow


def pair_vectors(params: Parameters, x: Tensor, y: Tensor, missing: Tensor | None) -> tuple[Tensor, Tensor]:
    """Vectors for the outputs (B, n, D) and for the inputs `x` (B, m, D), whose product is the log density of an output
    and its factors at an input, less a term for the output alone. That of a wholly `missing` output is 0.

    `params.factors` must be those of the outputs `y` (q, n). With ℓ the input's linear part, and r the output less
    what its factors add, the product is

        Σ_k s_k (z_k μ_k − μ_k² / 2) / ψ_k  +  Σ_j (r_j ℓ_j − ℓ_j² / 2) / σ_j²  +  Σ_k (s_k logit p_k + log(1 − p_k)),

    where j runs over the observed cells, and the last sum is there only if the gates depend on the inputs.
    """
    on = (params.factors != 0).double()
    factor_precisions = on / params.factor_variance[..., None]
    means = params.factor_means(x)
    linear = params.linear_part(x)
    precisions = params.sigma.pow(-2)[..., None]
    weighted_residuals = torch.baddbmm(y, params.loadings.mT, params.factors, alpha=-1).mul_(precisions)

    # Each term is the output's part and the input's.
    terms = [(params.factors * factor_precisions, means), (-0.5 * factor_precisions, means.square())]
    if missing is None:
        terms.append((weighted_residuals, linear))
        input_alone = (-0.5 * precisions).mT @ linear.square()
    else:
        terms.append((weighted_residuals * ~missing, linear))
        terms.append((-0.5 * precisions * ~missing, linear.square()))
        input_alone = torch.zeros_like(means[:, :1])
    if params.gated:
        log_odds = params.log_odds(x)
        terms.append((on, log_odds.nan_to_num(neginf=0.0)))
        input_alone = input_alone - softplus(log_odds, threshold=40).sum(1, keepdim=True)
    terms.append((torch.ones_like(on[:, :1]), input_alone))

    output_vectors = torch.cat([output_part.mT for output_part, _ in terms], 2)
    input_vectors = torch.cat([input_part.mT for _, input_part in terms], 2)
    if missing is not None:
        output_vectors = output_vectors * ~missing.all(-2)[..., None]
    return output_vectors, input_vectors


def draw_among(output_vectors: Tensor, input_vectors: Tensor, generator: Generator) -> tuple[Tensor, Tensor]:
    """For each output, the log of its densities' sum over all the inputs, and an input drawn in proportion to them."""
    log_totals = []
    drawn = []
    for part in output_vectors.split(max(1, _ENTRIES // input_vectors.shape[:2].numel()), 1):
        scores = part @ input_vectors.mT
        top = scores.amax(2, keepdim=True)
        cumulative = scores.sub_(top).clamp_(min=_LOWEST).exp_().cumsum_(2)
        total = cumulative[..., -1:]
        log_totals.append((total.log() + top)[..., 0])
        drawn.append(torch.searchsorted(cumulative, uniform(top, generator) * total)[..., 0])
    return torch.cat(log_totals, 1), torch.cat(drawn, 1)
