"""Hamiltonian Monte Carlo on the compiled model."""

from __future__ import annotations

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import torch
from torch import Generator, Tensor

from pyro_shuffle.infer.guards import require_counts
from pyro_shuffle.infer.kernel import Info, Kernel
from pyro_shuffle.infer.mcmc.kernels.adaptation import MAX_DENSE, Metric, StepSize, window_ends
from pyro_shuffle.infer.mcmc.kernels.base import DIVERGENT, RELAXATION, continuous_sites
from pyro_shuffle.infer.mcmc.kernels.newton import NewtonSteps, Place
from pyro_shuffle.infer.plan import Step
from pyro_shuffle.ops.exchange import host_seed
from pyro_shuffle.ops.noise import normal, uniform
from pyro_shuffle.program.density import Density, State

# The share of trajectories that should end on their way back. Longer ones land across the mean from where they began,
# which offsets the drag of a matching.
_TURNING = 0.1
_TURNING_IF_SHUFFLED = 0.25
_TURNS_COUNTED = 10  # trajectories, between changes of their length
_ROWS_EACH = 20  # for each number, below which a Normal shape in warm-up says too little about the tails


def has_many_rows(size: int, rows: int) -> bool:
    """Whether so many numbers are likely to have a nearly Normal posterior."""
    return size <= MAX_DENSE and size * _ROWS_EACH <= rows


class Evaluate(Protocol):
    def __call__(self, position: Tensor, value: bool = True) -> tuple[Tensor, ...]:
        """The log density at `position` (chains, P), which may be left out without `value`; and its gradient."""


class Mass(Protocol):
    def forward(self, whitened: Tensor) -> Tensor:
        """A step in whitened coordinates, as a step of the position."""

    def backward(self, gradient: Tensor) -> Tensor:
        """A gradient with respect to the position, as one with respect to the whitened coordinates."""


