"""A step that stands in for a whole trajectory of HMC where the density is nearly Normal, as it is with many rows."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Generator, Tensor

from pyro_shuffle.ops.noise import normal, uniform

_GOOD = 0.7  # the acceptance rate from which these steps are used


class NewtonSteps:
    """Metropolis proposals from a Normal density of fixed curvature, centred where a Newton step lands.

    The curvature comes from how the gradient changed along warm-up's trajectories. With `relaxation` below 0, a
    proposal lies across the centre from the present point.
    """

    def __init__(self, like: Tensor, size: int, relaxation: float) -> None:
        self._relaxation, self._products = relaxation, like.new_zeros(2, size, size, dtype=torch.float64)
        self._axes = like.new_zeros(size, size)  # rows along which the curvature is 1
        self._accepted, self._tried, self.in_use = like.new_zeros(()), 0, False

    def observe(self, move: Tensor, change: Tensor, accepted: Tensor) -> None:
        """Take note of the chains' moves (chains, P), and of the change in the gradient along each."""
        both = torch.where(accepted, torch.stack([move, change]), 0.0).double()
        self._products += both[0].T @ both

    def learn(self) -> None:
        curvature = -torch.linalg.solve_ex(*self._products).result
        root, failed = torch.linalg.cholesky_ex((curvature + curvature.T) / 2)
        self.in_use = bool((failed == 0) & root.isfinite().all())
        if self.in_use:
            self._axes = torch.linalg.inv(root).to(self._axes)

    def judge(self) -> None:
        self.in_use = self.in_use and self._tried >= 10 and bool(self._accepted > _GOOD * self._tried)

    def __call__(
        self, evaluate: Callable[[Tensor], tuple[Tensor, ...]], start: Tensor, generator: Generator
    ) -> tuple[Tensor, Tensor]:
        """The new positions, and each proposal's chance of acceptance."""
        back, pull, spread = self._axes, 1 - self._relaxation, (1 - self._relaxation**2) ** 0.5
        (before, gradient), noise = evaluate(start), normal(start, generator)
        move = torch.addmm(noise, gradient, back.T, beta=spread, alpha=pull)
        position = torch.addmm(start, move, back)
        after, gradient = evaluate(position)
        reverse = torch.addmm(move, gradient, back.T, beta=1 / spread, alpha=pull / spread)
        gain = after - before + (noise.square() - reverse.square()).sum(1) / 2
        chance = gain.exp().nan_to_num(0.0).clamp(max=1).to(start.dtype)
        self._accepted, self._tried = self._accepted + chance.mean(), self._tried + 1
        return torch.where((uniform(chance, generator) < chance)[:, None], position, start), chance
