"""Warps, which pull in the long tail of a skewed input before a network's units see it.

A warp is (5, d). Its rows are slope, shift, gain, origin and width, and it takes a column x to
`slope * x + shift + gain * asinh((x - origin) / width)`. Either the slope is 1 and x stays as it is, or the slope is 0.
"""

import torch
from torch import Tensor

from pyro_shuffle.ops.ranks import normal_scores

_ROWS = 4096  # from which a warp is chosen
_WIDTHS = [0.05 * 2**power for power in range(8)]  # in standard deviations: from nearly a logarithm to nearly a line
_CHANCE = 2.0  # over the number of rows: a rise in correlation that a Normal column seldom gives


def warped(x: Tensor, warp: Tensor) -> Tensor:
    """(N, d), or (draws, N, d) if the warp has a leading dimension for draws."""
    slope, shift, gain, origin, width = warp.reshape(*warp.shape[:-2][:1], 5, 1, -1).unbind(-3)
    return slope * x + shift + gain * torch.asinh((x - origin) / width)


def choose_warp(x: Tensor, mean: Tensor, sd: Tensor) -> Tensor:
    """The warp that makes each column most like a Normal sample, and leaves it that `mean` and `sd`.

    A column's origin is its least value or its greatest. Likeness is the correlation with its Normal scores.
    """
    ordered = x[:: -(-len(x) // _ROWS)].double().sort(0).values
    mean = mean.double()
    sd = sd.double()
    scores = normal_scores(ordered)
    zero = torch.zeros_like(mean)
    best = torch.stack([zero + 1, zero, zero, mean, sd])
    highest = _correlation(ordered, scores) + _CHANCE / len(ordered)
    for origin in (ordered[0], ordered[-1]):
        for width in _WIDTHS:
            bent = torch.asinh((ordered - origin) / (width * sd))
            gain = sd / bent.std(0, correction=0)
            candidate = torch.stack([zero, mean - gain * bent.mean(0), gain, origin, width * sd])
            correlation = _correlation(bent, scores)
            is_better = (correlation > highest) & (ordered[0] < ordered[-1])
            best = torch.where(is_better, candidate, best)
            highest = torch.where(is_better, correlation, highest)
    return best.to(x.dtype)


def _correlation(first: Tensor, second: Tensor) -> Tensor:
    first = first - first.mean(0)
    second = second - second.mean(0)
    return (first * second).sum(0) / (first.norm(dim=0) * second.norm(dim=0))
