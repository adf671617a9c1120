"""Per-row distributions whose entries are switched on or off, each column at its own rate."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from pyro.distributions import TorchDistribution, constraints
from torch import Tensor
from torch.distributions.constraints import Constraint
from torch.nn.functional import logsigmoid

from pyro_shuffle.ops.buffet import draw_nonempty, log_any, log_used
from pyro_shuffle.ops.noise import bulk_normal, uniform


class Spiked(Constraint):
    """Real numbers, among which 0 has a probability of its own. No gradient-based method can move such a site."""

    is_discrete = True

    def check(self, value: Tensor) -> Tensor:
        return value.isfinite()


class Switches(TorchDistribution):
    """A (rows, slots) matrix whose column k is Bernoulli(`usage[k]`).

    With `nonempty`, each column of positive usage is conditioned on having a 1, as those of a buffet are.
    """

    arg_constraints: dict[str, Any] = {}
    support = constraints.independent(constraints.boolean, 2)

    def __init__(self, usage: Tensor, rows: int, nonempty: bool) -> None:
        self.usage = usage
        self.nonempty = nonempty
        super().__init__(usage.shape[:-1], torch.Size((rows, usage.shape[-1])), validate_args=False)

    def expand(self, batch_shape: tuple[int, ...], _instance: Any = None) -> Switches:
        return Switches(self.usage.expand(*batch_shape, -1), self.event_shape[0], self.nonempty)

    @property
    def mean(self) -> Tensor:
        rate = self.usage
        if self.nonempty:
            rate = rate * (-log_used(self.usage, self.event_shape[0])).exp()
        return rate[..., None, :].expand(self.shape())

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        usage = self.usage[..., None, :]
        rows = self.event_shape[0]
        shape = self.shape(torch.Size(sample_shape))
        on = torch.rand(shape, dtype=usage.dtype, device=usage.device) < usage
        if self.nonempty:  # the first user is a truncated geometric draw, and later rows are free
            share = torch.rand((*shape[:-2], 1, shape[-1]), dtype=usage.dtype, device=usage.device)
            first = (torch.log1p(-share * log_used(usage, rows).exp()) / torch.log1p(-usage)).floor()
            first = first.clamp(max=rows - 1)
            row = torch.arange(rows, device=usage.device)[:, None]
            on = (usage > 0) & ((row == first) | (on & (row > first)))
        return on.to(usage.dtype)

    def log_prob(self, value: Tensor) -> Tensor:
        rows = self.event_shape[0]
        counts = value.sum(-2)
        total = torch.xlogy(counts, self.usage) + torch.special.xlog1py(rows - counts, -self.usage)
        if self.nonempty:
            total = torch.where((self.usage > 0) & (counts == 0), -torch.inf, total - log_used(self.usage, rows))
        return total.sum(-1)


class GatedSwitches(Switches):
    """As `Switches`, with each slot's log odds times its `gains`, and `shifts` (rows, slots) added."""

    def __init__(self, usage: Tensor, gains: Tensor, shifts: Tensor, nonempty: bool) -> None:
        super().__init__(usage, shifts.shape[-2], nonempty)
        self.gains = gains
        self.shifts = shifts
        self._used = usage[..., None, :] > 0
        self._log_odds = (torch.where(usage > 0, usage, 0.5).logit() * gains)[..., None, :] + shifts

    def expand(self, batch_shape: tuple[int, ...], _instance: Any = None) -> GatedSwitches:
        return GatedSwitches(self.usage.expand(*batch_shape, -1), self.gains, self.shifts, self.nonempty)

    @property
    def mean(self) -> Tensor:
        if not self.nonempty:
            return self._used * self._log_odds.sigmoid()
        log_nonempty = log_any(self._log_odds.mT, logsigmoid(-self._log_odds).sum(-2))
        return self._used * (logsigmoid(self._log_odds) - log_nonempty[..., None, :]).exp()

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        log_odds = self._log_odds.expand(self.shape(torch.Size(sample_shape)))
        on = draw_nonempty(log_odds.mT, None).mT if self.nonempty else uniform(log_odds, None) < log_odds.sigmoid()
        return (on & self._used).to(log_odds.dtype)

    def log_prob(self, value: Tensor) -> Tensor:
        counts = value.sum(-2)
        log_none = logsigmoid(-self._log_odds).sum(-2)
        total = (value * self._log_odds).sum(-2) + log_none
        if self.nonempty:
            total = torch.where(counts == 0, -torch.inf, total - log_any(self._log_odds.mT, log_none))
        if_empty_slot = torch.where(counts > 0, -torch.inf, 0.0)
        return torch.where(self.usage > 0, total, if_empty_slot).sum(-1)


class SpikeAndSlab(TorchDistribution):
    """A (rows, slots) matrix that is Normal(`loc`, `scale`) where `switches` are on, and 0 elsewhere."""

    arg_constraints: dict[str, Any] = {}
    support = constraints.independent(Spiked(), 2)

    def __init__(self, switches: Switches, loc: Tensor, scale: Tensor) -> None:
        self.switches = switches
        self.loc = loc
        self.scale = scale
        batch = torch.Size(np.broadcast_shapes(switches.batch_shape, loc.shape[:-2], scale.shape[:-2]))
        super().__init__(batch, switches.event_shape, validate_args=False)

    def expand(self, batch_shape: tuple[int, ...], _instance: Any = None) -> SpikeAndSlab:
        return SpikeAndSlab(self.switches.expand(batch_shape), self.loc, self.scale)

    @property
    def mean(self) -> Tensor:
        return self.switches.mean * self.loc

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        noise = bulk_normal(self.loc, None, *self.shape(torch.Size(sample_shape)))
        return self.switches.expand(self.batch_shape).sample(sample_shape) * (self.loc + self.scale * noise)

    def log_prob(self, value: Tensor) -> Tensor:
        on = (value != 0).to(value.dtype)
        slab_energy = ((value - self.loc) / self.scale).square() / 2 + (self.scale.log() + math.log(2 * math.pi) / 2)
        return self.switches.log_prob(on) - (on * slab_energy).sum((-1, -2))
