"""The paper's births: each row may replace the factors that it alone uses by new ones from the prior."""

from __future__ import annotations

import torch
from torch import Generator, Tensor

from pyro_shuffle.ncfr.moves.columns import Rows
from pyro_shuffle.ncfr.parameters import Parameters
from pyro_shuffle.ops.buffet import draw_usage
from pyro_shuffle.ops.noise import normal, uniform

SPIKES = 2.0  # how many rows, on average, the spike-and-slab proposal offers exactly one factor


def replace_singletons(at: Parameters, rows: Rows, spike: float, penalty: float, generator: Generator) -> Tensor:
    """One Metropolis step for every row at once, with the factors' values integrated out. Gives the rows changed.

    `at` must hold all the slots, the empty ones in random order and with draws from the priors.

    Args:
        spike: the chance that a row is offered exactly one factor, and not a Poisson number.
        penalty: subtracted from the log acceptance ratio for each factor offered. Above 0, the move is not exact.
    """
    (chains, _, size), on = at.factors.shape, at.factors != 0
    rate = (at.alpha * at.concentration / (at.concentration + size - 1))[:, None].expand(chains, size)
    offered = torch.where(uniform(rate, generator) < spike, 1.0, torch.poisson(rate, generator))
    old, empty = on.sum(2) == 1, at.usage == 0
    place, totals = empty.cumsum(1), offered.cumsum(1)
    new = empty & (place <= totals[:, -1:])
    owner = torch.where(old, on.byte().argmax(2), torch.searchsorted(totals, place.to(totals.dtype))).clamp(
        max=size - 1
    )

    # What each slot's row has left once its singletons are off, as that slot sees it.
    loadings, kept = at.loadings / at.sigma[:, None], at.factors * ~old[..., None]
    gram, live = loadings @ loadings.mT, 1.0 if rows.live is None else rows.live.gather(1, owner)
    targets, others = (
        part.gather(2, owner[:, None].expand(-1, part.shape[1], -1)).mT for part in (rows.target(at), kept)
    )
    pulls = live * ((loadings * targets).sum(2) - (gram * others).sum(2))
    means = (at.slopes * rows.x.expand(chains, -1, -1).take_along_dim(owner[..., None], 1)).sum(2) + at.factor_mean

    # One matrix holds a block for each row's old factors and one for its new ones.
    together = (owner[..., None] == owner[:, None]) & (
        (old[..., None] & old[:, None]) | (new[..., None] & new[:, None])
    )
    precision = gram * together * (live if isinstance(live, float) else live[..., None])
    root = torch.linalg.cholesky_ex(precision + (1 / at.factor_variance).diag_embed()).L
    white = torch.linalg.solve_triangular(root, (pulls + means / at.factor_variance)[..., None], upper=False)
    gains = (white[..., 0].square() - means.square() / at.factor_variance - at.factor_variance.log()) / 2
    gains = gains - root.diagonal(0, 1, 2).log()
    log_ratio = torch.zeros_like(rate).scatter_add(1, owner, torch.where(new, gains, torch.where(old, -gains, 0.0)))
    held = torch.zeros_like(rate).scatter_add(1, owner, old.to(rate.dtype))
    if spike:  # how much likelier the proposal makes exactly one factor than the prior does
        log_ratio += torch.log1p(spike / (1 - spike) / (rate * (-rate).exp())) * ((held == 1) * 1 - (offered == 1) * 1)
    fits = totals[:, -1:] <= empty.sum(1, keepdim=True)
    accept = fits & (uniform(rate, generator).log() < log_ratio - penalty * offered)

    born, gone = (part & accept.gather(1, owner) for part in (new, old))
    values = torch.linalg.solve_triangular(root.mT, white + normal(white, generator), upper=True)
    at.factors = (at.factors * ~gone[..., None]).scatter_add(2, owner[..., None], values * born[..., None])
    usage = draw_usage(born.to(rate.dtype), size, at.concentration[:, None], generator)
    at.usage = torch.where(born | gone, usage, at.usage)
    return (accept & (offered + held > 0)).sum(1)
