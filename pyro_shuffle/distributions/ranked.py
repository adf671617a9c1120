"""A flexible regression for the outputs' normal scores, as a distribution on their observed values."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from pyro.distributions import constraints
from torch import Tensor
from torch.special import log_ndtr, ndtri

from pyro_shuffle.distributions.background import WithBackground
from pyro_shuffle.ops.linking.warp import KNOTS, PIECE_MOMENTS, WARP_BASIS

_END = 30.0  # stands for an infinite score
_NARROW = 0.05  # an interval of scores below this width counts as its middle
_QUANTILES = 32  # over which the mean is taken


@dataclass(frozen=True, eq=False)
class Levels:
    """The V distinct values of the outputs, each with the interval of a standard Normal that has its share of them.

    A value that occurs once, or whose interval is narrow, is scored by the density at its middle. Its two ends are
    then equal. One that fills most of a group keeps its interval, however narrow.
    """

    values: Tensor  # (V,) rising
    log_share: Tensor
    lower: Tensor
    upper: Tensor
    cuts: Tensor  # (V - 1,) the scores between neighbouring values
    has_ties: bool  # whether any value counts by its interval
    is_boolean: bool  # whether every value is 0 or 1

    @classmethod
    def of(cls, y: Tensor, groups: Tensor | None = None) -> Levels:
        """For outputs (N,) in which NaN is missing, and the codes of their groups."""
        seen = ~y.isnan()
        values, level, counts = y[seen].unique(return_inverse=True, return_counts=True)
        share = counts.double() / counts.sum()
        up_to = counts.cumsum(0).double() / counts.sum()
        cuts = ndtri(up_to[:-1])
        end = cuts.new_full((1,), _END)
        lower = torch.cat([-end, cuts])
        upper = torch.cat([cuts, end])
        # The warp's slope jumps at its knots. So the median must be exactly 0, and no precision may round across one.
        middle = ndtri((counts.cumsum(0) - counts.double() / 2) / counts.sum()).float().double()
        is_tied = (counts > 1) & (upper - lower >= _NARROW)
        if groups is not None:
            is_tied[_filling_a_group(level, groups[seen])] = True
        return cls(
            values=values,
            log_share=share.log(),
            lower=torch.where(is_tied, lower, middle),
            upper=torch.where(is_tied, upper, middle),
            cuts=cuts,
            has_ties=bool(is_tied.any()),
            is_boolean=bool(((values == 0) | (values == 1)).all()),
        )

    @classmethod
    def kaplan_meier(cls, codes: Tensor, is_seen: Tensor, groups: Tensor | None = None) -> Levels:
        """For a time that the outputs with the code v show if `is_seen[v]`, and otherwise only bound from below.

        `codes` (N,) rise with the time, and are the levels' values. A seen time has its step of the Kaplan-Meier
        curve. A bound has all that is left of the curve, so its interval reaches the top and overlaps others.
        """
        counts = torch.bincount(codes).double()
        hazard = is_seen * counts / counts.flip(0).cumsum(0).flip(0)
        after = (1 - hazard).cumprod(0)
        before = torch.cat([after.new_ones(1), after[:-1]])
        share = torch.where(is_seen, before * hazard, before)
        lower = -ndtri(before).clamp(-_END, _END)
        upper = -ndtri(before - share).clamp(-_END, _END)
        middle = -ndtri(before - share / 2).round(decimals=6).float().double()
        is_tied = ~is_seen | ((share * len(codes) > 1.5) & (upper - lower >= _NARROW))
        if groups is not None:
            is_tied[_filling_a_group(codes, groups)] = True
        return cls(
            values=torch.arange(len(counts), device=codes.device).double(),
            log_share=share.log(),
            lower=torch.where(is_tied, lower, middle),
            upper=torch.where(is_tied, upper, middle),
            cuts=lower[1:],
            has_ties=bool(is_tied.any()),
            is_boolean=False,
        )

    def index(self, value: Tensor) -> Tensor:
        """The level of each value. One that was not observed takes the next above it."""
        return torch.searchsorted(self.values[:-1].to(value), value.contiguous())


def _filling_a_group(level: Tensor, groups: Tensor) -> Tensor:
    """The levels that most of some group's outputs share. Their density has no bound as that group's spread shrinks."""
    (group, levels), counts = torch.stack([groups, level]).unique(dim=1, return_counts=True)
    return levels[(counts > 1) & (2 * counts > torch.bincount(groups)[group])]


class Warp(NamedTuple):
    """A rising, piecewise linear function T, scaled so that T(s) has mean 0 and variance 1 for a standard Normal s."""

    intercepts: Tensor  # (..., pieces)
    slopes: Tensor

    @classmethod
    def of(cls, coef: Tensor) -> Warp:
        """`coef` (..., WAVES) weighs the cosines that make up the log slope. With zeros, T(s) = s."""
        slopes = (coef @ coef.new_tensor(WARP_BASIS).T).exp()
        steps = (slopes[..., :-1] - slopes[..., 1:]) * coef.new_tensor(KNOTS)
        intercepts = torch.cat([torch.zeros_like(steps[..., :1]), steps.cumsum(-1)], -1)
        mass, first, second = coef.new_tensor(PIECE_MOMENTS).T
        mean = (intercepts * mass + slopes * first).sum(-1, keepdim=True)
        square = (intercepts**2 * mass + 2 * intercepts * slopes * first + slopes**2 * second).sum(-1, keepdim=True)
        sd = (square - mean**2).sqrt()
        return cls((intercepts - mean) / sd, slopes / sd)

    def __call__(self, score: Tensor) -> tuple[Tensor, Tensor]:
        """T at each score, and its slope there."""
        piece = torch.searchsorted(score.new_tensor(KNOTS), score.contiguous(), right=True)
        slope = self.slopes[piece]
        return self.intercepts[piece] + slope * score, slope

    def inverse(self, warped: Tensor) -> Tensor:
        corners = self.intercepts[1:] + self.slopes[1:] * warped.new_tensor(KNOTS)
        piece = (warped[..., None] > corners).sum(-1)
        return (warped - self.intercepts[piece]) / self.slopes[piece]


class Strangers(NamedTuple):
    """What an output with no partner looks like, at each input's group."""

    locality: Tensor  # the chance that its warped score is Normal(mean, sd), and not that of any output at random
    mean: Tensor
    sd: Tensor


