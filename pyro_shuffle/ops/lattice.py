"""A gradient-free update of many independent scalars at once."""

from collections.abc import Callable

import torch
from torch import Generator, Tensor

from pyro_shuffle.ops.noise import gumbel, uniform

POINTS = 8


def lattice_draw(
    log_density: Callable[[Tensor], Tensor], current: Tensor, finest: float, generator: Generator
) -> Tensor:
    """Gibbs draws among evenly spaced points that include `current`, at a place that is uniform among them.

    Each of the points would have given the same lattice with the same probability, so a draw in proportion to the
    density keeps it. `log_density` maps (points, *current.shape) to the same shape. The spacing is random, from
    `finest` to 1, with most weight near `finest`: about the smallest standard deviation that the density can have.
    """
    coarseness, place = uniform(current, generator, 2, *current.shape)
    spacing = min(finest, 0.5) ** (1 - coarseness.square())
    indices = torch.arange(POINTS, device=current.device).view(POINTS, *(1,) * current.dim())
    points = current + (indices - (place * POINTS).floor()) * spacing
    scores = log_density(points).nan_to_num(-torch.inf, neginf=-torch.inf)
    best = (scores + gumbel(points, generator)).max(0, keepdim=True)  # a categorical draw, by the Gumbel-max trick
    return torch.where(best.values.isfinite(), points.gather(0, best.indices), current)[0]
