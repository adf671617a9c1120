"""A gradient-free update of many independent scalars at once."""

from collections.abc import Callable

import torch
from torch import Generator, Tensor

from pyro_shuffle.ops.noise import gumbel, uniform

_POINTS = 8


def lattice_draw(log_density: Callable[[Tensor], Tensor], current: Tensor, fine: float, generator: Generator) -> Tensor:
    """Gibbs draws among evenly spaced points that include `current`, at a place that is uniform among them.

    `log_density` maps (points, *current.shape) to the same shape. The spacing is log-uniform from `fine` to 1, with
    most weight near `fine`, which should be about the smallest standard deviation that the density can have.
    """
    spread, place = uniform(current, generator, 2, *current.shape)
    steps = torch.arange(_POINTS, device=current.device).view(-1, *(1,) * current.dim()) - (place * _POINTS).floor()
    points = current + steps * min(fine, 0.5) ** (1 - spread.square())
    scores = log_density(points).nan_to_num(-torch.inf, neginf=-torch.inf) + gumbel(points, generator)
    best = scores.max(0, keepdim=True)
    return torch.where(best.values.isfinite(), points.gather(0, best.indices), current)[0]
