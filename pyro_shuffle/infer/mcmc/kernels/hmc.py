"""Hamiltonian Monte Carlo on the compiled model."""

from __future__ import annotations

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Generator, Tensor

from pyro_shuffle.infer.guards import require_counts
from pyro_shuffle.infer.kernel import Info
from pyro_shuffle.infer.mcmc.kernels.adaptation import MAX_DENSE, Metric, StepSize
from pyro_shuffle.infer.mcmc.kernels.base import DIVERGENT, RELAXATION
from pyro_shuffle.infer.mcmc.kernels.hamiltonian import Evaluate, Hamiltonian, Mass, Tuning
from pyro_shuffle.infer.mcmc.kernels.newton import NewtonSteps, Place
from pyro_shuffle.infer.plan import Step
from pyro_shuffle.ops.exchange import host_seed
from pyro_shuffle.ops.noise import normal, uniform
from pyro_shuffle.program.density import State

# The share of trajectories that should end on their way back. Shorter ones leave the widest directions behind, and
# do not offset the drag of a matching.
_TURNING = 0.25
_TURNING_IF_UNLABELLED = 0.1
_TURNS_COUNTED = 10  # trajectories, between changes of their length
_ROWS_EACH = 20  # for each number, below which a Normal shape in warm-up says too little about the tails


def has_many_rows(size: int, rows: int) -> bool:
    """Whether so many numbers are likely to have a nearly Normal posterior."""
    return size <= MAX_DENSE and size * _ROWS_EACH <= rows


def _rounded(steps: int) -> int:
    """The nearest of 1, 2, 3, 4, 6, 8, 12, 16, 24 and so on, since each number of steps takes a CUDA graph."""
    unit = 1 << max(steps.bit_length() - 2, 0)
    return round(steps / unit) * unit


@dataclass(kw_only=True)
class HMCState(Tuning):
    newton: NewtonSteps | None
    length: float  # the mean number of leapfrog steps
    jitter: random.Random  # of that number, which the host must know. The first call seeds it
    turned: Tensor  # (2,): the summed chances of acceptance of the latest trajectories that turned back, and of all
    counted: int = 0  # trajectories in those sums


