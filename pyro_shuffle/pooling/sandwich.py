"""Spread the draws given a pairing as the estimate varies between samples of whole groups.

A posterior is as wide as the model thinks. If rows of a group are alike, or the noise is uneven, or the rows have
survey weights, the estimate varies by another amount. With H the curvature of the log posterior, Π the prior's share of
it, and g_c the weighted score of cluster c, its variance is the sandwich

    V = H⁻¹ (Π + Σ_c g_c g_cᵀ) H⁻¹,

which is H⁻¹ again if the model is right and there are no weights. Each draw's distance from its pairing's mean is
stretched to that variance, as in Shaby's (2014) open-faced sandwich. H and Π come from how the gradients change between
draws, so no second derivative is needed, and a prior with a kink is no obstacle.

Group effects have a prior, so Π holds what their levels add to the variance, and the scores only what is left.
Where small levels are the clusters, each one's prior counts in its own score instead, which sums its effect out.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyro_shuffle.data.rows import Rows
from pyro_shuffle.infer.mcmc.kernels.group_layout import groupings
from pyro_shuffle.infer.search.modes import WEIGHTY
from pyro_shuffle.ops.sums import index_add
from pyro_shuffle.pooling.directions import Directions, Effects, centred, effect_sites, group_sites, lines, normal_axes
from pyro_shuffle.pooling.pairings import Tables, with_small_levels
from pyro_shuffle.posterior.values import evenly
from pyro_shuffle.program.density import Density
from pyro_shuffle.program.points import over_points
from pyro_shuffle.program.target import Target
from pyro_shuffle.tables import repeats

_DRAWS_EACH = 10  # for each coordinate, to learn the curvature
_FEWEST_DRAWS = 400
_BLOCK = 10  # of the draws given a single pairing, that count as one pairing's
_PRIOR_CLUSTERS = 4  # the variance for independent rows counts as this many clusters, which steadies one from few
_SCORED_CELLS = 20_000_000  # rows times evaluations of the model, for the scores
_MOST_PROBES = 48
_FEWER_PROBES = 12  # along lines, each of which costs more
_NARROWEST = 0.5  # share of a variance that is always kept: at a prior's bound, say, the scores are all but 0
_MOST_INFORMATION = 2.0  # along a line it is at most 1 under a Normal posterior
_MOST_LEVERAGE = 0.5


class Adjusted(NamedTuple):
    points: Tensor
    note: str  # for the plan
    obstacle: str | None = None  # why the draws are as they were, if they are
    least_design_effect: float = 1.0  # of any parameter: Σ w² g² / Σ w g² over the rows, for its unweighted scores g

    @classmethod
    def not_at_all(cls, points: Tensor, obstacle: str) -> Adjusted:
        return cls(points, f"the intervals take rows to be independent, since {obstacle}", obstacle)


class _Scores(NamedTuple):
    """Sums of products of scores along A steps, each (A, A)."""

    clusters: Tensor  # of each cluster's weighted sum, less its share of the total
    inputs: Tensor  # the same of each input's, if inputs have several outputs
    rows: Tensor  # of each row's weighted score, made up for its leverage
    weighted_twice: Tensor  # Σ w² g gᵀ
    weighted_once: Tensor  # Σ w g gᵀ
    information: Tensor  # H - Π


def adjusted(
    density: Density, points: Tensor, tables: Tables, clusters: Tensor, modes: Tensor | None = None
) -> Adjusted:
    """`points` (M, D, P) hold D draws for each of the pairings `tables` (M, N). `clusters` (N,) are codes by input.

    `modes` (M, D) are the numbers of the draws' modes, if a search found several. Each then gets a sandwich of its own.
    """
    if modes is None or len(modes.unique()) == 1:
        return _adjusted(density, points, tables, clusters, points.shape[1])
    spread = points.clone()
    parts = []
    for mode in modes.unique():
        is_in = modes == mode
        if is_in.double().mean() >= WEIGHTY:
            parts.append(_within_a_mode(density, points, tables, clusters, is_in))
            spread[is_in] = parts[-1].points
    worst = next((part for part in parts if part.obstacle is not None), parts[0])
    note = f"in each mode by itself, {worst.note}" if worst.obstacle is None else f"in some modes {worst.note}"
    return Adjusted(spread, note, worst.obstacle, min(part.least_design_effect for part in parts))


@dataclass
class _SomeTables:
    tables: Tables
    places: Tensor

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, index: Any, /) -> Tensor:
        places = self.places[index]
        return self.tables[places if places.dim() else int(places)]


def _within_a_mode(density: Density, points: Tensor, tables: Tables, clusters: Tensor, is_in: Tensor) -> Adjusted:
    """For `points[is_in]`. A pairing that has fewer of them than another repeats its own, to fill its row."""
    pairings = is_in.any(1).nonzero()[:, 0]
    counts = is_in[pairings].sum(1, keepdim=True)
    places = torch.arange(int(counts.max()), device=points.device)
    own_first = is_in[pairings].int().argsort(dim=1, descending=True, stable=True)
    filled = points[pairings[:, None], own_first.gather(1, places % counts)]
    part = _adjusted(density, filled, _SomeTables(tables, pairings), clusters, float(counts.double().mean()))
    return part._replace(points=part.points[places < counts])


def _adjusted(density: Density, points: Tensor, tables: Tables, clusters: Tensor, distinct: float) -> Adjusted:
    """For draws in one mode, of which a pairing has so many `distinct` ones on average."""
    target = density.target
    continuous = target.continuous
    of_groups = [name for name in group_sites(target) if name in continuous]
    free = target.indices([name for name in continuous if name not in of_groups])
    if not len(free):
        return Adjusted.not_at_all(points, "the model has no parameter whose interval could be widened")
    blocks = points
    if len(points) == 1:  # draws that are far apart make up each block
        blocks = points[0, : points.shape[1] // _BLOCK * _BLOCK].unflatten(0, (_BLOCK, -1)).transpose(0, 1)
        tables = tables[0].expand(len(blocks), *tables[0].shape)
    count, each = blocks.shape[:2]
    if count < 2 or each < 2 or count * (min(each, distinct) - 1) < _DRAWS_EACH * len(free):
        return Adjusted.not_at_all(points, "there are too few draws to allow for more")

    wanted = max(_FEWEST_DRAWS, _DRAWS_EACH * len(free))
    some = evenly(torch.arange(count, device=points.device), -(-wanted // (each - 1)))
    effects = Effects(target, blocks)
    if of_groups:
        directions = lines(effects.of(blocks), free, target.indices(effect_sites(target)))
    else:
        directions = normal_axes(density, blocks[some], tables[some], free)
    if target.rows.weights is not None:
        scales = [name for name in continuous if target.sites[name].positive and name not in of_groups]
        directions = directions.with_scales_first(target.indices(scales))
    scores = _mean_scores(density, blocks, tables, some, directions, effects, clusters)
    if scores is None:
        return Adjusted.not_at_all(points, "the likelihood has no finite scores")
    values, vectors = torch.linalg.eigh(scores.information)
    kept = vectors[:, values < _MOST_INFORMATION]
    if not kept.numel():
        return Adjusted.not_at_all(points, "the posterior is too far from Normal")

    weights = target.rows.weights
    least = 1.0 if weights is None else _least_design_effect(scores, directions.steps[:, free])
    excess = kept.T @ (_meat(scores, clusters, target.rows) - scores.information) @ kept
    # A mean of D draws keeps 1 / D of their variance out of the stretch.
    values, vectors = torch.linalg.eigh(excess * distinct / (distinct - 1))
    vectors = kept @ vectors
    growth = (1 + values).clamp(min=_NARROWEST * min(least, 1.0)).sqrt() - 1
    moves = centred(points) @ (directions.coordinates @ (vectors * growth @ vectors.T)) @ directions.steps
    moves = (effects if blocks is points else Effects(target, points)).in_z(moves)

    units = "rows" if len(clusters.unique()) == len(clusters) else "groups"
    note = f"the draws are spread as a sandwich estimate over the {units} says"
    if kept.shape[1] < len(free):
        note += f", in the {kept.shape[1]} of {len(free)} directions in which they are nearly Normal"
    if of_groups:
        note += f", but {', '.join(of_groups)} keep the model's own spread"
    note = note if len(points) == 1 else f"given a pairing, {note}"
    return Adjusted(points + moves.to(points.dtype), note, None, least)


def _meat(scores: _Scores, clusters: Tensor, rows: Rows) -> Tensor:
    """Σ_c g_c g_cᵀ, drawn towards its value for independent inputs. For plain rows, the model gives that value."""
    weights = rows.weights
    independent = scores.information if weights is None else scores.rows
    if weights is not None and len(clusters.unique()) == len(clusters):
        return independent
    inputs = rows.extras.get(repeats.EXTRA)
    if inputs is not None:
        independent = _steadied(scores.inputs, independent, inputs, weights)
    return _steadied(scores.clusters, independent, clusters, weights)


def _steadied(products: Tensor, independent: Tensor, clusters: Tensor, weights: Tensor | None) -> Tensor:
    """The `products` of the clusters' scores, drawn towards `independent` if the clusters are few."""
    weights = torch.ones_like(clusters) if weights is None else weights
    of_total = _shares(clusters, weights)
    of_variance = _shares(clusters, weights.square())
    # Centring the scores took out this share of them, which the value for independent rows replaces.
    lost = (of_total * (2 * of_variance - of_total)).sum()
    trust = 1 / (1 + _PRIOR_CLUSTERS * of_variance.square().sum())
    return trust * (products + lost * independent) + (1 - trust) * independent


