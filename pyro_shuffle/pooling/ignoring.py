"""The fit that an analyst would make without this package, to set beside the real one."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from pyro_shuffle.data.completions import carried_by
from pyro_shuffle.data.rows import Rows
from pyro_shuffle.data.weighting import reweighted
from pyro_shuffle.matching.starts import likeliest_links
from pyro_shuffle.ops.sums import index_add
from pyro_shuffle.pooling.pairings import clusters, paired_target
from pyro_shuffle.pooling.refit import refit
from pyro_shuffle.pooling.sandwich import adjusted
from pyro_shuffle.posterior.fit import Fit
from pyro_shuffle.posterior.values import site_values
from pyro_shuffle.program.links import GivenLinks
from pyro_shuffle.program.target import Target

_LANES = 4
_DRAWS = 250


def ignoring_the_problem(fit: Fit) -> dict[str, np.ndarray]:
    """Draws (lanes, draws, ...) of the model's sites if every link is trusted, and every input is its group's mean.

    Within a group the pairing then makes no difference, so for shuffled data this is the regression on groups' means.
    Of a linker's pairs, it keeps the likeliest.
    """
    rows = fit.rows
    if rows.candidates is not None:
        rows = carried_by(rows, likeliest_links(rows))
        with fit.isolated():
            given = GivenLinks(fit.target, reweighted(rows), likeliest_links(rows))
            return _fitted(fit, given.target, given.tables(likeliest_links(rows)))
    matching = fit.estimate.states.matching[0]
    rows = carried_by(rows, matching)
    tables = matching if rows.real is None else matching.masked_fill(~rows.real, len(rows))
    extras = {name: _group_means(rows, value) for name, value in rows.extras.items() if value.is_floating_point()}
    averaged = replace(rows, x=_group_means(rows, rows.x), extras={**rows.extras, **extras}, mapped=False)
    with fit.isolated():
        return _fitted(fit, paired_target(fit.target, reweighted(averaged), matching), tables)


def _fitted(fit: Fit, target: Target, table: Tensor) -> dict[str, np.ndarray]:
    tables = table.expand(_LANES, -1)
    refits = refit(target, fit.engine, tables, _DRAWS, fit.generator())
    points = adjusted(refits.density, refits.points, tables, clusters(fit.rows)).points
    return {name: value.cpu().numpy() for name, value in site_values(target, points, with_rows=False).items()}


def _group_means(rows: Rows, values: Tensor) -> Tensor:
    """For each input, the mean of `values` (N, ...) over the real inputs of its group."""
    groups = rows.groups.of_input
    real = torch.ones_like(groups, dtype=torch.bool) if rows.real is None else rows.real
    weights = real.to(values.dtype).view(-1, *(1,) * (values.dim() - 1))
    sums = index_add(torch.zeros_like(values), 0, groups, weights * values)
    counts = index_add(torch.zeros_like(weights), 0, groups, weights)
    return (sums / counts.clamp(min=1))[groups]
