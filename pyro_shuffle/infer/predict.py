"""Predictions for new rows."""

import torch
from torch import Tensor
from torch.distributions import Distribution

from pyro_shuffle.data import Data
from pyro_shuffle.infer.target import Target

_ROWS = 16_384  # at a time
_DRAWS = 4_000  # in all, for a likelihood that does not know its mean


def predict_mean(target: Target, points: Tensor, data: Data) -> Tensor:
    """The mean output of each row of `data`, averaged over `points` (E, P)."""
    means = []
    for rows in torch.arange(len(data), device=points.device).split(_ROWS):
        part = data._take(rows)
        means.append(sum(_mean(target.run(point, part).fn, _DRAWS // len(points) + 1) for point in points))
    return torch.cat(means) / len(points)


def _mean(fn: Distribution, draws: int) -> Tensor:
    if isinstance(fn, torch.distributions.Categorical):
        return fn.probs @ torch.arange(fn.probs.shape[-1], dtype=fn.probs.dtype, device=fn.probs.device)
    try:
        mean = fn.mean
    except NotImplementedError:
        rounds = -(-draws // 100)
        return (
            sum(
                fn.sample(torch.Size([-(-draws // rounds)])).to(torch.get_default_dtype()).mean(0)
                for _ in range(rounds)
            )
            / rounds
        )
    if mean.isnan().any():
        raise ValueError(
            f"The likelihood {type(fn).__name__} has no mean for some of these rows. Give the model a subclass "
            "whose `mean` is the value that you want predicted, such as its median."
        )
    return mean
