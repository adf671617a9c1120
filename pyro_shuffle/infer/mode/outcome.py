"""What the two EM methods share: the choice among starts, and findings on a mode."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from pyro_shuffle.errors import Finding
from pyro_shuffle.matching import limits
from pyro_shuffle.matching.evidence import log_evidence
from pyro_shuffle.program.target import Target


def best_start(target: Target, points: Tensor, matchings: Tensor, use_priors: bool) -> tuple[Tensor, Tensor, str]:
    """Each start's log posterior density, the point to report, and a note on the choice."""
    if len(points) == 1:
        return points.new_zeros(1), points[0], "one start"
    summed = limits.can_sum(target.rows, target.weighs_pairs) and not target.rows.mapped

    def score(point: Tensor, matching: Tensor) -> Tensor:
        total = log_evidence(target.run(point).pairs) if summed else target.pairs(point, matching).sum()
        return (total + target.sample()[0].run(point).mode_prior if use_priors else total).nan_to_num(-math.inf)

    scores = torch.stack([score(*start) for start in zip(points, matchings, strict=True)])
    best = int(scores.argmax())
    measure = "with the matchings summed out" if summed else "at each start's own matching"
    note = (
        f"the best of {len(points)} starts by log density {measure}; the worst was "
        f"{float(scores.max() - scores.min()):.1f} lower"
    )
    # Starts that found one mode differ by Monte Carlo error, which their mean reduces.
    if summed and score(points.mean(0), matchings[best]) > scores[best]:
        return scores, points.mean(0), f"{note}; their mean, which is better still, is reported"
    return scores, points[best], note


def collapsed(target: Target, point: Tensor) -> list[Finding]:
    """Findings on scales that ran to zero, where a joint mode says nothing about the posterior."""
    now = target.split(point)
    before = target.split(target.first_point(0.0))
    limit = 0.35 * math.log(torch.finfo(point.dtype).eps)
    names = [n for n, site in target.sites.items() if site.positive and (now[n] - before[n] < limit).any()]
    if not names:
        return []
    message = (
        f"The estimate of {', '.join(names)} collapsed to zero. Either the data are fitted exactly, or it is "
        "the scale of other sites, whose joint mode is degenerate. Fix it at a value, or give it a prior that "
        "vanishes at zero."
    )
    return [Finding("unidentified", message)]


def unfinished(iterations: int) -> list[Finding]:
    message = (
        f"EM had not converged after {iterations} iterations, so the estimate is not the mode. Raise `iterations`."
    )
    return [Finding("truncation", message)]


def require_global_and_continuous(target: Target, method: str) -> None:
    for name, site in target.sites.items():
        if site.discrete is not None or name in target.per_row:
            kind = "is discrete" if site.discrete is not None else "is a latent site with one value for each row"
            raise ValueError(
                f"The site {name!r} {kind}, which {method} cannot update. Use ps.MCMC(), or sum it out of the "
                "model, as dist.MixtureSameFamily does."
            )
