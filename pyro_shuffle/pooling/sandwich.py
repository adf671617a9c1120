"""Spread the draws given a pairing as the estimate varies between samples of whole groups.

A posterior is as wide as the model thinks. If rows of a group are alike, or the noise is uneven, the estimate varies by
more. With H the curvature of the log posterior, Π the prior's share of it, and g_c the score of cluster c, its variance
is the sandwich

    V = H⁻¹ (Π + Σ_c g_c g_cᵀ) H⁻¹,

which is H⁻¹ again if the model is right. Each draw's distance from its pairing's mean is stretched to that variance, as
in Shaby's (2014) open-faced sandwich. H and Π come from how the gradients change between draws, so no second derivative
is needed, and a prior with a kink is no obstacle.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from pyro_shuffle.posterior.values import evenly, over_points
from pyro_shuffle.program.density import Density, State
from pyro_shuffle.program.target import Target

_DRAWS_EACH = 10  # for each coordinate, to learn the curvature
_FEWEST_DRAWS = 400
_NEARLY_NORMAL = 4.0  # the variance of a whitened gradient is 1 under a Normal posterior, and far more in a funnel
_PRIOR_CLUSTERS = 4  # the model's own variance counts as this many clusters, which steadies an estimate from few
_SCORED_CELLS = 20_000_000  # rows times evaluations of the model, for the scores
_MOST_PROBES = 48
_NARROWEST = 0.5  # share of a variance that is always kept: at a prior's bound, say, the scores are all but 0


class Adjusted(NamedTuple):
    points: Tensor
    note: str  # for the plan


def adjusted(density: Density, points: Tensor, tables: Tensor, clusters: Tensor) -> Adjusted:
    """`points` (M, D, P) hold D draws for each of the pairings `tables` (M, N). `clusters` (N,) are codes by input."""
    target = density.target
    free = target.indices([name for name, site in target.sites.items() if site.discrete is None])
    count, each = points.shape[:2]
    wanted = max(_FEWEST_DRAWS, _DRAWS_EACH * len(free))
    if not len(free):
        return Adjusted(points, "the model has no continuous site whose interval could be widened")
    if each < 2 or count * (each - 1) < _DRAWS_EACH * len(free):
        return Adjusted(points, "the intervals take rows to be independent: there are too few draws to allow for more")
    some = evenly(torch.arange(count, device=points.device), -(-wanted // (each - 1)))
    axes, coordinates, prior_share = _normal_axes(density, points[some], tables[some], free)
    if not len(axes):
        return Adjusted(points, "the intervals take rows to be independent: the posterior is too far from Normal")

    probes = evenly(some, min(max(_SCORED_CELLS // (2 * len(axes) * len(clusters)), 4), _MOST_PROBES))
    steps = points.new_zeros(len(axes), points.shape[2]).index_copy(1, free, axes.to(points.dtype))
    meat = torch.stack([_meat(target, points[probe, -1], tables[probe], steps, clusters) for probe in probes]).mean(0)
    identity = torch.eye(len(axes), dtype=meat.dtype, device=meat.device)
    # Centring the scores took out this share of them, which the model's own value replaces.
    lost = (torch.bincount(clusters).double() / len(clusters)).square().sum()
    variance = prior_share + meat + lost * (identity - prior_share)
    weight = 1 / (1 + _PRIOR_CLUSTERS * lost)
    # A mean of D draws keeps 1 / D of their variance out of the stretch.
    variance = identity + (variance - identity) * weight * each / (each - 1)
    if not variance.isfinite().all():
        return Adjusted(points, "the intervals take rows to be independent: the likelihood has no finite scores")
    values, vectors = torch.linalg.eigh(variance)
    stretch = vectors * values.clamp(min=_NARROWEST).sqrt() @ vectors.T

    deviations = _centred(points[..., free])
    moves = deviations @ coordinates @ (stretch - identity) @ axes
    units = "rows" if len(clusters.unique()) == len(clusters) else "groups"
    note = f"given a pairing, the draws are spread as a sandwich estimate over the {units} says"
    if len(axes) < len(free):
        note += f", in the {len(axes)} of {len(free)} directions in which they are nearly Normal"
    return Adjusted(points.index_add(2, free, moves.to(points.dtype)), note)


def _centred(values: Tensor) -> Tensor:
    """Values (M, D, P), less each pairing's mean."""
    return values.double() - values.double().mean(1, keepdim=True)


def _normal_axes(density: Density, points: Tensor, tables: Tensor, free: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Steps (A, P) along which the curvature is 1; the map (P, A) from a move to those steps; and Π (A, A) in them."""
    gradients = [density.gradient(State(draw.contiguous(), tables))[1] for draw in points.unbind(1)]
    scores = _centred(torch.stack(gradients, 1)[..., free]).flatten(0, 1).nan_to_num(0.0, 0.0, 0.0)
    prior_scores = _centred(_prior_gradients(density, points)[..., free]).flatten(0, 1).nan_to_num(0.0, 0.0, 0.0)
    deviations = _centred(points[..., free]).flatten(0, 1)
    freedom = points.shape[0] * (points.shape[1] - 1)

    # Whiten by the draws. Under a Normal posterior the gradients' covariance is then exactly H², whatever the noise.
    scale = deviations.square().mean(0).sqrt().clamp(min=1e-300)
    spreads, directions = torch.linalg.eigh((deviations / scale).T @ (deviations / scale) / freedom)
    moving = spreads > 1e-12
    root = (directions[:, moving] * spreads[moving].sqrt()).T * scale
    whitening = directions[:, moving] * spreads[moving].rsqrt() / scale[:, None]
    squares, turn = torch.linalg.eigh(root @ scores.T @ scores @ root.T / freedom)
    normal = (squares < _NEARLY_NORMAL) & (squares > 1 / _NEARLY_NORMAL**2)
    turn = turn[:, normal]
    units = squares[normal] ** 0.25

    axes = (turn / units).T @ root
    coordinates = whitening @ turn * units
    # Π is minus the slope of the prior's gradient on the draws, whose own variance along each axis is `units`².
    prior_share = -(axes @ prior_scores.T @ deviations @ coordinates) / freedom / units.square()
    return axes, coordinates, (prior_share + prior_share.T) / 2


def _prior_gradients(density: Density, points: Tensor) -> Tensor:
    target = density.target
    one_row = target.rows.take(target.rows.groups.inputs[:1])
    with torch.enable_grad():
        flat = points.flatten(0, 1).detach().requires_grad_()
        parts = over_points(lambda point: {"prior": density.log_prior(target.run(point, one_row))}, flat, 1)
        total = torch.cat([part["prior"] for part in parts]).sum() + 0 * flat.sum()
        return torch.autograd.grad(total, flat)[0].view_as(points)


def _meat(target: Target, point: Tensor, table: Tensor, steps: Tensor, clusters: Tensor) -> Tensor:
    """Σ_c g_c g_cᵀ along `steps`, by central differences, once each cluster has given up its share of the total."""
    sizes = torch.bincount(clusters).double()

    def totals(shifted: Tensor) -> dict[str, Tensor]:
        by_row = target.run(shifted).pairs(table).double()
        return {"totals": sizes.new_zeros(len(sizes)).index_add(0, clusters, by_row)}

    shifts = torch.cat([point + steps / 2, point - steps / 2])
    above, below = torch.cat([part["totals"] for part in over_points(totals, shifts, len(table))]).chunk(2)
    scores = above - below
    scores = scores - scores.sum(1, keepdim=True) * sizes / len(clusters)
    return scores @ scores.T
