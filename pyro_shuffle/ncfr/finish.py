"""The last steps of a fit that has a buffet."""

from __future__ import annotations

import torch
from torch import Generator

from pyro_shuffle.errors import Finding
from pyro_shuffle.infer.estimate import Estimate
from pyro_shuffle.infer.plan import Step
from pyro_shuffle.matching.probabilities import is_paired
from pyro_shuffle.ncfr.correction import DOUBT, correct
from pyro_shuffle.ncfr.reader import Reader
from pyro_shuffle.program.target import Target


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
