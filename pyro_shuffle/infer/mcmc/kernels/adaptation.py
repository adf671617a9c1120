"""Warm-up tuning for HMC: the step size and the mass."""

from __future__ import annotations

import math

import torch
from torch import Tensor

MAX_DENSE = 64  # the most parameters for a dense mass matrix


class StepSize:
    """Nesterov's dual averaging, as in Hoffman and Gelman (2014), on the device."""

    def __init__(self, first: Tensor, target: float) -> None:
        self.value, self._target = first, target
        self.restart()

    def restart(self) -> None:
        self._centre, self._average = self.value.log() + math.log(2), self.value.log()
        self._error, self._count = torch.zeros_like(self.value), 0

    def update(self, accept: Tensor) -> None:
        self._count += 1
        self._error = self._error.lerp(self._target - accept, 1 / (self._count + 10))
        log_value = self._centre - self._error * (math.sqrt(self._count) / 0.1)
        self._average = self._average.lerp(log_value, self._count**-0.75)
        self.value = log_value.exp()

    def settle(self) -> None:
        self.value = self._average.exp()


class Metric:
    """A linear map from whitened coordinates to the point: (chains, P) if diagonal, else (chains, P, P).

    The gradients' spread measures the curvature given the matching, which is what a trajectory feels, and the
    draws' spread measures how far there is to go. Whitening by their geometric mean serves both. A network's
    draws are still diffusing during warm-up, so `gradients_only` leaves them out.
    """

    def __init__(self, axes: Tensor, gradients_only: bool) -> None:
        self.axes, self._gradients_only = axes, gradients_only
        self._dense = axes.dim() == 3
        self._restart()

    def forward(self, whitened: Tensor) -> Tensor:
        return (self.axes @ whitened[..., None])[..., 0] if self._dense else self.axes * whitened

    def backward(self, gradient: Tensor) -> Tensor:
        return (gradient[:, None] @ self.axes)[:, 0] if self._dense else self.axes * gradient

    def _restart(self) -> None:
        self._count, self._mean = 0, self.axes.new_zeros(2, *self.axes.shape[:2])
        self._squares = self.axes.new_zeros(2, *self.axes.shape)

    def observe(self, point: Tensor, gradient: Tensor) -> None:
        values = torch.stack([point, gradient.nan_to_num(0.0, 0.0, 0.0)])
        self._count += 1
        before = values - self._mean
        self._mean = self._mean + before / self._count
        after = values - self._mean
        self._squares += before[..., None] * after[..., None, :] if self._dense else before * after

    def update(self) -> None:
        """Whiten by what was observed since the last update."""
        count, squares = self._count, self._squares.double()
        self._restart()
        if count < 10:
            return
        axes = self.axes.double()
        if self._dense:
            # The chains share a dense metric, and pool their spreads about their own means.
            inverse = torch.linalg.inv(axes[0])
            draws, gradients = inverse @ squares[0].mean(0) @ inverse.T, axes[0].T @ squares[1].mean(0) @ axes[0]
            weight = 1 / (1 + len(inverse) / (count * len(axes)))
            draws, gradients = (_shrunk(matrix / count, weight) for matrix in (draws, gradients))
            root, inverse_root = _power(gradients, 0.5), _power(gradients, -0.5)
            axes = axes @ _power(inverse_root @ _power(root @ draws @ root, 0.5) @ inverse_root, 0.5)
        else:
            draws, gradients = squares[0] / axes.square() / count, squares[1] * axes.square() / count
            if self._gradients_only:
                axes = axes * (gradients + 1e-8).rsqrt()
            else:
                axes = axes * ((draws.mean(0) + 1e-8) / (gradients.mean(0) + 1e-8)) ** 0.25
        if axes.isfinite().all():
            self.axes = axes.to(self.axes.dtype)


def _shrunk(covariance: Tensor, weight: float) -> Tensor:
    return weight * covariance + torch.diag((1 - weight) * covariance.diagonal() + 1e-8)


def _power(matrix: Tensor, exponent: float) -> Tensor:
    values, vectors = torch.linalg.eigh(matrix.nan_to_num(0.0, 0.0, 0.0))
    return vectors * values.clamp(min=1e-16) ** exponent @ vectors.T


def window_ends(warmup: int) -> list[int]:
    """The sweeps at which the mass is re-estimated. The first only discards the way in."""
    return [int(share * warmup) for share in (0.08, 0.2, 0.4, 0.75)]
