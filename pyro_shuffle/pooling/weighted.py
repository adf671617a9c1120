"""A fit with survey weights: a pseudo-posterior, whose draws the sandwich spreads as the design does.

Each row's log-likelihood is multiplied by its weight (Savitsky and Toth, 2016), and the draws are then stretched
(Williams and Savitsky, 2021). That needs fixed pairs, so where they are in doubt the fit always has two stages.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, TypeVar

import torch

from pyro_shuffle.data.weighting import effective_weights, reweighted
from pyro_shuffle.errors import Finding
from pyro_shuffle.infer.engine import Job, Method
from pyro_shuffle.infer.estimate import Chains
from pyro_shuffle.infer.fallback import run_method
from pyro_shuffle.infer.mcmc.driver import MCMC
from pyro_shuffle.pooling.directions import group_sites
from pyro_shuffle.pooling.pairings import clusters
from pyro_shuffle.pooling.sandwich import Adjusted, adjusted
from pyro_shuffle.program.density import Density
from pyro_shuffle.program.points import over_points
from pyro_shuffle.program.target import Target
from pyro_shuffle.runtime.checkpoint import Loop

NETWORK = "the model is a network"
_TOO_WIDE = 1 / 3  # a design effect below which the pseudo-posterior is drawn again, with larger weights

Sampled = TypeVar("Sampled")


class Remarks(NamedTuple):
    """What the user is to be told of the weights."""

    notes: list[str]
    findings: list[Finding]


def check_can_weigh(target: Target, method: Method) -> None:
    """Refuse a method or a model that would ignore the weights."""
    if target.rows.weights is None:
        return
    if not isinstance(method, MCMC):
        raise ValueError(
            f"The data have survey weights, which ps.{type(method).__name__}() cannot honour. Fit by ps.MCMC(), or "
            "build the data without weights=."
        )
    if target.has_row_sites:
        name = next(name for name in target.sites if name in target.per_row)
        raise ValueError(
            f"The data have survey weights, which a model with a latent value for each row, here {name!r}, cannot "
            "honour: its prior would need weighting too. Sum that site out, use ps.ShuffledRegression, or build the "
            "data without weights=."
        )


def with_scaled_weights(
    target: Target, sample: Callable[[Target], tuple[Sampled, Adjusted]]
) -> tuple[Sampled, Adjusted, Remarks]:
    """What `sample` gives for the paired `target`, once any weights have a scale that suits it.

    Where the light rows hold the information, as the cases of a case-control study do, the pseudo-posterior is far
    wider than the design. Its prior and its skew would then move the estimate, which no stretch can undo.
    """
    weights = effective_weights(target.rows)
    if weights is None:
        return *sample(target), Remarks([], [])
    factor = 1.0
    sampled, spread = sample(replace(target, rows=reweighted(target.rows)))
    if spread.least_design_effect < _TOO_WIDE and not group_sites(target):
        factor = 1 / spread.least_design_effect
        sampled, spread = sample(replace(target, rows=reweighted(target.rows, factor)))
    total = factor * float(weights.sum())
    note = (
        f"this is a pseudo-posterior: the survey weights, scaled to a sum of {total:,.0f}, multiply the log-likelihoods"
    )
    findings = []
    if spread.obstacle is not None:
        message = (
            f"The estimates are weighted, but their intervals allow only roughly for the survey weights, since "
            f"{spread.obstacle}. They take the rows to be worth {total:,.0f} of equal weight. For intervals that are "
            "right for the design, fit a model with fewer parameters, or ask for more draws."
        )
        findings.append(Finding("approximate", message))
    return sampled, spread, Remarks([note], findings)


def fit_paired(method: MCMC, job: Job) -> Chains:
    """For weighted rows whose pairs are known. A checkpoint holds the first run of the chains."""
    target = job.target
    rows = target.rows
    matching = rows.groups.any_matching
    jobs = iter([job, job._replace(loop=Loop(None, job.loop.ranks))])

    def sample(weighted: Target) -> tuple[Chains, Adjusted]:
        chains = run_method(method, next(jobs)._replace(target=weighted))
        assert isinstance(chains, Chains)
        points = chains.points.flatten(0, 1)[None]
        if not job.engine.is_identified:
            return chains, Adjusted.not_at_all(points, NETWORK)
        modes = None if chains.visits is None else chains.visits.view(1, -1)
        return chains, adjusted(Density(weighted), points, matching[None], clusters(rows), modes)

    def log_likelihood(point: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"": target.run(point).pairs.log_likelihood(matching).sum(dtype=torch.float64)}

    chains, spread, remarks = with_scaled_weights(target, sample)
    points = spread.points[0]
    totals = torch.cat([part[""] for part in over_points(log_likelihood, points, len(rows))])
    chains.plan.notes += [*remarks.notes, spread.note]
    return replace(
        chains,
        target=target,
        points=points.view_as(chains.points),
        predictors=points,
        history=chains.history.assign(log_likelihood=totals.cpu().numpy()),
        findings=[*chains.findings, *remarks.findings],
    )
