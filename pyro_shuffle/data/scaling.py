"""Summaries of the data that do not depend on the matching. Default priors and coordinates rest on them."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyro_shuffle.data.mismatch import Mismatch
from pyro_shuffle.data.warps import choose_warp
from pyro_shuffle.ops.groups import Groups


def chunks(values: Tensor) -> tuple[Tensor, ...]:
    """Views of a few rows each, so that a pass over `values` needs little memory."""
    return values.split(max(1, 2**20 // max(1, values.shape[1:].numel())))


class Moments(NamedTuple):
    """A mean and a spread for each column. The spread is never zero."""

    mean: Tensor
    sd: Tensor

    @classmethod
    def of(cls, values: Tensor) -> "Moments":
        """Over the rows of `values`, leaving out NaN. A constant column's spread is its size, or 1."""
        parts, zero = chunks(values), values.new_zeros(values.shape[1:], dtype=torch.float64)
        count = sum(((~part.isnan()).sum(0) for part in parts), zero).clamp(min=1)
        mean = sum((part.double().nansum(0) for part in parts), zero) / count
        sd = (sum(((part.double() - mean).square().nansum(0) for part in parts), zero) / count).sqrt().nan_to_num()
        return cls(mean, torch.where(sd > 1e-13 * mean.abs(), sd, mean.abs().clamp(min=1)))

    def like(self, tensor: Tensor) -> "Moments":
        return Moments(self.mean.to(tensor), self.sd.to(tensor))


@dataclass(frozen=True, eq=False)
class Scaling:
    """What the default priors and the sampler's coordinates know of the fitted data. No view of rows changes it."""

    x: Moments
    y: Moments
    extras: Mapping[str, Moments]
    fitted_x: Tensor  # the inputs, without fillers
    fitted_y: Tensor | None
    mismatch: Mismatch | None  # that of all the fitted rows
    fitted_extras: Mapping[str, Tensor]  # without fillers
    fitted_groups: Groups

    @cached_property
    def noise_floor(self) -> Tensor:
        assert self.fitted_y is not None
        return noise_floor(self.fitted_y)

    @cached_property
    def warp(self) -> Tensor:
        return choose_warp(self.fitted_x, *self.x)


def noise_floor(y: Tensor) -> Tensor:
    """For each column of `y`, the least noise that a mixture should be allowed, as a share of its spread.

    A component could otherwise shrink onto a repeated value, whose density has no bound. The floor is the root of the
    chance that two of the column's values are equal, times 0.7, and at least 0.001. A constant column has no
    mixture to fear, and gets that least floor.
    """
    ordered = y.T.sort(1).values.nan_to_num(torch.inf).contiguous()
    seen = ordered.isfinite()
    equals = torch.searchsorted(ordered, ordered, right=True) - torch.searchsorted(ordered, ordered) - 1
    chance = (equals * seen).sum(1).double() / (seen.sum(1) * (seen.sum(1) - 1)).clamp(min=1)
    return (0.7 * chance.sqrt() * (chance < 1)).clamp(min=1e-3)


def value_ranks(y: np.ndarray) -> np.ndarray:
    """Integers that order the rows of `y` and are equal for equal rows. Missing values come last."""
    y = np.nan_to_num(y.reshape(len(y), -1), nan=np.inf)
    if y.shape[1] == 1:
        return np.unique(y[:, 0], return_inverse=True)[1]
    return np.unique(y, axis=0, return_inverse=True)[1].reshape(-1)
