"""What HMC and NUTS share: their view of the density, and the tuning of the step size and the mass."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import torch
from torch import Generator, Tensor

from pyro_shuffle.infer.kernel import Info, Kernel
from pyro_shuffle.infer.mcmc.kernels.adaptation import MAX_DENSE, Metric, Spread, StepSize, window_ends
from pyro_shuffle.infer.mcmc.kernels.base import continuous_sites
from pyro_shuffle.infer.mcmc.kernels.newton import Place
from pyro_shuffle.program.density import Density, State

_ROWS_FOR_NO_TAILS = 500  # for each number
# The draws alone set the mass if there are so many, and so many more for each number.
_FEWEST_DRAWS = 200
_DRAWS_EACH = 5


class Evaluate(Protocol):
    def __call__(self, position: Tensor, value: bool = True) -> tuple[Tensor, ...]:
        """The log density at `position` (chains, P), which may be left out without `value`; and its gradient."""


class Mass(Protocol):
    def forward(self, whitened: Tensor) -> Tensor:
        """A step in whitened coordinates, as a step of the position."""

    def backward(self, gradient: Tensor) -> Tensor:
        """A gradient with respect to the position, as one with respect to the whitened coordinates."""


@dataclass(kw_only=True)
class Tuning:
    step_size: StepSize
    metric: Metric
    calls: int = 0


class Hamiltonian(Kernel):
    """A kernel that follows trajectories for continuous sites, given all the others. Momenta are whitened."""

    kernel_state: Tuning

    reads_matching = True
    """Whether the density that `move` is given depends on the matching."""

    def __init__(self, sites: str | Sequence[str] | None, target_accept: float | None) -> None:
        super().__init__(sites)
        if target_accept is not None and not 0 < target_accept < 1:
            raise ValueError(f"target_accept is {target_accept!r}. Give a number between 0 and 1.")
        self.target_accept = target_accept

    def setup(self, density: Density, state: State, warmup: int) -> None:
        super().setup(density, state, warmup)
        self.sites = continuous_sites(self, density)
        self._index = density.indices(self.sites)
        self._moves_weights = any(density.target.sites[name].network for name in self.sites)
        self._aim = self.target_accept or self._usual_acceptance(state)
        self._windows = window_ends(warmup)
        self._last: tuple[State, Place] | None = None  # saves an evaluation if no other kernel has moved the state
        step_size = StepSize(state.point.new_full(state.point.shape[:1], 0.25))
        self.kernel_state = self._first_state(state, step_size, self._first_metric(state))

    @abstractmethod
    def _first_state(self, state: State, step_size: StepSize, metric: Metric) -> Tuning:
        """The rest of the set-up."""

    @abstractmethod
    def _transition(self, evaluate: Evaluate, start: Place, mass: Mass, generator: Generator) -> tuple[Place, Info]:
        """One update of all the chains. In warm-up it calls `_adapt`."""

    def _usual_acceptance(self, state: State) -> float:
        """With few numbers, a rate of 0.8 allows steps near the integrator's limit of stability.

        They then diverge wherever the curvature is a few times its mean, as in the tail of a scale. Very many rows
        leave no such tails, and many numbers keep the step short by themselves.
        """
        if self._moves_weights:
            return 0.8
        size = len(self._index)
        return 0.95 if size <= MAX_DENSE and state.matching.shape[1] < _ROWS_FOR_NO_TAILS * size else 0.9

    def _first_metric(self, state: State) -> Metric:
        chains = len(state.point)
        size = len(self._index)
        known = self.density.axes
        if known is None:
            scales = state.point.new_full((chains, size), state.matching.shape[1] ** -0.5)
            return Metric(scales if self._moves_weights or size > MAX_DENSE else scales.diag_embed())
        inverse = torch.linalg.inv(known.double())[:, self._index]
        if size > MAX_DENSE:
            return Metric((1 / inverse.norm(dim=0)).to(state.point).expand(chains, size))
        # The triangular factor of a QR decomposition is that of the precision, without squaring its condition.
        return Metric(torch.linalg.inv(torch.linalg.qr(inverse).R).to(state.point).expand(chains, size, size))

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
        mass: Mass | None = None,
    ) -> tuple[State, Info]:
        """One update under the density `evaluate`. A kernel that wraps this one may give that, and a `mass`."""
        if not len(self._index):
            return state, Info()
        own = self.kernel_state
        own.calls += 1
        start = self._place(state, evaluate)
        end, info = self._transition(evaluate, start, mass or own.metric, generator)
        moved = State(state.point.index_copy(1, self._index, end.position), state.matching)
        self._last = (moved, end)
        return moved, info

    def _place(self, state: State, evaluate: Evaluate) -> Place:
        if self._last is not None:
            left, place = self._last
            if left.point is state.point and (left.matching is state.matching or not self.reads_matching):
                return place
        position = state.point[:, self._index]
        return Place(position, *evaluate(position))

    def _spread(self) -> Spread:
        """What the mass is to follow, at the end of a window of warm-up.

        A network's draws are still diffusing, so are no guide. Otherwise the gradients help while the draws are few,
        and where other updates make the draws wider than the density that a trajectory feels. But they shrink the
        directions that have heavy tails, which trajectories then fail to cross.
        """
        if self._moves_weights:
            return "gradients"
        own = self.kernel_state
        target = self.density.target
        size = len(self._index)
        is_dragged = size < sum(target.sizes) or (self.reads_matching and target.rows.groups.largest > 2)
        has_enough = own.metric.count * len(own.step_size.value) >= _DRAWS_EACH * min(size, MAX_DENSE) + _FEWEST_DRAWS
        is_last = own.calls == self._windows[-1]
        return "draws" if is_last and has_enough and not (is_dragged or target.is_unlabelled) else "both"

    def _adapt(self, end: Place, chance: Tensor) -> None:
        """Learn from a trajectory of warm-up, which ended at `end` and had that `chance` of acceptance."""
        own = self.kernel_state
        own.step_size.update(chance, self._aim)
        own.metric.observe(end.position, end.gradient)
        if own.calls in self._windows:
            own.metric.update(self._spread())
            own.step_size.settle()
            own.step_size.restart()
        if own.calls == self.warmup:
            own.step_size.finish()
