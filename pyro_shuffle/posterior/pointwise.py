"""Each group's log-likelihood, with its matching and its rows' own sites summed out.

The group is the exchangeable unit. Conditioning on a matching, or on a row's factors, would let a left-out group
explain itself, which makes leave-one-out meaningless.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch import Generator, Tensor

from pyro_shuffle.ncfr.false_pairs import PHANTOMS, with_false_pairs
from pyro_shuffle.ncfr.reader import Reader
from pyro_shuffle.ncfr.row_likelihood import rows_log_likelihood
from pyro_shuffle.ops.bethe import bethe_log_permanent_and_marginals
from pyro_shuffle.ops.permanent import log_permanent
from pyro_shuffle.posterior.values import over_points
from pyro_shuffle.program.target import Target

EXACT_UP_TO, MAX_GROUP = 16, 256
_PRIOR_DRAWS = 200  # of a model's own per-row sites


def cost(target: Target) -> float:
    """About how many nanoseconds one draw takes on one core."""
    sizes = target.data._groups.sizes.double()
    sums = torch.where(sizes <= EXACT_UP_TO, sizes * 2 ** sizes.clamp(max=EXACT_UP_TO), 500 * sizes.square()).sum()
    pair = 20 * target.width * (_PRIOR_DRAWS if target.has_row_sites else 1)
    width = target.data._groups.largest + ("phantom" in target.sites) * (PHANTOMS + len(target.data) / 10_000)
    return float(sums) + len(target.data) * width * (100_000 if target.is_factor_model else pair)


def limits(target: Target) -> list[str]:
    """In what ways `group_log_likelihoods` is approximate for this model."""
    found = []
    if target.data._groups.largest > EXACT_UP_TO:
        found.append(
            f"groups of more than {EXACT_UP_TO} rows take Bethe's lower bound, which can be low by several nats"
        )
    if "usage" in target.sites and target.is_factor_model:
        found.append("each row's switches are summed out by importance sampling")
    if "phantom" in target.sites and target.is_factor_model:
        found.append(
            f"the inputs of false pairs are summed out by {PHANTOMS} weighted draws, which errs on the low side"
        )
    elif not target.is_factor_model and target.has_row_sites:
        found.append(
            f"per-row sites are summed out by {_PRIOR_DRAWS} draws from their priors, which errs on the low side"
        )
    return found


def group_log_likelihoods(target: Target, points: Tensor, generator: Generator) -> Tensor:
    """(E, G), for the shared `points` (E, P)."""
    groups, parts = target.data._groups, []
    for pairs in _pair_tables(target, points, generator):
        totals = pairs.new_zeros(len(pairs), groups.count)
        for size, block in groups.blocks.items():
            logits = block.logits(pairs)
            summed = log_permanent(logits) if size <= EXACT_UP_TO else bethe_log_permanent_and_marginals(logits)[0]
            totals[:, block.groups] = summed - math.lgamma(size + 1)
        parts.append(totals)
    return torch.cat(parts)


def _pair_tables(target: Target, points: Tensor, generator: Generator) -> Iterator[Tensor]:
    """Stacks (e, K, N) of each input's log-likelihood of each output of its group."""
    data, table = target.data, target.data._groups.all_pairs()
    if target.is_factor_model:
        model = Reader(target)
        x, y = model.x.repeat(len(table), 1), model.y_or_nan[:, table.flatten()]
        log_units = (model.y_unit.log() @ (~y.isnan()).double()).view(table.shape)
        for part in points.split(10):
            found = rows_log_likelihood(model.read_shared(part), x, y, model.sparse, generator).unflatten(
                1, table.shape
            )
            if model.has("phantom"):
                found = with_false_pairs(model, part, found, table, generator)
            yield found - log_units
        return
    shared, view = target.for_new_rows(), data._take(torch.arange(len(data), device=table.device))

    def stacks(some: Tensor) -> Iterator[Tensor]:
        parts = over_points(
            lambda point: {"": shared.run(point, view).pairs(table)}, some, table.numel() * target.width
        )
        return (part[""].double() for part in parts)

    if not target.has_row_sites:
        yield from stacks(points)
        return
    # Rows are independent given the shared sites, so the mean of a permanent is the permanent of the means.
    for point in points:
        total = torch.stack([part.logsumexp(0) for part in stacks(point.expand(_PRIOR_DRAWS, -1))]).logsumexp(0)
        yield total[None] - math.log(_PRIOR_DRAWS)
