"""The sites of `NCFR` for a batch of chains, in float64 and in units that standardise x and y."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace

import torch
from torch import Generator, Tensor

from pyro_shuffle.ncfr.weight_prior import WeightPrior
from pyro_shuffle.ops.buffet import gate_gain
from pyro_shuffle.ops.noise import bulk_normal

# The fields that have a value for each slot.
_SLOTTED = (
    "usage",
    "loadings",
    "slopes",
    "factor_mean",
    "factor_variance",
    "loading_variance",
    "gate_slopes",
    "gate_variance",
    "factors",
)


@dataclass
class Parameters:
    """B chains, with W slots, N rows, d inputs and q outputs. Updates replace the fields, or write to them."""

    usage: Tensor  # (B, W): 0 for an empty slot, and 1 for a dense factor
    loadings: Tensor  # (B, W, q)
    slopes: Tensor  # (B, W, d)
    factor_mean: Tensor  # (B, W)
    factor_variance: Tensor  # (B, W)
    loading_variance: Tensor  # (B, W)
    loading_share: Tensor  # (B, 1): that of the sparse loadings that are on; (B, 0) if they are Normal
    gate_slopes: Tensor  # (B, W, d), or (B, W, 0) for constant gates
    gate_variance: Tensor  # (B, W): 0 if the slopes have another prior
    factors: Tensor  # (B, W, N), by input row: 0 where a row does not use a factor
    phantom: Tensor  # (B, N): the input that stands in for each row's, or `NO_PHANTOM`; (B, 0) with no false pairs
    direct: Tensor  # (B, q, d)
    baseline: Tensor  # (B, q)
    sigma: Tensor  # (B, q)
    slope_variance: Tensor  # (B,), like the rest
    direct_variance: Tensor
    gate_median: Tensor
    alpha: Tensor
    concentration: Tensor

    @property
    def gated(self) -> bool:
        return self.gate_slopes.shape[2] > 0

    @property
    def loading_prior(self) -> WeightPrior:
        share = self.loading_share[..., None] if self.loading_share.shape[1] else None
        return WeightPrior(self.loading_variance[..., None], share)

    @property
    def gate_gains(self) -> Tensor:
        return gate_gain(self.gate_variance * self.gate_slopes.shape[2])

    def log_odds(self, x: Tensor) -> Tensor:
        """(B, W, N), or (B, W, 1) for constant gates: those of each row using each factor."""
        log_odds = self.usage.logit()[..., None]
        if not self.gated:
            return log_odds
        return (self.gate_slopes @ x.mT).addcmul_(log_odds, self.gate_gains[..., None])

    def whitened_loadings(self) -> Tensor:
        """(B, W, q): the loadings over sigma."""
        return self.loadings / self.sigma[:, None]

    def gram(self) -> Tensor:
        """(B, W, W): their products with each other, `q_jᵀ Ψy⁻¹ q_k`."""
        whitened = self.whitened_loadings()
        return whitened @ whitened.mT

    def factor_means(self, x: Tensor) -> Tensor:
        """(B, W, N): each factor's mean where it is on."""
        return (self.slopes @ x.mT).add_(self.factor_mean[..., None])

    def linear_part(self, x: Tensor) -> Tensor:
        """(B, q, N): the outputs' mean with all factors off."""
        return (self.direct @ x.mT).add_(self.baseline[..., None])

    def factor_part(self) -> Tensor:
        """(B, q, N): what the factors add to it."""
        return self.loadings.mT @ self.factors

    def draw_outputs(self, x: Tensor, generator: Generator) -> Tensor:
        means = self.linear_part(x).baddbmm_(self.loadings.mT, self.factors)
        return means.addcmul_(self.sigma[..., None], bulk_normal(means, generator))

    def take(self, slots: Tensor) -> Parameters:
        """A copy of the slots (B, M) of each chain. It shares the other fields."""
        chains = torch.arange(len(slots), device=slots.device)[:, None]
        return replace(self, **{name: getattr(self, name)[chains, slots] for name in _SLOTTED})

    def packed(self) -> Parameters:
        """A copy in which each chain's factors, in their order, come before its empty slots."""
        return self.take(self._used_first())

    def trimmed(self) -> Parameters:
        """The same, with as few empty slots as the batch allows, and at least one slot."""
        width = max(int((self.usage > 0).sum(1).max()), 1)
        return self.take(self._used_first()[:, :width])

    def _used_first(self) -> Tensor:
        return (self.usage == 0).byte().argsort(dim=1, stable=True)

    def first(self, count: int) -> Parameters:
        """A view of the first slots, through which they can be written."""
        return replace(self, **{name: getattr(self, name)[:, :count] for name in _SLOTTED})

    def within(self, whole: Parameters, slots: Tensor) -> Parameters:
        """These fields, with the slots put back at `slots` (B, W) among those of `whole`; but for the factors."""
        chains = torch.arange(len(slots), device=slots.device)[:, None]
        slotted = {
            name: getattr(whole, name).index_put((chains, slots), getattr(self, name))
            for name in _SLOTTED
            if name != "factors"
        }
        return replace(self, **slotted)

    def put(self, slots: Tensor, other: Parameters, accept: Tensor) -> None:
        """Write the slots of `other` into `slots` (B, M), for the chains that `accept`."""
        chains = torch.arange(len(slots), device=slots.device)[:, None]
        for name in _SLOTTED:
            field = getattr(self, name)
            new = getattr(other, name)
            where = accept[:, None] if new.dim() == 2 else accept[:, None, None]
            field[chains, slots] = torch.where(where, new, field[chains, slots])


SHARED = tuple(field.name for field in fields(Parameters) if field.name not in ("factors", "phantom"))
"""The fields that all rows share."""