class RankedOutputs(WithBackground):
    """A distribution on `levels.values`, whose warped normal score is a mixture of two Normals with one mean.

    Only the order of the outputs matters, so it serves amounts, counts, grades and binary outputs alike.

    Args:
        levels: the outputs' distinct values.
        warp: from normal scores to the scale on which the noise is Normal.
        loc: each row's mean on that scale.
        scale: each row's standard deviation there.
        tail: the share of rows whose noise is wider, and the factor by which. None if there are none.
        strangers: None if an output with no partner is like any output at random.
    """

    arg_constraints: dict[str, Any] = {}

    def __init__(
        self,
        levels: Levels,
        warp: Warp,
        loc: Tensor,
        scale: Tensor,
        tail: tuple[Tensor, Tensor] | None = None,
        strangers: Strangers | None = None,
    ) -> None:
        self.levels = levels
        self.warp = warp
        self.loc, self.scale = torch.broadcast_tensors(loc, scale)
        self.tail = tail
        self.strangers = strangers
        super().__init__(self.loc.shape, validate_args=False)

    def expand(self, batch_shape: tuple[int, ...], _instance: Any = None) -> RankedOutputs:
        loc = self.loc.expand(batch_shape)
        return RankedOutputs(self.levels, self.warp, loc, self.scale, self.tail, self.strangers)

    @constraints.dependent_property
    def support(self) -> constraints.Constraint:
        return constraints.boolean if self.levels.is_boolean else constraints.real

    def log_prob(self, value: Tensor) -> Tensor:
        level = self.levels.index(value)
        core = self._log_mass(level, self.loc, self.scale)
        if self.tail is None:
            return core
        share, factor = self.tail
        return log_mixture(share, self._log_mass(level, self.loc, self.scale * factor), core)

    def background_log_prob(self, value: Tensor) -> Tensor:
        if self.strangers is None:
            return self.log_share(value)
        return log_mixture(self.strangers.locality, self.of_strangers().log_prob(value), self.log_share(value))

    def log_share(self, value: Tensor) -> Tensor:
        """The log probability of each value among the outputs at large."""
        return self.levels.log_share.to(self.loc)[self.levels.index(value)]

    def of_strangers(self) -> RankedOutputs:
        """The distribution of an output that has no partner, but is like those of its group."""
        assert self.strangers is not None
        return RankedOutputs(self.levels, self.warp, self.strangers.mean.expand(self.batch_shape), self.strangers.sd)

    def sample_at_large(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        return self._value_at(self.loc.new_empty((*sample_shape, *self.batch_shape)).normal_())

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        noise = self.loc.new_empty((*sample_shape, *self.batch_shape)).normal_()
        if self.tail is not None:
            share, factor = self.tail
            noise = torch.where(torch.rand_like(noise) < share, noise * factor, noise)
        return self._value_at(self.warp.inverse(self.loc + self.scale * noise))

    def sample_background(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        score = self.loc.new_empty((*sample_shape, *self.batch_shape)).normal_()
        if self.strangers is not None:
            near = self.warp.inverse(self.strangers.mean + self.strangers.sd * score)
            score = torch.where(torch.rand_like(score) < self.strangers.locality, near, score)
        return self._value_at(score)

    @property
    def mean(self) -> Tensor:
        """By the midpoint rule over the noise's quantiles."""
        noise = ndtri(self.loc.new_tensor((np.arange(_QUANTILES) + 0.5) / _QUANTILES))

        def under(scale: Tensor) -> Tensor:
            return self._value_at(self.warp.inverse(self.loc[..., None] + scale[..., None] * noise)).mean(-1)

        if self.tail is None:
            return under(self.scale)
        share, factor = self.tail
        return (1 - share) * under(self.scale) + share * under(self.scale * factor)

    def _value_at(self, score: Tensor) -> Tensor:
        return self.levels.values.to(score)[torch.searchsorted(self.levels.cuts.to(score), score.contiguous())]

    def _log_mass(self, level: Tensor, mean: Tensor, sd: Tensor) -> Tensor:
        """The log probability of each level, if the warped score is Normal(mean, sd)."""
        levels = self.levels
        lower = levels.lower.to(mean)
        warped, slope = self.warp(lower)
        low = (warped[level] - mean) / sd
        # A level's share of a standard Normal, times the ratio of the two densities at its middle.
        at_middle = (levels.log_share.to(mean) + slope.log() + lower**2 / 2)[level] - sd.log() - low**2 / 2
        if not levels.has_ties:
            return at_middle
        is_tied = (levels.lower < levels.upper)[level]
        high = (self.warp(levels.upper.to(mean))[0][level] - mean) / sd
        return torch.where(is_tied, _log_normal_mass(low, torch.where(is_tied, high, low + 1)), at_middle)


def _log_normal_mass(low: Tensor, high: Tensor) -> Tensor:
    """log(Φ(high) - Φ(low)), taken in the left tail, where it is accurate."""
    is_right = low + high > 0
    larger = log_ndtr(torch.where(is_right, -low, high))
    smaller = log_ndtr(torch.where(is_right, -high, low))
    return larger + (-(smaller - larger).clamp(max=-1e-12).expm1()).log()


def log_mixture(share: Tensor, log_first: Tensor, log_second: Tensor) -> Tensor:
    """log(share · first + (1 - share) · second), with a finite gradient where the share is 0."""
    log_share = torch.where(share > 0, share.clamp(min=1e-30).log(), -math.inf)
    return torch.logaddexp(log_share + log_first, (-share).log1p() + log_second)