def _shares(clusters: Tensor, weights: Tensor) -> Tensor:
    weights = weights.double()
    return index_add(weights.new_zeros(int(clusters.max()) + 1), 0, clusters, weights) / weights.sum()


def _least_design_effect(scores: _Scores, steps: Tensor) -> float:
    """`steps` (A, P) say how far each coordinate moves along each direction."""
    twice, once = ((steps * (part @ steps)).sum(0) for part in (scores.weighted_twice, scores.weighted_once))
    return float(torch.where((once > 0) & (twice > 0), twice / once, torch.inf).min().nan_to_num(posinf=1.0))


def _mean_scores(
    density: Density,
    points: Tensor,
    tables: Tables,
    some: Tensor,
    directions: Directions,
    effects: Effects,
    clusters: Tensor,
) -> _Scores | None:
    """Averaged over a draw of each of `some` pairings, or over as many typical draws. None if they are not finite."""
    count = len(directions.steps)
    if not count:
        return _Scores._make([directions.steps.new_zeros(0, 0)] * len(_Scores._fields))
    steps = directions.steps if directions.halves is None else directions.halves.flatten(0, 1)
    most = _MOST_PROBES if directions.halves is None else _FEWER_PROBES
    probes = evenly(some, min(max(_SCORED_CELLS // (2 * len(steps) * len(clusters)), 4), most)).tolist()
    each = []
    for pairing, draw in effects.typical_draws(len(probes)) or [(probe, -1) for probe in probes]:
        moves = effects.in_z(steps, (pairing, draw)).to(points.dtype)
        target, table = density.given(tables[pairing])
        each.append(torch.stack(_scores(target, points[pairing, draw], table, moves, clusters, directions)))
    found = torch.stack(each).mean(0)
    if directions.halves is not None:  # products across the halves leave out the Monte Carlo error of the lines
        found = found[:, :count, count:]
    return _Scores(*(found + found.mT) / 2) if found.isfinite().all() else None


def _scores(
    target: Target, point: Tensor, table: Tensor, steps: Tensor, clusters: Tensor, directions: Directions
) -> _Scores:
    """By central differences along `steps` (A, P)."""
    rows = target.rows
    unweighted = rows.unweighted()
    weights = torch.ones_like(table).double() if rows.weights is None else rows.weights.double()

    def by_row(shifted: Tensor) -> dict[str, Tensor]:
        return {"": torch.where(weights > 0, target.run(shifted, unweighted).pairs.log_likelihood(table).double(), 0.0)}

    shifts = torch.cat([point + steps / 2, point - steps / 2, point[None]])
    gradients = torch.zeros_like(shifts)
    parts = []
    with torch.set_grad_enabled(directions.prior_share is None):
        for part in over_points(by_row, shifts.requires_grad_(directions.prior_share is None), len(table)):
            parts.append(part[""].detach())
            if part[""].requires_grad:
                gradients += torch.autograd.grad((part[""] * weights).sum(), shifts)[0]
    above, below, here = torch.cat(parts).split(len(steps))
    if directions.prior_share is None:
        ahead, behind, _ = gradients.double().split(len(steps))
        information = (behind - ahead) @ steps.double().T
    else:
        information = torch.eye(len(steps), dtype=above.dtype, device=above.device) - directions.prior_share

    scores = above - below
    weighted = scores * weights
    inputs = rows.extras.get(repeats.EXTRA, clusters)

    def products(codes: Tensor, values: Tensor) -> Tensor:
        shares = _shares(codes, weights)
        sums = index_add(values.new_zeros(len(steps), len(shares)), 1, codes, values)
        sums = sums - weighted.sum(1, keepdim=True) * shares
        places = _effects_of_clusters(target, codes)
        if places is None:
            return sums @ sums.T
        moves = steps[:, places].double()
        sums = sums - (moves * point[places]).sum(2)  # z is standard Normal
        return sums @ sums.T - moves.flatten(1) @ moves.flatten(1).T  # less the levels' share of Π

    if rows.weights is None:
        return _Scores(products(clusters, scores), products(inputs, scores), *[information] * 4)
    # A heavy row draws the fit to itself, and so hides its own score. Its leverage is its weight times its curvature.
    # Scores at a draw make up for half of that at a weight of 1, and with the rest this is HC3 to the first order.
    curvature = _curvatures(4 * (2 * here - above - below), directions)
    unhidden = weighted / (1 - ((weights - 0.5) * curvature).clamp(-_MOST_LEVERAGE, _MOST_LEVERAGE))
    return _Scores(
        clusters=products(clusters, unhidden),
        inputs=products(inputs, unhidden),
        rows=unhidden @ unhidden.T,
        weighted_twice=weighted @ weighted.T,
        weighted_once=weighted @ scores.T,
        information=information,
    )


def _effects_of_clusters(target: Target, clusters: Tensor) -> Tensor | None:
    """(C, m): the places in a point of each cluster's z, if the clusters are small levels."""
    real = target.rows.num_inputs
    small = [group.level_extra for group in with_small_levels(target.rows)]
    for grouping in groupings(target):
        if grouping.group.level_extra in small and torch.equal(grouping.level[:real], clusters[:real]):
            return grouping.places[: int(clusters.max()) + 1]
    return None


def _curvatures(bends: Tensor, directions: Directions) -> Tensor:
    """The sum of each row's `bends` (A, N) over the steps. Its pull on a scale hides only its score for that scale."""
    count = len(directions.steps)
    by_step = bends.unflatten(0, (-1, count)).mean(0)
    is_scale = torch.arange(len(bends), device=bends.device) % count < directions.num_scales
    return torch.where(is_scale[:, None], by_step.sum(0), by_step[directions.num_scales :].sum(0))
