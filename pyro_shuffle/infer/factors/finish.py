"""The last steps of a fit that has a buffet."""

from __future__ import annotations

import torch
from torch import Generator

from pyro_shuffle.errors import Finding
from pyro_shuffle.infer.factors.correction import DOUBT, correct
from pyro_shuffle.infer.factors.reader import Reader
from pyro_shuffle.infer.matches import is_paired
from pyro_shuffle.infer.plan import Estimate, Step
from pyro_shuffle.infer.target import Target

TRUNCATED = (
    "The factors filled all {slots} slots of {name!r} in {share:.0%} of the draws, so the cap shaped the result. "
    "Raise it with IBP(max_factors=...), or with the `slots` of your own IndianBuffet."
)


def truncation(target: Target, estimate: Estimate) -> list[Finding]:
    """A finding for each buffet that ran out of slots."""
    shared, findings = target.for_new_rows(), []
    for name, site in shared.sites.items():
        if site.spiked and (share := float(estimate.predictors[:, shared.indices([name])].all(1).double().mean())):
            message = TRUNCATED.format(slots=site.shape[0], name=name, share=max(share, 0.01))
            findings.append(Finding("truncation", message))
    return findings


def corrected(target: Target, estimate: Estimate, generator: Generator) -> Estimate:
    """The estimate of `NCFR` on paired rows, with any trend in its residuals removed and reported."""
    wanted = getattr(target.program, "_correct", False) and "usage" in target.sites
    wanted = wanted and not getattr(target.program, "_gated", False)
    if not (target.is_factor_model and wanted and is_paired(target.data) and "phantom" not in target.sites):
        return estimate
    model, points = Reader(target), estimate.points
    if not {"direct", "baseline"} <= model.own:
        return estimate
    y = model.y.T
    if model.missing is not None:
        assert estimate.imputed is not None
        y = torch.where(
            model.missing.T, model.in_standard_units(y.masked_scatter(model.missing.T, estimate.imputed.double())), y
        )
    y = y[target.data._groups.any_matching].T
    if (found := correct(model, estimate.predictors.unflatten(0, points.shape[:2]), y, generator)) is None:
        return estimate
    shared, score = found
    points = points.index_copy(2, target.indices(target.for_new_rows().sites), shared) if estimate.with_rows else shared
    estimate.plan.steps.append(Step(("direct", "baseline"), "then a ridge regression of each draw's residuals", False))
    return estimate._replace(
        points=points,
        predictors=shared.flatten(0, 1),
        findings=[*estimate.findings, Finding("misfit", DOUBT.format(score=score))],
    )
