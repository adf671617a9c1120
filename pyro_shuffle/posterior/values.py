"""The model's sites, and any other function of it, over many points."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from pyro_shuffle.program.batching import batched
from pyro_shuffle.program.target import Target

_CELLS = 200_000  # points times rows in one call of the model


def over_points(function: Callable[..., Any], points: Tensor, rows: int, *more: Tensor) -> Iterator[dict[str, Tensor]]:
    """`function`, which returns a dictionary of tensors, over `points` (E, P), a stack of results at a time.

    Each of `more` has an entry for each point, which the function gets after it.
    """
    ways: list[Any] = [torch.vmap, batched] if len(points) > 1 else []  # the second takes more models
    size = max(1, _CELLS // max(rows, 1))
    for parts in zip(*(argument.split(size) for argument in (points, *more)), strict=True):
        results = None
        while ways and results is None:
            try:
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "There is a performance drop")
                    results = ways[0](function, randomness="different")(*parts)
            except (RuntimeError, ValueError, TypeError, IndexError):  # the model cannot be batched in this way
                del ways[0]
        if results is None:
            each = [function(*arguments) for arguments in zip(*parts, strict=True)]
            results = {key: torch.stack([one[key] for one in each]) for key in each[0]}
        yield results


def concatenated(parts: Iterable[dict[str, Tensor]]) -> dict[str, Tensor]:
    """The batches of `over_points` as one."""
    batches = list(parts)
    return {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}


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
