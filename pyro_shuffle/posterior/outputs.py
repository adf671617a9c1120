"""What a fit says of outputs: the density of new ones, and the values of missing ones."""

from __future__ import annotations

import torch
from torch import Tensor

from pyro_shuffle.data.rows import Rows
from pyro_shuffle.ops.groups import invert
from pyro_shuffle.posterior.predictions import mean_of
from pyro_shuffle.posterior.values import evenly
from pyro_shuffle.program.density import State
from pyro_shuffle.program.points import over_points
from pyro_shuffle.program.target import Target


def log_densities(target: Target, points: Tensor, rows: Rows) -> Tensor:
    """(E, N): the log density of each output of the paired view `rows`, under each of the shared `points`."""
    shared = target.for_new_rows()
    matching = torch.arange(len(rows), device=points.device)
    parts = over_points(
        lambda point: {"y": shared.run(point, rows).pairs.log_likelihood(matching)}, points, len(rows) * target.width
    )
    return torch.cat([part["y"] for part in parts])


def missing_cells(target: Target, states: State, count: int | None) -> Tensor:
    """The mean over `states` of each missing cell, or `count` draws of them."""
    assert target.rows.y is not None
    missing = target.rows.y.isnan()
    stored = len(states.point)
    inputs = target.rows.num_inputs
    found = []
    for index in evenly(torch.arange(stored, device=missing.device), count or 200).tolist():
        fn = target.run(states.point[index]).fn
        held = invert(states.matching[index])  # the input of each output
        values = mean_of(fn, 100)[None] if count is None else fn.sample(torch.Size([-(-count // stored)]))
        if inputs < len(held):  # an output that has no input is like that of any input
            others = values[:, torch.randint(inputs, (len(held) - inputs,), device=held.device)]
            others = values[:, :inputs].mean(1, keepdim=True).expand_as(others) if count is None else others
            values = torch.cat([values[:, :inputs], others], 1)
        found.append(values[:, held][:, missing].to(states.point.dtype))
    return torch.cat(found).mean(0) if count is None else evenly(torch.cat(found), count)
