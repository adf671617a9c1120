"""Many quasi-Newton searches in one batch, and which of them have reached the same hill."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

Evaluate = Callable[[Tensor], tuple[Tensor, Tensor]]
"""From points (L, P) to their log densities and gradients."""

_WATCHED = 10  # steps, between looks at the progress
_STALLED = 0.005  # a gain in those steps, below which a search has settled
_ON_THE_WAY = (0.1, 0.3, 0.5, 0.8)  # shares of the way between two ends, where a dip is looked for
_DIP = 0.05


class Ends(NamedTuple):
    """Where L searches stopped."""

    points: Tensor  # (L, P)
    heights: Tensor
    settled: Tensor  # whether they had ceased to rise

    def take(self, which: Tensor) -> Ends:
        return Ends(*(part[which] for part in self))


def climb(
    evaluate: Evaluate,
    points: Tensor,
    moved: Tensor,
    axes: Tensor,
    steps: int,
    enough: Callable[[Tensor], bool] = lambda settled: bool(settled.all()),
) -> Ends:
    """BFGS from each of `points`, along its own `axes` (L, moved, A), whose lengths are those of a first step.

    SciPy's optimisers take one start at a time, and a batch of the model costs little more than one point. So each
    step here is one evaluation of them all, and a search whose step fails tries a shorter one in the next.
    """
    axes = axes.double()
    origins = points[:, moved].double()

    def placed(position: Tensor) -> Tensor:
        return points.index_copy(1, moved, (origins + (axes @ position)[..., 0]).to(points.dtype))

    def at(position: Tensor) -> tuple[Tensor, Tensor]:
        height, gradient = evaluate(placed(position))
        return height[:, None, None], axes.mT @ gradient[:, moved, None].double()

    position = axes.new_zeros(len(points), axes.shape[2], 1)
    height, slope = at(position)
    inverse = torch.ones_like(position[..., 0]).diag_embed()  # of the curvature
    radius = torch.ones_like(height)
    earlier = height
    settled = torch.zeros_like(height.flatten(), dtype=torch.bool)
    for count in range(1, steps + 1):
        step = inverse @ slope
        length = step.norm(dim=1, keepdim=True)
        is_whole = length <= radius
        step = torch.where(is_whole, step, step * (radius / length)).nan_to_num(0.0, 0.0, 0.0)
        length = length.fmin(radius)
        new_height, new_slope = at(position + step)
        is_better = new_height > height + 1e-4 * (slope.mT @ step).clamp(min=0)
        inverse = torch.where(is_better, _updated(inverse, step, slope - new_slope, is_whole), inverse)
        radius = torch.where(is_better, radius.maximum(2 * length), length / 4)
        position = torch.where(is_better, position + step, position)
        height = torch.where(is_better, new_height, height)
        slope = torch.where(is_better, new_slope, slope)
        if count % _WATCHED == 0:
            settled = ~(height - earlier > _STALLED).flatten()
            earlier = height
            if enough(settled):
                break
    return Ends(placed(position), height.flatten(), settled)


def _updated(inverse: Tensor, step: Tensor, change: Tensor, is_whole: Tensor) -> Tensor:
    """BFGS's update. It is slow to forget a curvature that was too high, so a step that proves short scales it up."""
    bend = step.mT @ change
    image = inverse @ change
    expected = change.mT @ image
    growth = torch.where(is_whole, torch.where(bend > 0, (bend / expected).clamp(1, 4), 2.0), 1.0)
    inverse = growth * inverse
    cross = step @ (growth * image).mT
    updated = inverse + ((1 + growth * expected / bend) * (step @ step.mT) - cross - cross.mT) / bend
    return torch.where((bend > 0) & updated.sum((1, 2), keepdim=True).isfinite(), updated, inverse)


def hills(evaluate: Evaluate, ends: Ends, switched: Tensor, wanted: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """The highest of the `wanted` ends on each of at `most` so many hills; and the number of each end's hill, or -1.

    An end is on a higher one's hill if the straight way there does not dip, and their `switched` entries agree.
    """
    numbers = torch.full_like(ends.heights, -1, dtype=torch.long)
    tops: list[Tensor] = []
    left = wanted.nonzero()[:, 0]
    shares = ends.points.new_tensor(_ON_THE_WAY)[:, None, None]
    while len(left) and len(tops) < most:
        top = left[ends.heights[left].argmax()]
        summit = ends.points[top]
        is_on_it = (ends.points[left] == summit)[:, switched].all(1)
        for share in shares:
            open_ = left[is_on_it]
            way = evaluate(ends.points[open_].lerp(summit, share))[0]
            is_on_it[is_on_it.clone()] = (way > ends.heights[open_] - _DIP) | (open_ == top)
        numbers[left[is_on_it]] = len(tops)
        tops.append(top)
        left = left[~is_on_it]
    return torch.stack(tops) if tops else left, numbers
