"""A step that stands in for a whole trajectory of HMC where the density is nearly Normal, as it is with many rows."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Generator, Tensor

from pyro_shuffle.infer.kernel import Info
from pyro_shuffle.ops.noise import normal, uniform

_GOOD = 0.7  # the acceptance rate from which these steps are used


class Place(NamedTuple):
    """Each chain's position (chains, P), with the log density and its gradient there."""

    position: Tensor
    log_prob: Tensor
    gradient: Tensor

    def moved_to(self, proposal: Place, accept: Tensor) -> Place:
        return Place(
            torch.where(accept[:, None], proposal.position, self.position),
            torch.where(accept, proposal.log_prob, self.log_prob),
            torch.where(accept[:, None], proposal.gradient, self.gradient),
        )


@dataclass
class NewtonSteps:
    """Metropolis proposals from a Normal density of fixed curvature, centred where a Newton step lands.

    The curvature comes from how the gradient changed along warm-up's trajectories.
    """

    products: Tensor  # (2, P, P): the sums of each move times itself, and times its change in the gradient
    axes: Tensor  # (P, P): rows along which the curvature is 1
    accepted: Tensor  # the sum of the mean chance of acceptance
    tried: int = 0
    in_use: bool = False

    @classmethod
    def untrained(cls, like: Tensor, size: int) -> NewtonSteps:
        return cls(like.new_zeros(2, size, size, dtype=torch.float64), like.new_zeros(size, size), like.new_zeros(()))

    def observe(self, move: Tensor, change: Tensor, accepted: Tensor) -> None:
        """Take note of the chains' moves (chains, P), and of the change in the gradient along each."""
        both = torch.where(accepted, torch.stack([move, change]), 0.0).double()
        self.products += both[0].T @ both

    def learn(self) -> None:
        """Fit the curvature by least squares, and go on trial if it is that of a Normal density."""
        curvature = -torch.linalg.solve_ex(*self.products).result
        root, failed = torch.linalg.cholesky_ex((curvature + curvature.T) / 2)
        self.in_use = bool((failed == 0) & root.isfinite().all())
        if self.in_use:
            self.axes = torch.linalg.inv(root).to(self.axes)

    def count(self, chance: Tensor) -> None:
        """Take note of a step that was made on trial, with each chain's `chance` of acceptance."""
        self.accepted = self.accepted + chance.mean()
        self.tried += 1

    def judge(self) -> None:
        self.in_use = self.in_use and self.tried >= 10 and bool(self.accepted > _GOOD * self.tried)

    def step(
        self, evaluate: Callable[[Tensor], tuple[Tensor, ...]], start: Place, relaxation: float, generator: Generator
    ) -> tuple[Place, Info]:
        """The new places, and the statistics that a trajectory of one step would have.

        Along the axes, with g the gradient and r the `relaxation`, x' = x + (1 - r) g(x) + √(1 - r²) ε. So for r below
        0 a proposal lies across the centre from the present point.
        """
        pull = 1 - relaxation
        spread = (1 - relaxation**2) ** 0.5
        noise = normal(start.position, generator)
        move = torch.addmm(noise, start.gradient, self.axes.T, beta=spread, alpha=pull)
        position = torch.addmm(start.position, move, self.axes)
        proposal = Place(position, *evaluate(position))
        # log ratio = log p(x') - log p(x) + (|ε|² - |ε'|²) / 2, where ε' is the noise that would lead back.
        reverse = torch.addmm(move, proposal.gradient, self.axes.T, beta=1 / spread, alpha=pull / spread)
        energy = noise.square().sum(1) / 2 - start.log_prob
        new_energy = reverse.square().sum(1) / 2 - proposal.log_prob
        chance = (energy - new_energy).exp().nan_to_num(0.0).clamp(max=1).to(position.dtype)
        accept = uniform(chance, generator) < chance
        return start.moved_to(proposal, accept), Info(
            accept=chance,
            divergent=torch.zeros_like(accept),
            energy=torch.where(accept, new_energy, energy),
            step_size=torch.full_like(chance, spread),
            n_steps=torch.ones_like(accept, dtype=torch.long),
        )
