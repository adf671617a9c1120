"""Each group's log-likelihood, with its matching and its rows' own sites summed out; and the model's other terms.

The group is the exchangeable unit. Conditioning on a matching, or on a row's factors, would let a left-out group
explain itself, which makes leave-one-out meaningless.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import torch
from torch import Generator, Tensor
from torch.distributions import Normal

from pyro_shuffle.data.weighting import effective_weights
from pyro_shuffle.infer.engine import Engine
from pyro_shuffle.matching.exact import Matrices
from pyro_shuffle.matching.limits import ONCE, TIES_ONCE
from pyro_shuffle.matching.prior import log_normalisers
from pyro_shuffle.matching.tied import Tied
from pyro_shuffle.ops.sums import index_add
from pyro_shuffle.ops.ties import sums
from pyro_shuffle.posterior.matches import observed_rows
from pyro_shuffle.program.isolation import forked_streams
from pyro_shuffle.program.points import concatenated, over_points
from pyro_shuffle.program.target import Run, Target
from pyro_shuffle.progress import working

PRIOR_DRAWS = 200  # of a model's own per-row sites


def is_exact(target: Target) -> bool:
    """Whether the sums over the matchings are."""
    return target.rows.groups.largest <= ONCE or target.can_sum_ties(TIES_ONCE)


def cost(target: Target, engine: Engine) -> float:
    """About how many nanoseconds one draw takes on one core."""
    groups = target.rows.groups
    if target.can_sum_ties(TIES_ONCE):
        return sums.cost(groups) + engine.pair_table_cost(target, groups.most_distinct)
    sizes = groups.sizes.double()
    each = torch.where(sizes <= ONCE, sizes * 2 ** sizes.clamp(max=ONCE), 500 * sizes.square())
    return float(each.sum()) + engine.pair_table_cost(target, groups.largest)


def limits(target: Target, engine: Engine) -> list[str]:
    """In what ways `group_log_likelihoods` is approximate for this model."""
    found = []
    if not is_exact(target):
        found.append(f"groups of more than {ONCE} rows take Bethe's lower bound, which can be low by several nats")
    if target.rows.weights is not None:
        found.append("each group's is multiplied by its mean survey weight, scaled to the effective number of rows")
    return found + engine.pair_table_limits(target)


def group_log_likelihoods(target: Target, engine: Engine, points: Tensor, generator: Generator) -> Tensor:
    """(E, G), for the shared `points` (E, P)."""
    groups = target.rows.groups
    is_tied = target.can_sum_ties(TIES_ONCE)
    pairs = groups.distinct_pairs() if is_tied else groups.all_pairs()
    parts = []
    with working("log-likelihood, draws", total=len(points)) as task:
        for table in engine.pair_tables(target, points, pairs, generator):
            parts.append(Tied(groups, table).log_sums() if is_tied else Matrices.cut(groups, table).log_sums(ONCE))
            task.done += len(table)
    log_sums = torch.cat(parts)
    with forked_streams(points.device):
        scores = target.run(target.first_point(0.0)).pairs
    # A group with no output scores 0 but for rounding, to which LOO cannot fit a tail.
    observed = torch.as_tensor(observed_rows(target.rows), device=points.device)
    seen = torch.bincount(groups.of_output[observed], minlength=groups.count)
    found = torch.where(seen > 0, log_sums - log_normalisers(scores, ONCE), 0.0)
    weights = effective_weights(target.rows)
    if weights is None:
        return found
    real = groups.of_input[: target.rows.num_inputs]
    sizes = torch.bincount(real, minlength=groups.count).clamp(min=1)
    means = groups.sum(weights) / sizes
    return torch.where(means > 0, means * found, 0.0)


def pair_tables(target: Target, points: Tensor, table: Tensor) -> Iterator[Tensor]:
    """Stacks (e, M, N) of each input's score for the outputs that `table` (M, N) offers it."""
    shared = target.for_new_rows()
    view = target.rows.unweighted().take(torch.arange(len(target.rows), device=table.device))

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


def observed_values(target: Target) -> dict[str, Tensor]:
    """The data at the model's other observed sites."""
    if not target.observed:
        return {}
    some = target.sample()[0]
    return {name: observation.seen() for name, observation in some.run(some.first_point(0.0)).observed.items()}


def other_log_likelihoods(target: Target, points: Tensor) -> dict[str, Tensor]:
    """(E, ...) for each of those sites, at the shared `points` (E, P)."""
    return _without_rows(
        target, points, lambda run: {name: one.log_likelihoods() for name, one in run.observed.items()}
    )


def other_simulations(target: Target, points: Tensor) -> dict[str, Tensor]:
    """(E, ...): a draw of each of those sites that can be sampled."""
    return _without_rows(target, points, Run.simulated_observations) if target.observed else {}


def log_priors(target: Target, points: Tensor) -> dict[str, Tensor]:
    """(E,): the log density of each shared site in the data's units, and of each factor.

    Per-row sites and the matching are summed out in the log-likelihood, so they have no term here.
    """

    def terms(run: Run) -> dict[str, Tensor]:
        found = {name: term for name, term in run.terms.items() if name not in (*target.observed, *target.per_row)}
        found |= {name: Normal(0.0, 1.0).log_prob(run.values[name]) for name in target.modules}
        return {name: term.sum(dtype=torch.float64) for name, term in found.items()}

    return _without_rows(target, points, terms)


def centred_within(terms: Tensor, pairings: Tensor) -> Tensor:
    """A log prior (chains, draws) whose weights give the sensitivity of a fit in two stages, to the first order.

    The draws follow `mean_m p(θ | pairing m)`, in which each part is normalised by itself. Raising the prior to the
    power α moves a mean by `(α - 1) mean_m Cov(θ, log p | m)`, with no covariance between pairings. A site that is
    constant given a pairing was drawn with it by the linking model, so that covariance is all that counts.
    """
    codes = pairings.unique(return_inverse=True)[1]
    counts = torch.bincount(codes).to(terms)
    means = (index_add(terms.new_zeros(len(terms), len(counts)), 1, codes, terms) / counts)[:, codes]
    if torch.allclose(terms, means, rtol=1e-12, atol=1e-12):
        return terms
    return terms.mean() + (terms - means) * (counts / (counts - 1))[codes]


def _without_rows(target: Target, points: Tensor, read: Callable[[Run], dict[str, Tensor]]) -> dict[str, Tensor]:
    """What `read` finds at each of the shared `points`, where that does not depend on the rows."""
    shared = target.for_new_rows()
    view = target.rows.head(2)
    cells = sum(shared.sizes) + sum(value.numel() for value in observed_values(target).values())
    return concatenated(over_points(lambda point: read(shared.run(point, view)), points, cells))
