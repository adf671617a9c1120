"""What each row does to each estimate, at one point of the posterior and given its matching.

Let H be the curvature of minus the log posterior. As estimate j moves by one standard error, the others follow it
along `H⁻¹[j] / sqrt(H⁻¹[j, j])`. On that line, the slope of a row's log-likelihood is how many standard errors the row
pulls the estimate, and minus its curvature is the row's share of the information. For least squares these give the
DFBETAS and the partial leverage.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyro_shuffle.data.weighting import effective_weights
from pyro_shuffle.diagnostics.extremes import most_extreme
from pyro_shuffle.infer.engine import Engine
from pyro_shuffle.models import mismatch
from pyro_shuffle.ops.batches import spread_rows
from pyro_shuffle.pooling.directions import group_sites
from pyro_shuffle.posterior.names import entries
from pyro_shuffle.program.points import concatenated, over_points
from pyro_shuffle.program.target import Run, Target

MOST_ESTIMATES = 200
_SMALL_SITE = 10  # entries
_CELLS, _FEWEST_ROWS = 200_000, 2_000  # estimates times rows; above it, a sample stands for the ordinary rows
_EXTREME_ROWS = 200
_STEP = 0.1  # standard errors
_MOST_SHARE = 5.0  # a row that seems to hold so many times all the information lies at a jump, such as a threshold
_VAGUE = 0.5  # a standard error on the log scale, beyond which a line does not describe a positive estimate

Terms = Callable[[Tensor], dict[str, Tensor]]


class Sensitivity(NamedTuple):
    """For E estimates and n rows. An estimate is a coordinate of the point, so a positive one is on the log scale."""

    names: list[str]
    is_positive: list[bool]
    errors: np.ndarray  # (E,): the standard errors, given the matching
    inputs: np.ndarray  # (n,): the rows
    weights: np.ndarray  # (n,): how many rows each stands for
    pulls: np.ndarray  # (E, n)
    shares: np.ndarray  # (E, n)


def sensitivity(target: Target, engine: Engine, point: Tensor, matching: Tensor) -> Sensitivity | None:
    """None for a model whose sites mean nothing one at a time, are too many, or have no second derivatives."""
    sites = _estimated_sites(target)
    index = target.indices(sites)
    if target.is_unlabelled or not engine.is_identified or not 0 < len(index) <= MOST_ESTIMATES:
        return None
    inputs, weights = _weighted_rows(target, matching, max(_CELLS // (len(index) * target.width), _FEWEST_ROWS))

    outputs = matching[inputs]

    def run_at(estimates: Tensor) -> Run:
        moved = point.index_copy(0, index, estimates)
        return target.run(moved) if len(inputs) == len(matching) else target.run_rows(moved, inputs)

    right = run_at(point[index]).pairs.right(outputs)  # a pair counts as far as it is true
    if (survey_weights := effective_weights(target.rows)) is not None:
        right = right * survey_weights[inputs]

    def terms(estimates: Tensor) -> dict[str, Tensor]:
        run = run_at(estimates)
        of_rows = torch.where(right > 0, right * run.pairs.if_true(outputs), 0.0)
        return {"rows": of_rows, "prior": run.log_prior + run.log_jacobian}

    try:
        gradient, hessian = _derivatives(terms, point[index], weights)
    except (RuntimeError, NotImplementedError):
        return None
    if not hessian.isfinite().all():
        return None
    is_positive = [target.sites[name].positive for name in sites for _ in range(target.sites[name].shape.numel())]
    errors, lines = _lines(-hessian.double(), torch.tensor(is_positive, device=point.device))
    steps = _STEP * torch.cat([lines, -lines, torch.zeros_like(lines[:1])]).to(point.dtype)
    ahead, behind, here = _evaluate(terms, point[index] + steps, len(inputs))["rows"].double().split(len(index))
    shares = (2 * here - ahead - behind) / _STEP**2
    # The point is a draw. This is the slope at the top of each line, where the pulls balance.
    pulls = (ahead - behind) / (2 * _STEP) - shares * (lines @ gradient.double())[:, None]
    is_smooth = shares.abs().amax(1, keepdim=True) < _MOST_SHARE
    pulls = pulls * is_smooth
    shares = shares * is_smooth

    names = [entry for name in sites for entry in entries(target, name, target.sites[name].shape)]
    arrays = (part.nan_to_num(0, 0, 0).cpu().numpy() for part in (errors, inputs, weights, pulls, shares))
    return Sensitivity(names, is_positive, *arrays)


def _estimated_sites(target: Target) -> list[str]:
    """The continuous sites that all rows share. Others are held fixed: a group is meant to decide its own effect."""
    rows = target.rows
    features = rows.x[0].numel()
    of_groups = group_sites(target)
    found = []
    for name, site in target.sites.items():
        if site.discrete is not None or name in target.per_row or name in (*mismatch.SITES, *of_groups):
            continue
        is_small = site.shape.numel() <= _SMALL_SITE and rows.num_group_codes not in site.shape
        if is_small or features in site.shape or "y" in site.labels:
            found.append(name)
    return found


def _weighted_rows(target: Target, matching: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """All the inputs; or of over `most`, the extreme ones and a sample that stands for the others."""
    rows = target.rows
    if len(rows) <= most + 2 * _EXTREME_ROWS:
        return torch.arange(len(rows), device=matching.device), rows.x.new_ones(len(rows))
    extreme = most_extreme(rows, matching, _EXTREME_ROWS)
    sample = spread_rows(most, len(rows), matching.device).unique()
    sample = sample[~torch.isin(sample, extreme)]
    weights = rows.x.new_ones(len(extreme) + len(sample))
    weights[len(extreme) :] = (len(rows) - len(extreme)) / len(sample)
    return torch.cat([extreme, sample]), weights


def _evaluate(terms: Terms, points: Tensor, rows: int) -> dict[str, Tensor]:
    return concatenated(over_points(terms, points, rows))


def _derivatives(terms: Terms, estimates: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The gradient and the Hessian of the log posterior. Copy j of the estimates gives row j, all in one pass."""
    with torch.enable_grad():
        copies = estimates.repeat(len(estimates), 1).requires_grad_()
        found = _evaluate(terms, copies, len(weights))
        total = (found["rows"] * weights).sum() + found["prior"].sum()
        (gradients,) = torch.autograd.grad(total, copies, create_graph=True)
        (hessian,) = torch.autograd.grad(gradients.trace(), copies)
    return gradients[0].detach(), hessian


def _lines(curvature: Tensor, is_positive: Tensor) -> tuple[Tensor, Tensor]:
    """Each estimate's standard error, and how all of them move as it moves by that.

    Positive estimates follow only each other, and so do the rest. A product such as `scale * unit` has a bent ridge,
    which a straight line would leave. A vague scale, such as most of a horseshoe's, stays where it is.
    """
    is_known = ~is_positive | (curvature.diagonal() > _VAGUE**-2)
    together = (is_positive == is_positive[:, None]) & is_known & is_known[:, None]
    covariance = _inverse(torch.where(together, curvature, curvature.diagonal().diag_embed()))
    errors = covariance.diagonal().sqrt()
    is_known &= ~is_positive | (errors < _VAGUE)
    return errors, covariance / errors[:, None] * is_known[:, None]


def _inverse(curvature: Tensor) -> Tensor:
    """At a draw the log posterior may bend upwards in some direction, so only the sizes of the curvatures count."""
    scales = curvature.diagonal().abs().clamp(min=1e-12).sqrt()
    sizes, axes = torch.linalg.eigh(curvature / scales.outer(scales))
    return (axes / sizes.abs().clamp(min=1e-10)) @ axes.T / scales.outer(scales)
