"""Each group's log-likelihood, with its matching and its rows' own sites summed out.

The group is the exchangeable unit. Conditioning on a matching, or on a row's factors, would let a left-out group
explain itself, which makes leave-one-out meaningless.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch import Generator, Tensor

from pyro_shuffle.infer.engine import Engine
from pyro_shuffle.ops.bethe import bethe_log_permanent_and_marginals
from pyro_shuffle.ops.permanent import log_permanent
from pyro_shuffle.posterior.values import over_points
from pyro_shuffle.program.target import Target

EXACT_UP_TO, MAX_GROUP = 16, 256
PRIOR_DRAWS = 200  # of a model's own per-row sites


def cost(target: Target, engine: Engine) -> float:
    """About how many nanoseconds one draw takes on one core."""
    sizes = target.rows.groups.sizes.double()
    sums = torch.where(sizes <= EXACT_UP_TO, sizes * 2 ** sizes.clamp(max=EXACT_UP_TO), 500 * sizes.square()).sum()
    return float(sums) + engine.pair_table_cost(target)


def limits(target: Target, engine: Engine) -> list[str]:
    """In what ways `group_log_likelihoods` is approximate for this model."""
    found = []
    if target.rows.groups.largest > EXACT_UP_TO:
        found.append(
            f"groups of more than {EXACT_UP_TO} rows take Bethe's lower bound, which can be low by several nats"
        )
    return found + engine.pair_table_limits(target)


def group_log_likelihoods(target: Target, engine: Engine, points: Tensor, generator: Generator) -> Tensor:
    """(E, G), for the shared `points` (E, P)."""
    groups, parts = target.rows.groups, []
    for pairs in engine.pair_tables(target, points, generator):
        totals = pairs.new_zeros(len(pairs), groups.count)
        for size, block in groups.blocks.items():
            logits = block.logits(pairs)
            summed = log_permanent(logits) if size <= EXACT_UP_TO else bethe_log_permanent_and_marginals(logits)[0]
            totals[:, block.groups] = summed - math.lgamma(size + 1)
        parts.append(totals)
    return torch.cat(parts)


def pair_tables(target: Target, points: Tensor) -> Iterator[Tensor]:
    """Stacks (e, K, N) of each input's log-likelihood of each output of its group."""
    rows, table = target.rows, target.rows.groups.all_pairs()
    shared, view = target.for_new_rows(), rows.take(torch.arange(len(rows), device=table.device))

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
        total = torch.stack([part.logsumexp(0) for part in stacks(point.expand(PRIOR_DRAWS, -1))]).logsumexp(0)
        yield total[None] - math.log(PRIOR_DRAWS)