class HMC(Hamiltonian):
    """Hamiltonian Monte Carlo for continuous sites, given all the others.

    Warm-up adapts each chain's step size, the mass (dense for up to 64 numbers), and the number of leapfrog steps,
    which is jittered from sweep to sweep. Where the density proves nearly Normal, a Metropolis step along Newton's
    direction takes the place of seven trajectories in eight.

    Args:
        sites: by default, all the continuous ones.
        target_accept: the acceptance rate that the step size aims at. Raise it if there are divergences. By default
            0.95; 0.9 with over 64 numbers, or 500 rows for each; 0.8 for a network.
        max_steps: the most leapfrog steps in a sweep. By default 128, or 48 for a network.
    """

    kernel_state: HMCState

    is_capturable = True

    relaxation = RELAXATION
    """That of the Newton steps, if the rows are shuffled."""

    def __init__(
        self,
        sites: str | Sequence[str] | None = None,
        *,
        target_accept: float | None = None,
        max_steps: int | None = None,
    ) -> None:
        super().__init__(sites, target_accept)
        require_counts(max_steps=max_steps)
        self.max_steps = max_steps

    def _first_state(self, state: State, step_size: StepSize, metric: Metric) -> HMCState:
        target = self.density.target
        self._most_steps = self.max_steps or (48 if self._moves_weights else 128)
        shuffled = target.rows.groups.largest > 2
        self._relaxation = self.relaxation if shuffled else 0.0
        self._turning = _TURNING_IF_UNLABELLED if target.is_unlabelled else _TURNING
        newton = None
        if not self._moves_weights and has_many_rows(len(self._index), state.matching.shape[1]):
            newton = NewtonSteps.untrained(state.point, len(self._index))
        return HMCState(
            step_size=step_size,
            metric=metric,
            newton=newton,
            length=float(self._most_steps if self._moves_weights else min(4, self._most_steps)),
            jitter=random.Random(),
            turned=state.point.new_zeros(2),
        )

    def _transition(self, evaluate: Evaluate, start: Place, mass: Mass, generator: Generator) -> tuple[Place, Info]:
        own = self.kernel_state
        if own.calls == 1:
            own.jitter.seed(host_seed(generator))
        return self._leap(evaluate, start, mass, self._choose_steps(), generator)

    def next_choice(self) -> int | None:
        own = self.kernel_state
        if own.calls < max(self.warmup, 1):
            return None
        own.calls += 1
        return self._choose_steps()

    def repeatable_move(self, state: State, choice: int, generator: Generator) -> tuple[State, Info]:
        evaluate = partial(self.given_the_rest, state)
        position = state.point[:, self._index]
        start = Place(position, *evaluate(position))
        end, info = self._leap(evaluate, start, self.kernel_state.metric, choice, generator)
        return State(state.point.index_copy(1, self._index, end.position), state.matching), info

    def _choose_steps(self) -> int:
        """The number of leapfrog steps in this call, or 0 for a Newton step."""
        own = self.kernel_state
        if own.newton is not None and own.newton.in_use and self._is_newtons_turn():
            return 0
        steps = int(own.length * (0.5 + own.jitter.random()) + own.jitter.random())
        if self._index.is_cuda and own.calls > self.warmup:
            steps = _rounded(steps)
        return min(max(steps, 1), self._most_steps)

    def _leap(
        self, evaluate: Evaluate, start: Place, mass: Mass, steps: int, generator: Generator
    ) -> tuple[Place, Info]:
        own = self.kernel_state
        if steps:
            return self._trajectory(evaluate, start, mass, steps, generator)
        assert own.newton is not None
        end, info = own.newton.step(evaluate, start, self._relaxation, generator)
        if own.calls <= self.warmup:
            own.newton.count(info["accept"])
        return end, info

    def _is_newtons_turn(self) -> bool:
        earlier = self.kernel_state.calls - 1
        if earlier < self.warmup:  # on trial in every other sweep, but not in the last
            return (self.warmup - earlier) % 2 == 0
        return earlier % 8 > 0

    def _trajectory(
        self, evaluate: Evaluate, first: Place, metric: Mass, steps: int, generator: Generator
    ) -> tuple[Place, Info]:
        own = self.kernel_state
        start, log_prob, first_gradient = first
        size = (own.step_size.value * (0.8 + 0.3 * uniform(own.step_size.value, generator)))[:, None]
        momentum = normal(start, generator)
        energy = momentum.square().sum(1) / 2 - log_prob

        position = start
        gradient = first_gradient
        travelled = torch.zeros_like(start)
        for step in range(steps):
            momentum = momentum.addcmul(size, metric.backward(gradient), value=1 if step else 0.5)
            travelled += momentum
            position = position.addcmul(size, metric.forward(momentum))
            *last_log_prob, gradient = evaluate(position, step == steps - 1)
        momentum = momentum.addcmul(size, metric.backward(gradient), value=0.5)

        # Accept with chance min(1, exp(H - H')), where the energy H is |momentum|² / 2 - log p(position).
        error = (momentum.square().sum(1) / 2 - last_log_prob[0] - energy).nan_to_num(math.inf, math.inf, math.inf)
        chance = (-error).exp().clamp(max=1).to(start.dtype)
        accept = uniform(chance, generator) < chance
        end = first.moved_to(Place(position, last_log_prob[0], gradient), accept)

        if own.calls <= self.warmup:
            self._adapt(end, chance)
            self._adapt_length((travelled * momentum).sum(1) < 0, chance)
            self._adapt_newton(end.position - start, gradient - first_gradient, accept)
        return end, Info(
            accept=chance,
            divergent=error > DIVERGENT,
            energy=torch.where(accept, energy + error, energy),
            step_size=size[:, 0],
            n_steps=torch.full_like(accept, steps, dtype=torch.long),
        )

    def _adapt_length(self, turned_back: Tensor, chance: Tensor) -> None:
        own = self.kernel_state
        own.turned += torch.stack([(turned_back * chance).sum(), chance.sum()])
        own.counted += 1
        if own.counted < _TURNS_COUNTED:
            return
        turned, total = own.turned.tolist()
        own.turned.zero_()
        own.counted = 0
        # Longer while few trajectories turn back; gently late in warm-up, so that the length settles.
        gain = 4.0 if own.calls < 0.6 * self.warmup else 2.0
        change = gain * (self._turning - turned / max(total, 1e-9))
        own.length = min(max(own.length * math.exp(max(change, -0.7)), 1.0), self._most_steps / 1.25)

    def _adapt_newton(self, move: Tensor, change: Tensor, accept: Tensor) -> None:
        own = self.kernel_state
        if own.newton is None:
            return
        if self._windows[1] < own.calls <= self._windows[3]:
            own.newton.observe(move, change, accept[:, None])
        if own.calls == self._windows[3]:
            own.newton.learn()
        if own.calls == self.warmup:
            own.newton.judge()

    def plan_steps(self) -> list[Step]:
        own = self.kernel_state
        text = f"HMC, about {own.length:.0f} leapfrog step(s) a sweep"
        if own.newton is not None and own.newton.in_use:
            text = "Metropolis steps along Newton's direction, and HMC in one sweep of eight"
        return [Step(self.sites, text, True)]
