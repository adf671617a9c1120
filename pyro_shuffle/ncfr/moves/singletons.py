"""The paper's births: each row may replace the factors that it alone uses by new ones from the prior."""

from __future__ import annotations

import torch
from torch import Generator, Tensor

from pyro_shuffle.ncfr.moves.columns import Observations
from pyro_shuffle.ncfr.parameters import Parameters
from pyro_shuffle.ops.buffet import draw_usage
from pyro_shuffle.ops.noise import accepted, normal, uniform
from pyro_shuffle.ops.sums import scatter_add

SPIKES = 2.0  # how many rows, on average, the spike-and-slab proposal offers exactly one factor


def replace_singletons(
    params: Parameters, rows: Observations, spike: float, penalty: float, generator: Generator
) -> Tensor:
    """One Metropolis step for every row at once, with the factors' values integrated out. Gives the rows changed.

    Given the other rows, a row's number of singletons has the prior Poisson(ν), with `ν = αβ / (β + N − 1)`. It is
    offered j new ones, from the proposal `J = spike · δ_1 + (1 − spike) · Poisson(ν)`, for the i that it has. With r_n
    its residual without them, the acceptance ratio is

        f(r_n | new) / f(r_n | old)  ·  (Poisson(j) / J(j)) / (Poisson(i) / J(i))

    `params` must hold all the slots, the empty ones in random order and with draws from the priors.

    Args:
        spike: the chance that a row is offered exactly one factor, and not a Poisson number.
        penalty: subtracted from the log acceptance ratio for each factor offered. Above 0, the move is not exact.
    """
    chains, _, size = params.factors.shape
    rate = (params.alpha * params.concentration / (params.concentration + size - 1))[:, None].expand(chains, size)
    offered = torch.where(uniform(rate, generator) < spike, 1.0, torch.poisson(rate, generator))

    # The rows take the empty slots in turn. `owner` (B, W) is the row of each old or new singleton.
    on = params.factors != 0
    old = on.sum(2) == 1
    empty = params.usage == 0
    empty_rank = empty.cumsum(1)
    offered_so_far = offered.cumsum(1)
    new = empty & (empty_rank <= offered_so_far[:, -1:])
    new_owner = torch.searchsorted(offered_so_far, empty_rank.to(offered.dtype))
    owner = torch.where(old, on.byte().argmax(2), new_owner).clamp(max=size - 1)
    held = torch.zeros_like(rate).scatter_add(1, owner, old.to(rate.dtype))

    root, whitened, log_gains = _posterior(params, rows, owner, old, new)
    log_gains = torch.where(new, log_gains, torch.where(old, -log_gains, 0.0))
    log_ratio = scatter_add(torch.zeros_like(rate), 1, owner, log_gains)
    if spike:
        # J / Poisson is 1 − spike at every number but 1, where it is this much greater.
        log_excess = torch.log1p(spike / (1 - spike) / (rate * (-rate).exp()))
        log_ratio += log_excess * ((held == 1).long() - (offered == 1).long())
    fits = offered_so_far[:, -1:] <= empty.sum(1, keepdim=True)
    accept = fits & accepted(log_ratio - penalty * offered, generator)

    accepted_slots = accept.gather(1, owner)
    born = new & accepted_slots
    removed = old & accepted_slots
    values = torch.linalg.solve_triangular(root.mT, whitened + normal(whitened, generator), upper=True)
    params.factors = (params.factors * ~removed[..., None]).scatter_add(2, owner[..., None], values * born[..., None])
    usage = draw_usage(born.to(rate.dtype), size, params.concentration[:, None], generator)
    params.usage = torch.where(born | removed, usage, params.usage)
    return (accept & (offered + held > 0)).sum(1)


def _posterior(
    params: Parameters, rows: Observations, owner: Tensor, old: Tensor, new: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The singletons' values are Normal(P⁻¹ h, P⁻¹), with `P = Qᵀ Ψy⁻¹ Q + ψ⁻¹` and `h = Qᵀ Ψy⁻¹ r_n + μ / ψ`.

    One matrix P holds a block for each row's old factors and one for its new ones. Gives its Cholesky factor R,
    `R⁻¹ h`, and each slot's term of its block's log likelihood ratio against no factors, which is

        (hᵀ P⁻¹ h − log det P − Σ_k (μ_k² / ψ_k + log ψ_k)) / 2
    """

    def at_owners(values: Tensor) -> Tensor:
        """(B, W, M), from (B, M, N)."""
        return values.gather(2, owner[:, None].expand(-1, values.shape[1], -1)).mT

    gram = params.gram()
    variances = params.factor_variance
    targets = at_owners(rows.whitened(params))
    shared_factors = at_owners(params.factors * ~old[..., None])
    projections = (params.whitened_loadings() * targets).sum(2) - (gram * shared_factors).sum(2)
    inputs = rows.x.expand(len(owner), -1, -1).take_along_dim(owner[..., None], 1)
    means = (params.slopes * inputs).sum(2) + params.factor_mean

    same_row = owner[..., None] == owner[:, None]
    same_kind = (old[..., None] & old[:, None]) | (new[..., None] & new[:, None])
    precision = gram * (same_row & same_kind)
    if rows.observed is not None:
        observed = rows.observed.gather(1, owner)
        projections = projections * observed
        precision = precision * observed[..., None]
    root = torch.linalg.cholesky_ex(precision + (1 / variances).diag_embed()).L
    whitened = torch.linalg.solve_triangular(root, (projections + means / variances)[..., None], upper=False)
    log_gains = (whitened[..., 0].square() - means.square() / variances - variances.log()) / 2
    return root, whitened, log_gains - root.diagonal(0, 1, 2).log()
