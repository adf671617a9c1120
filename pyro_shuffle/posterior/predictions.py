"""Predictions for new rows: the outputs' means, and draws of them."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.distributions import Distribution

from pyro_shuffle.data.rows import Rows
from pyro_shuffle.distributions.family import FamilyDistribution
from pyro_shuffle.distributions.mismatch import of_true_pairs
from pyro_shuffle.distributions.outputs import cells
from pyro_shuffle.models.group_effects import groups_of
from pyro_shuffle.program.points import over_points
from pyro_shuffle.program.target import Target

_KEPT = 8_000_000  # draws times rows in memory at once
_SAMPLES = 4_000  # in all, for a mean that has no formula


def has_new_levels(rows: Rows) -> bool:
    """Whether some row has a level of a group effect that was not fitted."""
    return any(int(rows.extras[group.level_extra].max()) >= len(group.levels) for group in groups_of(rows))


def row_chunks(rows: Rows, draws: int, jointly: bool = False) -> Iterator[Rows]:
    """Views of a few rows at a time. To be drawn `jointly`, rows that may share a new level's effects stay together."""
    if jointly and has_new_levels(rows):
        return iter([rows])
    size = max(1, min(_KEPT // (draws * rows.scaling.y.mean.numel()), 16_384))
    return map(rows.take, torch.arange(len(rows), device=rows.x.device).split(size))


def row_draws(target: Target, points: Tensor, rows: Rows, noise: bool, count: int | None = None) -> Tensor:
    """(E, N, ...): for each point, a draw of each row's output, or its mean. `count` draws if the point is one.

    In place of the mean of categories with no order, it gives their probabilities.
    """

    def output(fn: Distribution) -> Tensor:
        if not noise:
            return _prediction(fn, -(-_SAMPLES // len(points)))[None]
        shape = torch.Size([count or 1])
        return fn.sample_prediction(shape) if isinstance(fn, FamilyDistribution) else fn.sample(shape)

    return _over_points(output, target, points, rows, count or 1)


def simulations(target: Target, points: Tensor, rows: Rows, count: int = 1) -> Tensor:
    """(E * count, N, ...): outputs as they would be observed. Unlike predictions, times are censored at random."""
    return _over_points(lambda fn: fn.sample(torch.Size([count])), target, points, rows, count)


def _prediction(fn: Distribution, samples: int) -> Tensor:
    single = cells(of_true_pairs(fn))
    return single.prediction if isinstance(single, FamilyDistribution) else mean_of(fn, samples)


def _over_points(
    function: Callable[[Distribution], Tensor], target: Target, points: Tensor, rows: Rows, count: int
) -> Tensor:
    def output(point: Tensor) -> dict[str, Tensor]:
        return {"y": function(target.run(point, rows).fn).to(point.dtype)}

    size = len(rows) * count * max(target.width // 4, 1) + sum(target.sizes) // 4
    draws = torch.cat([part["y"] for part in over_points(output, points, size)]).flatten(0, 1)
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
        rounds = -(-samples // 100)
        dtype = torch.get_default_dtype()
        means = [fn.sample(torch.Size([-(-samples // rounds)])).to(dtype).mean(0) for _ in range(rounds)]
        return torch.stack(means).mean(0)