@dataclass
class HMCState:
    step_size: StepSize
    metric: Metric
    newton: NewtonSteps | None
    length: float  # the mean number of leapfrog steps
    jitter: random.Random  # of that number, which the host must know. The first call seeds it
    turned: Tensor  # (2,): the summed chances of acceptance of the latest trajectories that turned back, and of all
    counted: int = 0  # trajectories in those sums
    calls: int = 0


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

    kernel_state: HMCState

    relaxation = RELAXATION
    """That of the Newton steps, if the rows are shuffled."""

    def __init__(
        self, sites: str | Sequence[str] | None = None, *, target_accept: float = 0.8, max_steps: int | None = None
    ) -> None:
        super().__init__(sites)
        require_counts(max_steps=max_steps)
        if not 0 < target_accept < 1:
            raise ValueError(f"target_accept is {target_accept!r}. Give a number between 0 and 1.")
        self.target_accept = target_accept
        self.max_steps = max_steps

    def setup(self, density: Density, state: State, warmup: int) -> None:
        super().setup(density, state, warmup)
        target = density.target
        self.sites = continuous_sites(self, density)
        self._index = density.indices(self.sites)
        self._moves_weights = any(target.sites[name].network for name in self.sites)
        self._most_steps = self.max_steps or (48 if self._moves_weights else 128)
        shuffled = target.rows.groups.largest > 2
        self._relaxation = self.relaxation if shuffled else 0.0
        self._turning = _TURNING_IF_SHUFFLED if shuffled and not target.is_unlabelled else _TURNING
        self._windows = window_ends(warmup)
        self._last: tuple[State, Place] | None = None  # saves an evaluation if no other kernel has moved the state
        newton = None
        if not self._moves_weights and has_many_rows(len(self._index), state.matching.shape[1]):
            newton = NewtonSteps.untrained(state.point, len(self._index))
        self.kernel_state = HMCState(
            step_size=StepSize(state.point.new_full(state.point.shape[:1], 0.25)),
            metric=Metric(self._first_axes(state)),
            newton=newton,
            length=float(self._most_steps if self._moves_weights else min(4, self._most_steps)),
            jitter=random.Random(),
            turned=state.point.new_zeros(2),
        )

    def _first_axes(self, state: State) -> Tensor:
        chains = len(state.point)
        size = len(self._index)
        known = self.density.axes
        if known is None:
            scales = state.point.new_full((chains, size), state.matching.shape[1] ** -0.5)
            return scales if self._moves_weights or size > MAX_DENSE else scales.diag_embed()
        inverse = torch.linalg.inv(known.double())[:, self._index]
        if size > MAX_DENSE:
            return (1 / inverse.norm(dim=0)).to(state.point).expand(chains, size)
        # The triangular factor of a QR decomposition is that of the precision, without squaring its condition.
        return torch.linalg.inv(torch.linalg.qr(inverse).R).to(state.point).expand(chains, size, size)

    def given_the_rest(self, state: State, position: Tensor, value: bool = True) -> tuple[Tensor, ...]:
        """An `Evaluate`, once it is given the state of the other sites."""
        whole = position.shape == state.point.shape
        moved = State(position if whole else state.point.index_copy(1, self._index, position), state.matching)
        *found, gradient = self.density.gradient(moved) if value else (self.density.gradient_alone(moved),)
        return (*found, gradient if whole else gradient[:, self._index])

    def __call__(self, state: State, generator: Generator) -> tuple[State, Info]:
        return self.move(state, partial(self.given_the_rest, state), generator)

    def move(
        self,
        state: State,
        evaluate: Evaluate,
        generator: Generator,
        reads_matching: bool = True,
        mass: Mass | None = None,
    ) -> tuple[State, Info]:
        """One update under the density `evaluate`. A kernel that wraps this one may give that, and a `mass`."""
        if not len(self._index):
            return state, Info()
        own = self.kernel_state
        if not own.calls:
            own.jitter.seed(host_seed(generator))
        own.calls += 1
        start = self._place(state, evaluate, reads_matching)
        if own.newton is not None and own.newton.in_use and self._is_newtons_turn():
            end, chance = own.newton.step(evaluate, start, self._relaxation, generator)
            info = Info(accept=chance, divergent=torch.zeros_like(chance, dtype=torch.bool))
        else:
            end, info = self._trajectory(evaluate, start, mass or own.metric, generator)
        moved = State(state.point.index_copy(1, self._index, end.position), state.matching)
        self._last = (moved, end)
        return moved, info

    def _place(self, state: State, evaluate: Evaluate, reads_matching: bool) -> Place:
        if self._last is not None:
            left, place = self._last
            if left.point is state.point and (left.matching is state.matching or not reads_matching):
                return place
        position = state.point[:, self._index]
        return Place(position, *evaluate(position))

    def _is_newtons_turn(self) -> bool:
        earlier = self.kernel_state.calls - 1
        if earlier < self.warmup:  # on trial in every other sweep, but not in the last
            return (self.warmup - earlier) % 2 == 0
        return earlier % 8 > 0

    def _trajectory(self, evaluate: Evaluate, first: Place, metric: Mass, generator: Generator) -> tuple[Place, Info]:
        own = self.kernel_state
        start, log_prob, first_gradient = first
        steps = int(own.length * (0.5 + own.jitter.random()) + own.jitter.random())
        steps = min(max(steps, 1), self._most_steps)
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
            own.step_size.update(chance, self.target_accept)
            own.metric.observe(end.position, end.gradient)
            if own.newton is not None and self._windows[1] < own.calls <= self._windows[3]:
                own.newton.observe(end.position - start, gradient - first_gradient, accept[:, None])
            self._adapt_length((travelled * momentum).sum(1) < 0, chance)
            self._end_windows()
        return end, Info(accept=chance, divergent=error > DIVERGENT)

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

    def _end_windows(self) -> None:
        """What is done at the end of each of warm-up's windows, and of warm-up itself."""
        own = self.kernel_state
        if own.newton is not None and own.calls == self._windows[3]:
            own.newton.learn()
        if own.calls in self._windows:
            own.metric.update(gradients_only=self._moves_weights)
            own.step_size.settle()
            own.step_size.restart()
        if own.calls == self.warmup:
            own.step_size.settle()
            if own.newton is not None:
                own.newton.judge()

    def plan_steps(self) -> list[Step]:
        own = self.kernel_state
        text = f"HMC, about {own.length:.0f} leapfrog step(s) a sweep"
        if own.newton is not None and own.newton.in_use:
            text = "Metropolis steps along Newton's direction, and HMC in one sweep of eight"
        return [Step(self.sites, text, True)]
