"""The directions along which the sandwich stretches draws. A unit step along one is one posterior deviation.

A small model is stretched along all of its axes. One with hundreds of group effects is stretched only along a *line*
for each of its other parameters, on which the effects follow that parameter as they do in the posterior.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from pyro_shuffle.infer.mcmc.kernels.group_layout import variance_sites
from pyro_shuffle.models.group_effects import GroupSites, groups_of
from pyro_shuffle.posterior.values import site_values
from pyro_shuffle.program.density import Density, State
from pyro_shuffle.program.points import over_points
from pyro_shuffle.program.target import Target

_NEARLY_NORMAL = 4.0  # the variance of a whitened gradient is 1 under a Normal posterior, and far more in a funnel
_LARGE_SITE = 40  # entries, above which a site of the user's that is not by feature counts as a group effect


class Directions(NamedTuple):
    """A steps. Where there are group effects, a step moves the effects themselves, and not their z."""

    steps: Tensor  # (A, P)
    coordinates: Tensor  # (P, A): from a deviation to the number of each step in it
    halves: Tensor | None = None  # (2, A, P): the steps of lines, as each half of the draws has them
    prior_share: Tensor | None = None  # (A, A): the prior's share of the curvature along axes
    num_scales: int = 0  # how many of the steps, which then come first, move a scale such as sigma

    def with_scales_first(self, scales: Tensor) -> Directions:
        """The same directions, turned so that only the first few move the coordinates `scales`."""
        if not len(self.steps):
            return self
        turn = torch.linalg.qr(self.steps[:, scales], mode="complete").Q
        return Directions(
            steps=turn.T @ self.steps,
            coordinates=self.coordinates @ turn,
            halves=None if self.halves is None else turn.T @ self.halves,
            prior_share=None if self.prior_share is None else turn.T @ self.prior_share @ turn,
            num_scales=len(scales),
        )


def group_sites(target: Target) -> list[str]:
    """The sites of a formula's group effects, and any of a user's model that look like such."""
    of_formula = {name for group in groups_of(target.rows) for name in GroupSites.of(group)}
    found = {*of_formula, *variance_sites(target), *effect_sites(target)}
    return [name for name in target.sites if name in found]


def effect_sites(target: Target) -> list[str]:
    """Those of them that have an entry for each level."""
    found = {GroupSites.of(group).z for group in groups_of(target.rows)}
    features = target.rows.x[0].numel()
    for name, site in target.sites.items():
        is_by_feature = "x" in site.labels or (features > 1 and features in site.shape)
        if site.shape.numel() > _LARGE_SITE and site.discrete is None and not is_by_feature:
            found.add(name)
    return [name for name in target.sites if name in found]


def centred(values: Tensor) -> Tensor:
    """Values (M, D, P), less each pairing's mean."""
    return values.double() - values.double().mean(1, keepdim=True)


def normal_axes(density: Density, points: Tensor, tables: Tensor, free: Tensor) -> Directions:
    """Axes along which the curvature is 1, among the coordinates `free` of `points` (M, D, P)."""
    gradients = [density.gradient(State(draw.contiguous(), tables))[1] for draw in points.unbind(1)]
    scores = centred(torch.stack(gradients, 1)[..., free]).flatten(0, 1).nan_to_num(0.0, 0.0, 0.0)
    prior_scores = centred(_prior_gradients(density, points)[..., free]).flatten(0, 1).nan_to_num(0.0, 0.0, 0.0)
    deviations = centred(points[..., free]).flatten(0, 1)
    freedom = points.shape[0] * (points.shape[1] - 1)

    # Whiten by the draws. Under a Normal posterior the gradients' covariance is then exactly H², whatever the noise.
    root, whitening = _whitening(deviations, freedom)
    squares, turn = torch.linalg.eigh(root @ scores.T @ scores @ root.T / freedom)
    normal = (squares < _NEARLY_NORMAL) & (squares > 1 / _NEARLY_NORMAL**2)
    turn = turn[:, normal]
    units = squares[normal] ** 0.25

    axes = (turn / units).T @ root
    coordinates = whitening @ turn * units
    # Π is minus the slope of the prior's gradient on the draws, whose own variance along each axis is `units`².
    prior_share = -(axes @ prior_scores.T @ deviations @ coordinates) / freedom / units.square()
    size = points.shape[2]
    return Directions(
        _widened(axes, free, size), _widened(coordinates.T, free, size).T, prior_share=(prior_share + prior_share.T) / 2
    )


