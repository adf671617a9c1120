"""A standard deviation that a compiled loop can draw, under any prior on (0, ∞)."""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyro_shuffle.program.target import Run, Target


class Scale(NamedTuple):
    """Its logarithm is `shift + power * point[place]`. The power is 1/2 if the site is a variance, for example."""

    sites: tuple[str, ...]  # its site's name, unless it is fixed
    place: int | None
    shift: float
    power: float
    prior: np.ndarray  # a table of that logarithm's log density, or empty

    @classmethod
    def fixed(cls, log_value: float) -> Scale:
        return cls((), None, log_value, 0.0, np.empty(0))

    @classmethod
    def of_site(cls, target: Target, name: str, run: Run, point: Tensor, log_value: float, power: float) -> Scale:
        """The scale that has the logarithm `log_value` in `run`, the model at `point`."""
        place = int(target.indices([name]))
        nodes = loops().LOWEST + loops().STEP * torch.arange(loops().NODES, dtype=torch.float64)
        log_sites = run.values[name].double().log().reshape(()) + (nodes - log_value) / power
        prior = run.fns[name].log_prob(log_sites.exp().reshape(-1, *run.values[name].shape)).reshape(-1) + log_sites
        return cls((name,), place, log_value - power * float(point[place]), power, prior.numpy())

    def read(self, points: np.ndarray) -> np.ndarray:
        """Each chain's logarithm."""
        if self.place is None:
            return np.full(len(points), self.shift)
        return self.shift + self.power * points[:, self.place]

    def write(self, points: np.ndarray, log_values: np.ndarray) -> None:
        if self.place is not None:
            points[:, self.place] = (log_values - self.shift) / self.power

    def log_prior(self, points: np.ndarray) -> np.ndarray:
        if self.place is None:
            return np.zeros(len(points))
        return np.array([loops().log_prior(self.prior, value) for value in self.read(points).tolist()])


@cache
def loops() -> Any:
    """The compiled loops. numba is slow to import."""
    from pyro_shuffle.ops import _scales_numba

    return _scales_numba
