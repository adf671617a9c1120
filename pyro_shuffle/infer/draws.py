"""Functions of the model over many points: the sites' values, and predictions for new rows."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from pyro_shuffle.data import Data
from pyro_shuffle.distributions.mismatch import of_true_pairs
from pyro_shuffle.infer.target import Target

_CELLS = 200_000  # points times rows in one call of the model
_KEPT = 8_000_000  # draws times rows in memory at once
_SAMPLES = 4_000  # in all, for a mean that has no formula


def over_points(function: Callable[[Tensor], Any], points: Tensor, rows: int) -> Iterator[dict[str, Tensor]]:
    """`function`, which returns a dictionary of tensors, over `points` (E, P), a stack of results at a time."""
    batched = len(points) > 1
    for part in points.split(max(1, _CELLS // max(rows, 1))):
        if batched:
            try:
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "There is a performance drop")
                    results = torch.vmap(function, randomness="different")(part)
            except (RuntimeError, ValueError, NotImplementedError):  # the model cannot be batched
                batched = False
        if not batched:
            each = [function(point) for point in part]
            results = {key: torch.stack([one[key] for one in each]) for key in each[0]}
        yield results


def site_values(target: Target, points: Tensor, with_rows: bool) -> dict[str, Tensor]:
    """Each site's values at `points` (chain, draw, P). Without rows, they are points of `target.for_new_rows()`."""
    data = target.data
    of_rows = {*target.per_row, *target.over_rows}
    if not (with_rows and of_rows):
        target, data = target.for_new_rows(), data._take(torch.arange(min(len(data), 2), device=points.device))

    def values(point: Tensor) -> dict[str, Tensor]:
        found = target.run(point, data).values
        return {name: value for name, value in found.items() if with_rows or name not in of_rows}

    parts = list(over_points(values, points.flatten(0, 1), len(data) + sum(target.sizes) // 4))
    return {name: torch.cat([part[name] for part in parts]).unflatten(0, points.shape[:2]) for name in parts[0]}


def row_chunks(data: Data, draws: int) -> Iterator[Data]:
    size = max(1, min(_KEPT // (draws * data._y_moments.mean.numel()), 16_384))
    return map(data._take, torch.arange(len(data), device=data._x.device).split(size))


def row_draws(target: Target, points: Tensor, data: Data, noise: bool, count: int | None = None) -> Tensor:
    """(E, N, ...): for each point, a draw of each row's output, or its mean. `count` draws if the point is one."""

    def output(point: Tensor) -> dict[str, Tensor]:
        fn = target.run(point, data).fn
        if noise:
            return {"y": fn.sample(torch.Size([count or 1])).to(point.dtype)}
        return {"y": mean_of(fn, -(-_SAMPLES // len(points)))[None]}

    cells = len(data) * (count or 1) * max(target.width // 4, 1) + sum(target.sizes) // 4
    draws = torch.cat([part["y"] for part in over_points(output, points, cells)]).flatten(0, 1)
    if draws.isnan().any():
        raise ValueError(
            "The likelihood has no mean for some of these rows. Give the model a subclass of its distribution "
            "whose `mean` is the value that you want predicted, such as the median."
        )
    return draws


def mean_of(fn: Distribution, samples: int) -> Tensor:
    fn = of_true_pairs(fn)
    if isinstance(fn, torch.distributions.Categorical):
        return fn.probs @ torch.arange(fn.probs.shape[-1], dtype=fn.probs.dtype, device=fn.probs.device)
    try:
        return fn.mean
    except NotImplementedError:
        rounds, dtype = -(-samples // 100), torch.get_default_dtype()
        means = [fn.sample(torch.Size([-(-samples // rounds)])).to(dtype).mean(0) for _ in range(rounds)]
        return torch.stack(means).mean(0)