def lines(values: Tensor, free: Tensor, followers: Tensor) -> Directions:
    """Lines for the coordinates `free` of `values` (M, D, P), with the `followers` at their regression on those."""
    moving = torch.cat([free, followers])
    deviations = centred(values[..., moving])
    freedom = values.shape[0] * (values.shape[1] - 1)
    whitening = _whitening(deviations[..., : len(free)].flatten(0, 1), freedom)[1]
    halves = []
    for half in deviations.tensor_split(2):
        draws = half.flatten(0, 1)
        whitened = draws[:, : len(free)] @ whitening
        halves.append(torch.linalg.solve(whitened.T @ whitened, whitened.T @ draws))
    size = values.shape[2]
    both = _widened(torch.stack(halves), moving, size)
    return Directions(both.mean(0), _widened(whitening.T, free, size).T, halves=both)


def _whitening(deviations: Tensor, freedom: int) -> tuple[Tensor, Tensor]:
    """A root (A, P) of the covariance of `deviations` (E, P), and its inverse (P, A)."""
    scale = deviations.square().mean(0).sqrt().clamp(min=1e-300)
    spreads, directions = torch.linalg.eigh((deviations / scale).T @ (deviations / scale) / freedom)
    moving = spreads > 1e-12
    root = (directions[:, moving] * spreads[moving].sqrt()).T * scale
    return root, directions[:, moving] * spreads[moving].rsqrt() / scale[:, None]


def _widened(values: Tensor, index: Tensor, size: int) -> Tensor:
    return values.new_zeros(*values.shape[:-1], size).index_copy(-1, index, values)


def _prior_gradients(density: Density, points: Tensor) -> Tensor:
    target = density.target
    one_row = target.rows.take(target.rows.groups.inputs[:1])
    with torch.enable_grad():
        flat = points.flatten(0, 1).detach().requires_grad_()
        parts = over_points(lambda point: {"prior": density.log_prior(target.run(point, one_row))}, flat, 1)
        total = torch.cat([part["prior"] for part in parts]).sum() + 0 * flat.sum()
        return torch.autograd.grad(total, flat)[0].view_as(points)


class Effects:
    """A formula's group effects at each of `points` (M, D, P). A level's are `z @ root`, with a root for each draw.

    The posterior is far nearer to Normal in the effects than in z, which must shrink whenever their deviation grows.
    """

    def __init__(self, target: Target, points: Tensor) -> None:
        self._parts: list[tuple[Tensor, Tensor]] = []
        for names in map(GroupSites.of, groups_of(target.rows)):
            if names.z not in target.sites:
                continue
            index = target.indices([names.z]).view(target.sites[names.z].shape[0], -1)
            cleared = points.index_fill(2, index.flatten(), 0.0)
            rows = []
            for place in index[0]:  # a unit z at the first level shows one row of the root
                effects = site_values(target, cleared.index_fill(2, place, 1.0), with_rows=False)[names.effect]
                rows.append(effects[:, :, 0].reshape(*points.shape[:2], -1))
            self._parts.append((index, torch.stack(rows, 2).double()))

    def of(self, points: Tensor) -> Tensor:
        """The points, with the effects in the place of z."""
        values = points.double().clone()
        for index, root in self._parts:
            values[..., index] = values[..., index] @ root
        return values

    def typical_draws(self, count: int) -> list[tuple[int, int]] | None:
        """From each of `count` runs of pairings, the draw whose roots are nearest their mean size, if there are any.

        Where a deviation is all but 0, a usual move of the effects is a vast one of z.
        """
        if not self._parts:
            return None
        sizes = torch.cat([torch.linalg.svdvals(root) for _, root in self._parts], 2).clamp(min=1e-300)
        distances = (sizes / sizes.mean((0, 1))).log().square().sum(2)
        draws = []
        for pairings in torch.arange(len(distances), device=distances.device).tensor_split(count):
            place, draw = divmod(int(distances[pairings].argmin()), distances.shape[1])
            draws.append((int(pairings[place]), draw))
        return draws

    def in_z(self, moves: Tensor, draws: tuple[int, int] | tuple[slice, slice] = (slice(None), slice(None))) -> Tensor:
        """`moves` (..., P) of the effects at some `draws`, as moves of the points."""
        moves = moves.clone()
        for index, root in self._parts:
            moves[..., index] = moves[..., index] @ torch.linalg.pinv(root[draws])
        return moves
