"""Hamiltonian Monte Carlo on the compiled model."""

from __future__ import annotations

import math
import random
from collections.abc import Sequence
from functools import partial

import torch
from torch import Generator, Tensor

from pyro_shuffle.infer.guards import require_counts
from pyro_shuffle.infer.kernel import Info, Kernel
from pyro_shuffle.infer.mcmc.kernels.adaptation import MAX_DENSE, Metric, StepSize, window_ends
from pyro_shuffle.infer.mcmc.kernels.base import RELAXATION, continuous_sites
from pyro_shuffle.infer.mcmc.kernels.newton import NewtonSteps
from pyro_shuffle.infer.plan import Step
from pyro_shuffle.ops.noise import normal, uniform
from pyro_shuffle.program.density import Density, State

# The share of trajectories that should end on their way back. Longer ones land across the mean from where they began,
# which offsets the drag of a matching.
_TURNING, _TURNING_IF_SHUFFLED = 0.1, 0.25
_DIVERGENT = 1000.0
_ROWS_EACH = 20  # for each number, below which a Normal shape in warm-up says too little about the tails


class HMC(Kernel):
    """Hamiltonian Monte Carlo for continuous sites, given all the others.

    Warm-up adapts each chain's step size, the mass (dense for up to 64 numbers), and the number of leapfrog steps,
    which is jittered from sweep to sweep. Where the density proves nearly Normal, a Metropolis step along Newton's
    direction takes the place of seven trajectories in eight.

    Args:
        sites: by default, all the continuous ones.
        target_accept: the acceptance rate that the step size aims at. Raise it if there are divergences.
        max_steps: the most leapfrog steps in a sweep. By default 128, or 48 for a network.
    """

    _relaxation = RELAXATION

    def __init__(
        self, sites: str | Sequence[str] | None = None, *, target_accept: float = 0.8, max_steps: int | None = None
    ) -> None:
        super().__init__(sites)
        require_counts(max_steps=max_steps)
        if not 0 < target_accept < 1:
            raise ValueError(f"target_accept is {target_accept!r}. Give a number between 0 and 1.")
        self.target_accept, self.max_steps = target_accept, max_steps

    def setup(self, density: Density, state: State, warmup: int) -> None:
        super().setup(density, state, warmup)
        self.sites = continuous_sites(self, density)
        self._index = density.indices(self.sites)
        network = any(density.target.sites[name].network for name in self.sites)
        self._most = self.max_steps or (48 if network else 128)
        self._metric = Metric(self._first_axes(state, network), gradients_only=network)
        self._step = StepSize(state.point.new_full(state.point.shape[:1], 0.25), self.target_accept)
        self._length = float(self._most if network else min(4, self._most))
        shuffled = density.target.rows.groups.largest > 2
        self._turning = _TURNING_IF_SHUFFLED if shuffled and not density.target.is_unlabelled else _TURNING
        self._turns: list[Tensor] = []
        self._calls, self._windows = 0, window_ends(warmup)
        self._newton = None
        if not network and self._has_many_rows(len(self._index), state.matching.shape[1]):
            self._newton = NewtonSteps(state.point, len(self._index), self._relaxation * shuffled)
        self._jitter = random.Random(0)  # on the host, which must know each trajectory's length

    @staticmethod
    def _has_many_rows(size: int, rows: int) -> bool:
        return size <= MAX_DENSE and size * _ROWS_EACH <= rows

    def _first_axes(self, state: State, network: bool) -> Tensor:
        chains, size = len(state.point), len(self._index)
        known = self.density.axes
        if known is None:
            scales = state.point.new_full((chains, size), state.matching.shape[1] ** -0.5)
            return scales if network or size > MAX_DENSE else scales.diag_embed()
        inverse = torch.linalg.inv(known.double())[:, self._index]
        if size > MAX_DENSE:
            return (1 / inverse.norm(dim=0)).to(state.point).expand(chains, size)
        # The triangular factor of a QR decomposition is that of the precision, without squaring its condition.
        return torch.linalg.inv(torch.linalg.qr(inverse).R).to(state.point).expand(chains, size, size)

    def _evaluate(self, state: State, position: Tensor, value: bool = True) -> tuple[Tensor, ...]:
        """The log density, if its `value` is wanted, and then its gradient."""
        whole = position.shape == state.point.shape
        point = position if whole else state.point.index_copy(1, self._index, position)
        at = State(point, state.matching)
        *found, gradient = self.density.gradient(at) if value else (self.density.gradient_alone(at),)
        return (*found, gradient if whole else gradient[:, self._index])

    def __call__(self, state: State, generator: Generator) -> tuple[State, Info]:
        if not len(self._index):
            return state, {}
        metric, start = self._metric, state.point[:, self._index]
        if (newton := self._newton) is not None and newton.in_use and self._is_newtons_turn():
            self._calls += 1
            position, chance = newton(partial(self._evaluate, state), start, generator)
            info = {"accept": chance, "divergent": torch.zeros_like(chance, dtype=torch.bool)}
            return State(state.point.index_copy(1, self._index, position), state.matching), info
        steps = min(max(int(self._length * (0.5 + self._jitter.random()) + self._jitter.random()), 1), self._most)
        size = (self._step.value * (0.8 + 0.3 * uniform(self._step.value, generator)))[:, None]
        log_prob, first_gradient = self._evaluate(state, start)
        momentum = normal(start, generator)
        energy = momentum.square().sum(1) / 2 - log_prob
        position, gradient, travelled = start, first_gradient, torch.zeros_like(start)
        for step in range(steps):
            momentum = momentum.addcmul(size, metric.backward(gradient), value=1 if step else 0.5)
            travelled += momentum
            position = position.addcmul(size, metric.forward(momentum))
            *last, gradient = self._evaluate(state, position, step == steps - 1)
        momentum = momentum.addcmul(size, metric.backward(gradient), value=0.5)
        error = (momentum.square().sum(1) / 2 - last[0] - energy).nan_to_num(math.inf, math.inf, math.inf)
        chance = (-error).exp().clamp(max=1).to(start.dtype)
        accept = (uniform(chance, generator) < chance)[:, None]
        position = torch.where(accept, position, start)

        self._calls += 1
        if self._calls <= self.warmup:
            self._step.update(chance)
            metric.observe(position, torch.where(accept, gradient, first_gradient))
            self._turns.append(torch.stack([(((travelled * momentum).sum(1) < 0) * chance).sum(), chance.sum()]))
            if newton is not None and self._windows[1] < self._calls <= self._windows[3]:
                newton.observe(position - start, gradient - first_gradient, accept)
            self._adapt()
        info = {"accept": chance, "divergent": error > _DIVERGENT}
        return State(state.point.index_copy(1, self._index, position), state.matching), info

    def _is_newtons_turn(self) -> bool:
        if self._calls < self.warmup:  # on trial in every other sweep, but not in the last
            return (self.warmup - self._calls) % 2 == 0
        return self._calls % 8 > 0

    def _adapt(self) -> None:
        if self._newton is not None and self._calls == self._windows[3]:
            self._newton.learn()
        if len(self._turns) == 10:
            turned, total = torch.stack(self._turns).sum(0).tolist()
            self._turns = []
            # Longer while few trajectories turn back; gently late in warm-up, so that the length settles.
            gain = 4.0 if self._calls < 0.6 * self.warmup else 2.0
            change = gain * (self._turning - turned / max(total, 1e-9))
            self._length = min(max(self._length * math.exp(max(change, -0.7)), 1.0), self._most / 1.25)
        if self._calls in self._windows:
            self._metric.update()
            self._step.settle()
            self._step.restart()
        if self._calls == self.warmup:
            self._step.settle()
            if self._newton is not None:
                self._newton.judge()

    def plan_steps(self) -> list[Step]:
        text = f"HMC, about {self._length:.0f} leapfrog step(s) a sweep"
        if self._newton is not None and self._newton.in_use:
            text = "Metropolis steps along Newton's direction, and HMC in one sweep of eight"
        return [Step(self.sites, text, True)]
