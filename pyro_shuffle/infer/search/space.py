"""Which numbers a search moves, and where it starts them."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_shuffle.infer.starts import seen_sites
from pyro_shuffle.models.mismatch import SITES
from pyro_shuffle.program.failures import unless_undefined
from pyro_shuffle.program.target import Run, Target

_MOST_MOVED = 128  # numbers. Larger sites are held
_MOST_SCALES = 8  # numbers. More, such as a scale for each coefficient, make too many peaks
_MOST_SETTINGS = 8  # of the discrete sites together, for each to be searched
_DRAWS = 64  # that measure a prior's spread
_MODERATE = 1.5  # the spread to which a vague prior is narrowed for some of the starts
_NARROWING = (0.0, 1.0, 0.0, 0.5)  # how far, in turn
_FURTHEST = 6.0  # from its middle, for the logarithm or logit of a bounded site


class Space(NamedTuple):
    """A point's entries are moved by the search, switched between its starts, or held at the prior's middle.

    Held are the per-row sites, the rates of false pairs, and discrete sites with many values. So are the scales of
    other sites at first, since a scale's joint optimum is the neck of a funnel, which is high but holds no mass.
    """

    middle: Tensor  # (P,)
    moved: Tensor  # places in a point
    switched: Tensor
    scales: Tensor  # those that a search can move once it has a `Blur` of the entries that they scale
    scaled: Tensor

    @classmethod
    def of(cls, target: Target) -> Space:
        middle = target.first_point(0.0)
        shared = [name for name in target.sites if name not in (*target.per_row, *SITES)]
        continuous = [name for name in shared if target.sites[name].discrete is None]
        seen = seen_sites(target)
        scales = [name for name in continuous if name not in seen and _may_be_a_scale(target, middle, name)]
        moved = _smallest(target, [name for name in continuous if name not in scales])
        scaled = _scaled_by(target, middle, scales)
        if len(target.indices(scales)) > _MOST_SCALES or not set(scaled) <= set(moved):
            scales = []
        discrete = [name for name in shared if name not in continuous and not target.sites[name].spiked]
        if discrete and _count_settings(target, middle, discrete) > _MOST_SETTINGS:
            discrete = []
        return cls(middle, *map(target.indices, (moved, discrete, scales, scaled)))

    def with_scales(self) -> Space:
        """The space in which the scales move too."""
        return self._replace(moved=torch.cat([self.moved, self.scales]).sort().values)

    def searched_sites(self, target: Target) -> tuple[str, ...]:
        """Those that are moved or switched."""
        own = torch.cat([self.moved, self.switched])
        return tuple(name for name in target.sites if torch.isin(target.indices([name]), own).any())

    def held_sites(self, target: Target) -> tuple[str, ...]:
        """The others, but for the rates of false pairs."""
        searched = self.searched_sites(target)
        return tuple(name for name in target.sites if name not in (*searched, *SITES))

    @property
    def holds_some(self) -> bool:
        return len(self.moved) + len(self.switched) < len(self.middle)

    def held(self, points: Tensor) -> Tensor:
        """`points` (L, P), with the held entries at their middle."""
        own = torch.cat([self.moved, self.switched])
        return self.middle.expand_as(points).index_copy(1, own, points[:, own])

    def origins(self, target: Target, count: int) -> tuple[Tensor, Tensor]:
        """`count` points from the prior, and the spread (count, moved) with which each was drawn.

        Each site is drawn given the middle of the others. Half of the points come from a narrower prior, since nearly
        all the draws of a vague one overflow.
        """
        run = target.sample()[0].run(self.middle)
        parts = [
            self.middle[target.indices([name])].expand(count + _DRAWS, -1)
            if name in target.per_row
            else _prior_draws(target, run, self.middle, name, count + _DRAWS)
            for name in target.sites
        ]
        draws = self.held(torch.cat(parts, 1))
        middle = self.middle[self.moved]
        offsets = (draws[:, self.moved] - middle).nan_to_num(0.0, _FURTHEST, -_FURTHEST)
        bounded = target.indices([name for name, site in target.sites.items() if site.bounded])
        offsets = torch.where(torch.isin(self.moved, bounded), offsets.clamp(-_FURTHEST, _FURTHEST), offsets)
        spread = 1.5 * offsets.abs().median(0).values
        spread = torch.where(spread > 0, spread, 1.0)
        narrowing = spread.new_tensor(_NARROWING).repeat(math.ceil(count / len(_NARROWING)))[:count, None]
        factors = (spread / _MODERATE).clamp(min=1) ** -narrowing
        return draws[:count].index_copy(1, self.moved, middle + factors * offsets[:count]), factors * spread


def _prior_draws(target: Target, run: Run, middle: Tensor, name: str, count: int) -> Tensor:
    """(count, size): a site's part of a point. Where there is no prior to draw from, they surround its middle."""
    try:
        values = run.fns[name].sample(torch.Size([count]))
    except (KeyError, NotImplementedError):  # a `pyro.param`, or an improper prior
        centre = middle[target.indices([name])]
        noise = torch.randn(count, len(centre), dtype=centre.dtype, device=centre.device)
        return centre + _MODERATE * noise * (target.sites[name].discrete is None)
    raws = run.inverses[name](values) if name in run.inverses else values
    return raws.reshape(count, -1).to(middle)


def _smallest(target: Target, names: list[str]) -> list[str]:
    """As many of those sites as a search can move."""
    by_size = sorted(names, key=lambda name: target.sites[name].shape.numel())
    totals = itertools.accumulate(target.sites[name].shape.numel() for name in by_size)
    return [name for name, total in zip(by_size, totals, strict=True) if total <= _MOST_MOVED]


def _count_settings(target: Target, middle: Tensor, names: list[str]) -> int:
    """How many different ones some draws of those discrete sites have."""
    run = target.sample()[0].run(middle)
    draws = torch.cat([_prior_draws(target, run, middle, name, _DRAWS) for name in names], 1)
    return len(draws.unique(dim=0))


def _may_be_a_scale(target: Target, middle: Tensor, name: str) -> bool:
    """Whether the site is bounded, or changes the curvature of the other sites' prior."""
    if target.sites[name].bounded:
        return True
    some = target.sample()[0]
    others = [other for other in target.continuous if other != name]
    step = torch.zeros_like(middle).index_fill(0, target.indices(others), 0.5) * torch.randn_like(middle)

    def bend(point: Tensor) -> Tensor:
        below, here, above = (some.run(point + sign * step).log_prior for sign in (-1, 0, 1))
        return below + above - 2 * here

    with unless_undefined():
        return not torch.isclose(bend(middle), bend(_raised(middle, target.indices([name]))), 1e-2, 1e-3)
    return False


def _scaled_by(target: Target, middle: Tensor, scales: list[str]) -> list[str]:
    """The other continuous sites whose priors those `scales` change."""
    if not scales:
        return []
    some = target.sample()[0]
    before = some.run(middle).terms
    others = [name for name in target.continuous if name not in scales and name in before]
    with unless_undefined():
        after = some.run(_raised(middle, target.indices(scales))).terms
        return [name for name in others if not before[name].equal(after[name])]
    return others


def _raised(point: Tensor, places: Tensor) -> Tensor:
    return point.index_add(0, places, torch.ones_like(point[places]))
