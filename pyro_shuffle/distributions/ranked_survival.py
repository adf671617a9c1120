"""Right-censored outputs (time, event), as the earlier of two ranked times: that of the event, and that of censoring.

Both times may depend on the inputs, and are independent given them. When the end of follow-up depends on the inputs, as
under staggered entry, it says who an output belongs to. Pairings that ignored it would bias the hazard ratios.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from pyro.distributions import constraints
from torch import Tensor

from pyro_shuffle.distributions.background import WithBackground
from pyro_shuffle.distributions.ranked import Levels, RankedOutputs, log_mixture


@dataclass(frozen=True, eq=False)
class SurvivalLevels:
    """The V distinct outputs in order of time, with an event before a censoring. An output's *code* is its place.

    The `Levels` of each time are on those codes. An output's two shares multiply to its share of the data.
    """

    values: Tensor  # (V, 2)
    of_event: Levels
    of_censoring: Levels | None  # None if follow-up ends at one time for everybody, which says nothing of the pairs

    @classmethod
    def of(cls, y: Tensor, groups: Tensor | None = None) -> SurvivalLevels:
        """For outputs (N, 2) in which NaN is missing, and the codes of their groups."""
        seen = ~y.isnan().any(1)
        negated, codes = (y[seen] * y.new_tensor([1, -1])).unique(dim=0, return_inverse=True)
        is_event = negated[:, 1] != 0
        groups = None if groups is None else groups[seen]
        return cls(
            values=torch.stack([negated[:, 0], is_event.to(y.dtype)], 1),
            of_event=Levels.kaplan_meier(codes, is_event, groups),
            of_censoring=None if is_event[:-1].all() else Levels.kaplan_meier(codes, ~is_event, groups),
        )

    def code(self, value: Tensor) -> Tensor:
        """Of outputs (..., 2), as floats. One that was not observed takes a neighbour's."""
        times = self.values[:, 0].to(value).contiguous()
        time = value[..., 0].contiguous()
        first = torch.searchsorted(times, time)
        last = torch.searchsorted(times, time, right=True) - 1
        return torch.where(value[..., 1] > 0, first, last).clamp(0, len(times) - 1).to(value.dtype)

    def on_a_line(self, value: Tensor) -> Tensor:
        """A number for each output (..., 2), such that neighbours say much the same. NaN if it is missing.

        The events come first, from early to late. The censored times follow from late to early, since the longest of
        those is the most like a late event.
        """
        code = self.code(value.nan_to_num()).double()
        place = torch.where(value[..., 1] > 0, code, 2 * len(self.values) - code)
        return place.masked_fill(value.isnan().any(-1), torch.nan)


class Censoring(NamedTuple):
    """The time at which a true pair's follow-up ends."""

    fn: RankedOutputs  # on the codes
    at_random: Tensor  # the chance that it has nothing to do with the input, as when somebody drops out


class RankedSurvival(WithBackground):
    """A distribution on `levels.values`. `event` is that of the event's time, on the codes.

    An output with no partner is like its group's in both times, or in neither. The chance is that of `event.strangers`.
    """

    arg_constraints: dict[str, Any] = {}
    support = constraints.real_vector

    def __init__(self, levels: SurvivalLevels, event: RankedOutputs, censoring: Censoring | None) -> None:
        self.levels = levels
        self.event = event
        self.censoring = censoring
        self._times = [event] if censoring is None else [event, censoring.fn]
        super().__init__(event.batch_shape, torch.Size([2]), validate_args=False)

    def expand(self, batch_shape: tuple[int, ...], _instance: Any = None) -> RankedSurvival:
        censoring = self.censoring and self.censoring._replace(fn=self.censoring.fn.expand(batch_shape))
        return RankedSurvival(self.levels, self.event.expand(batch_shape), censoring)

    def log_prob(self, value: Tensor) -> Tensor:
        code = self.levels.code(value)
        log_prob = self.event.log_prob(code)
        if self.censoring is None:
            return log_prob
        fn, at_random = self.censoring
        return log_prob + log_mixture(at_random, fn.log_share(code), fn.log_prob(code))

    def background_log_prob(self, value: Tensor) -> Tensor:
        code = self.levels.code(value)
        at_large = torch.stack([fn.log_share(code) for fn in self._times]).sum(0)
        if self.event.strangers is None:
            return at_large
        near = torch.stack([fn.of_strangers().log_prob(code) for fn in self._times]).sum(0)
        return log_mixture(self.event.strangers.locality, near, at_large)

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        codes = [self.event.sample(sample_shape)]
        if self.censoring is not None:
            fn, at_random = self.censoring
            is_random = torch.rand_like(codes[0]) < at_random
            codes.append(torch.where(is_random, fn.sample_at_large(sample_shape), fn.sample(sample_shape)))
        return self._earliest(codes)

    def sample_background(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        codes = [fn.sample_at_large(sample_shape) for fn in self._times]
        if self.event.strangers is not None:
            is_near = torch.rand_like(codes[0]) < self.event.strangers.locality
            near = [fn.of_strangers().sample(sample_shape) for fn in self._times]
            codes = [torch.where(is_near, *options) for options in zip(near, codes, strict=True)]
        return self._earliest(codes)

    def _earliest(self, codes: list[Tensor]) -> Tensor:
        return self.levels.values.to(codes[0])[torch.stack(codes).amin(0).long()]
