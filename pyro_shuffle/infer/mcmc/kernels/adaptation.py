"""Warm-up tuning for Hamiltonian kernels: the step size and the mass. Each is part of a kernel's declared state."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import linear

MAX_DENSE = 64  # the most parameters for a dense mass matrix

Spread = Literal["draws", "gradients", "both"]  # whose spread a metric follows


@dataclass
class StepSize:
    """Each chain's, by Nesterov's dual averaging as in Hoffman and Gelman (2014), on the device."""

    value: Tensor
    centre: Tensor = field(init=False)  # towards which the log of the value is shrunk
    average: Tensor = field(init=False)  # of that log
    shortfall: Tensor = field(init=False)  # the mean of the target less the chance of acceptance
    count: int = field(init=False)

    def __post_init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self.average = self.value.log()
        self.centre = self.average + math.log(2)
        self.shortfall = torch.zeros_like(self.value)
        self.count = 0

    def update(self, chance: Tensor, target: float) -> None:
        self.count += 1
        self.shortfall = self.shortfall.lerp(target - chance, 1 / (self.count + 10))
        log_value = self.centre - self.shortfall * (math.sqrt(self.count) / 0.1)
        self.average = self.average.lerp(log_value, self.count**-0.75)
        self.value = log_value.exp()

    def settle(self) -> None:
        self.value = self.average.exp()

    def finish(self) -> None:
        """A chain that met no narrow place late in warm-up has too long a step, so none keeps more than the median."""
        self.settle()
        self.value = self.value.minimum(self.value.median())


@dataclass
class Metric:
    """A linear map from whitened coordinates to the point.

    The gradients' spread measures the curvature given the matching, which is what a trajectory feels, and the
    draws' spread measures how far there is to go. Whitening by their geometric mean serves both.
    """

    axes: Tensor  # (chains, P) if diagonal, else (chains, P, P)
    dense: Tensor | None = field(init=False)  # (P, P): the axes that all chains then share
    # Welford's running moments since the last update. The first dimension holds the draws', then the gradients'.
    mean: Tensor = field(init=False)
    squares: Tensor = field(init=False)
    count: int = field(init=False)

    def __post_init__(self) -> None:
        self._restart()

    def _restart(self) -> None:
        self.dense = self.axes[0].contiguous() if self.axes.ndim == 3 else None
        self.mean = self.axes.new_zeros(2, *self.axes.shape[:2])
        self.squares = self.axes.new_zeros(2, *self.axes.shape)
        self.count = 0

    def forward(self, whitened: Tensor) -> Tensor:
        """A step in whitened coordinates, as a step of the point."""
        return self.axes * whitened if self.dense is None else linear(whitened, self.dense)

    def backward(self, gradient: Tensor) -> Tensor:
        """A gradient with respect to the point, as one with respect to the whitened coordinates."""
        return self.axes * gradient if self.dense is None else gradient.mm(self.dense)

    def observe(self, point: Tensor, gradient: Tensor) -> None:
        values = torch.stack([point, gradient.nan_to_num(0.0, 0.0, 0.0)])
        self.count += 1
        before = values - self.mean
        self.mean = self.mean + before / self.count
        after = values - self.mean
        self.squares += before[..., None] * after[..., None, :] if self.axes.ndim == 3 else before * after

    def update(self, spread: Spread) -> None:
        """Whiten by the `spread` of what was observed since the last update."""
        if self.count >= 10:
            axes = self._dense_axes(spread) if self.axes.ndim == 3 else self._diagonal_axes(spread)
            if axes.isfinite().all():
                self.axes = axes.to(self.axes.dtype)
        self._restart()

    def _dense_axes(self, spread: Spread) -> Tensor:
        """The chains share a dense metric, and pool their spreads about their own means."""
        axes = self.axes.double()
        squares = self.squares.double()
        inverse = torch.linalg.inv(axes[0])
        weight = 1 / (1 + len(inverse) / (self.count * len(axes)))
        draws = _shrunk(inverse @ squares[0].mean(0) @ inverse.T / self.count, weight)
        if spread == "draws":
            return axes @ _power(draws, 0.5)
        gradients = _shrunk(axes[0].T @ squares[1].mean(0) @ axes[0] / self.count, weight)
        # The geometric mean of the covariances D and G⁻¹ is G^-½ (G^½ D G^½)^½ G^-½.
        root = _power(gradients, 0.5)
        inverse_root = _power(gradients, -0.5)
        return axes @ _power(inverse_root @ _power(root @ draws @ root, 0.5) @ inverse_root, 0.5)

    def _diagonal_axes(self, spread: Spread) -> Tensor:
        axes = self.axes.double()
        squares = self.squares.double()
        draws = squares[0] / axes.square() / self.count
        gradients = squares[1] * axes.square() / self.count
        if spread == "draws":
            return axes * (draws.mean(0) + 1e-8).sqrt()
        if spread == "gradients":
            return axes * (gradients + 1e-8).rsqrt()
        return axes * ((draws.mean(0) + 1e-8) / (gradients.mean(0) + 1e-8)) ** 0.25


def _shrunk(covariance: Tensor, weight: float) -> Tensor:
    return weight * covariance + torch.diag((1 - weight) * covariance.diagonal() + 1e-8)


def _power(matrix: Tensor, exponent: float) -> Tensor:
    values, vectors = torch.linalg.eigh(matrix.nan_to_num(0.0, 0.0, 0.0))
    return vectors * values.clamp(min=1e-16) ** exponent @ vectors.T


def window_ends(warmup: int) -> list[int]:
    """The sweeps at which the mass is re-estimated. The first only discards the way in."""
    return [int(share * warmup) for share in (0.08, 0.2, 0.4, 0.75)]
