"""What a fit says of outputs: the density of new ones, and the values of missing ones."""

from __future__ import annotations

import torch
from torch import Generator, Tensor

from pyro_shuffle.data import Data
from pyro_shuffle.ncfr.reader import Reader
from pyro_shuffle.ncfr.row_likelihood import rows_log_likelihood
from pyro_shuffle.ops.groups import invert
from pyro_shuffle.posterior.predictions import mean_of
from pyro_shuffle.posterior.values import evenly, over_points
from pyro_shuffle.program.density import State
from pyro_shuffle.program.target import Target

_FACTOR_DRAWS = 100


def log_densities(target: Target, points: Tensor, data: Data, generator: Generator) -> Tensor:
    """(E, N): the log density of each output of the paired view `data`, under E of the shared `points`."""
    assert data._y is not None
    if target.is_factor_model:
        model = Reader(target)
        x, y = model.inputs(data._x), model.in_standard_units(data._y.double()).T
        parts = evenly(points, _FACTOR_DRAWS).split(10)
        found = torch.cat(
            [rows_log_likelihood(model.read_shared(part), x, y, model.sparse, generator) for part in parts]
        )
        return found - model.y_unit.log() @ (~y.isnan()).double()
    shared, rows = target.for_new_rows(), torch.arange(len(data), device=points.device)
    parts = over_points(lambda point: {"y": shared.run(point, data).pairs(rows)}, points, len(data) * target.width)
    return torch.cat([part["y"] for part in parts])


def missing_cells(target: Target, states: State, count: int | None) -> Tensor:
    """The mean over `states` of each missing cell, or `count` draws of them."""
    assert target.data._y is not None
    missing, found, stored = target.data._y.isnan(), [], len(states.point)
    inputs = target.data._num_inputs
    for index in evenly(torch.arange(stored, device=missing.device), count or 200).tolist():
        fn, held = target.run(states.point[index]).fn, invert(states.matching[index])
        values = mean_of(fn, 100)[None] if count is None else fn.sample(torch.Size([-(-count // stored)]))
        if inputs < len(held):  # an output that has no input is like that of any input
            others = values[:, torch.randint(inputs, (len(held) - inputs,), device=held.device)]
            others = values[:, :inputs].mean(1, keepdim=True).expand_as(others) if count is None else others
            values = torch.cat([values[:, :inputs], others], 1)
        found.append(values[:, held][:, missing].to(states.point.dtype))
    return torch.cat(found).mean(0) if count is None else evenly(torch.cat(found), count)
