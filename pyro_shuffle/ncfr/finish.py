"""The last step of a fit of `NCFR`: the correction of `correction.py`, where it applies."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Generator

from pyro_shuffle.errors import Finding
from pyro_shuffle.infer.estimate import Draws
from pyro_shuffle.infer.plan import Step
from pyro_shuffle.ncfr.correction import TREND_FOUND, correct
from pyro_shuffle.ncfr.reader import Reader


def corrected(estimate: Draws, generator: Generator) -> Draws:
    """The estimate of `NCFR` on paired rows, with any trend in its residuals removed and reported."""
    target = estimate.target
    mark = target.sites["factors"].factor_model
    assert mark is not None
    if not mark.correct or mark.gated or "usage" not in target.sites:
        return estimate
    if not target.rows.is_paired or "phantom" in target.sites:
        return estimate
    model = Reader(target)
    points = estimate.points
    if not {"direct", "baseline"} <= model.updated:
        return estimate
    y = model.y.T
    if model.missing is not None:
        assert estimate.imputed is not None
        missing = model.missing.T
        imputed = model.in_standard_units(y.masked_scatter(missing, estimate.imputed.double()))
        y = torch.where(missing, imputed, y)
    y = y[target.rows.groups.any_matching].T
    found = correct(model, estimate.predictors.unflatten(0, points.shape[:2]), y, generator)
    if found is None:
        return estimate
    shared, score = found
    points = points.index_copy(2, target.shared_indices, shared) if estimate.with_rows else shared
    estimate.plan.steps.append(Step(("direct", "baseline"), "then a ridge regression of each draw's residuals", False))
    return replace(
        estimate,
        points=points,
        predictors=shared.flatten(0, 1),
        findings=[*estimate.findings, Finding("misfit", TREND_FOUND.format(score=score))],
    )
