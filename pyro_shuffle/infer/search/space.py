"""Which numbers a search moves, and where it starts them."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_shuffle.infer.starts import seen_sites
from pyro_shuffle.models.mismatch import SITES
from pyro_shuffle.program.target import Run, Target

_MOST_MOVED = 128  # numbers. Larger sites are held
_MOST_SETTINGS = 8  # of the discrete sites together, for each to be searched
_DRAWS = 64  # that measure a prior's spread
_MODERATE = 1.5  # the spread to which a vague prior is narrowed for some of the starts
_NARROWING = (0.0, 1.0, 0.0, 0.5)  # how far, in turn
_FURTHEST = 6.0  # from its middle, for the logarithm or logit of a bounded site


class Space(NamedTuple):
    """A point's entries are moved by the search, switched between its starts, or held at the prior's middle.

    Held are the per-row sites, the rates of false pairs, discrete sites with many values, and the scales of other
    sites. A scale's joint optimum is the neck of a funnel, which is high but holds no mass.
    """

    middle: Tensor  # (P,)
    moved: Tensor  # places in a point
    switched: Tensor
    too_large: tuple[str, ...]  # the continuous sites that are held for their size, or for being per-row

    @classmethod
    def of(cls, target: Target) -> Space:
        middle = target.first_point(0.0)
        some = target.sample()[0]
        seen = seen_sites(target)
        shared = {name: site for name, site in target.sites.items() if name not in (*target.per_row, *SITES)}
        moved = []
        too_large = [name for name, site in target.sites.items() if name in target.per_row and site.discrete is None]
        size = 0
        for name in sorted(shared, key=lambda name: shared[name].shape.numel()):
            site = shared[name]
            if site.discrete is not None:
                continue
            if size + site.shape.numel() > _MOST_MOVED:
                too_large.append(name)
            elif name in seen or not (site.bounded or _is_a_scale(some, middle, name)):
                moved.append(name)
                size += site.shape.numel()
        discrete = [name for name, site in shared.items() if site.discrete is not None]
        if discrete:
            run = some.run(middle)
            draws = torch.cat([_prior_draws(target, run, middle, name, _DRAWS) for name in discrete], 1)
            if len(draws.unique(dim=0)) > _MOST_SETTINGS:
                discrete = []
        return cls(middle, target.indices(moved), target.indices(discrete), tuple(too_large))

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


def _is_a_scale(target: Target, middle: Tensor, name: str) -> bool:
    """Whether the site changes the curvature of the other sites' prior."""
    own = target.indices([name])
    others = [other for other, site in target.sites.items() if site.discrete is None and other != name]
    step = torch.zeros_like(middle).index_fill(0, target.indices(others), 0.5) * torch.randn_like(middle)

    def bend(point: Tensor) -> Tensor:
        below, here, above = (target.run(point + sign * step).log_prior for sign in (-1, 0, 1))
        return below + above - 2 * here

    return not torch.isclose(bend(middle), bend(middle.index_add(0, own, torch.ones_like(middle[own]))), 1e-2, 1e-3)
