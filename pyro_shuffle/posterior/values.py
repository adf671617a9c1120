"""The model's sites over many points."""

from __future__ import annotations

import torch
from torch import Tensor

from pyro_shuffle.program.points import concatenated, over_points
from pyro_shuffle.program.target import Target


def site_values(target: Target, points: Tensor, with_rows: bool) -> dict[str, Tensor]:
    """Each site's values at `points` (chain, draw, P). Without rows, they are points of `target.for_new_rows()`."""
    rows = target.rows
    of_rows = {*target.per_row, *target.over_rows}
    if not (with_rows and of_rows):
        target = target.for_new_rows()
        rows = rows.head(2)

    def values(point: Tensor) -> dict[str, Tensor]:
        found = target.run(point, rows).values
        return {name: value for name, value in found.items() if with_rows or name not in of_rows}

    found = concatenated(over_points(values, points.flatten(0, 1), len(rows) + sum(target.sizes) // 4))
    return {name: value.unflatten(0, points.shape[:2]) for name, value in found.items()}


def evenly(points: Tensor, count: int) -> Tensor:
    """At most `count` of `points`, spread over them."""
    return points[torch.linspace(0, len(points) - 1, min(count, len(points)), device=points.device).long()]
