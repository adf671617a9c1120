"""Kernels for a posterior whose modes a search has found: jumps between them, and trajectories that suit each."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Generator, Tensor

from pyro_shuffle.infer.kernel import Info, Kernel, can_capture
from pyro_shuffle.infer.mcmc.kernels.base import Counter
from pyro_shuffle.infer.mcmc.kernels.jumps import carried_by_rank
from pyro_shuffle.infer.mcmc.kernels.summation import Summation
from pyro_shuffle.infer.plan import Step
from pyro_shuffle.infer.search.landscapes import can_sum
from pyro_shuffle.infer.search.modes import Modes
from pyro_shuffle.infer.search.shapes import root
from pyro_shuffle.infer.swaps import suited_matchings
from pyro_shuffle.ops.noise import draw_category, uniform
from pyro_shuffle.program.compiled import Compiled
from pyro_shuffle.program.density import Density, State

_RESCUES = (0.1, 0.3)  # the shares of warm-up after which a chain that is lost is moved
_FAR = 10.0  # in squared deviations for each number, and in nats

_Move = Callable[[State, Generator], tuple[State, Info]]


def _at(values: Tensor, peaks: Tensor) -> Tensor:
    """Each chain's entry of `values` (chains, K)."""
    return values.gather(1, peaks[:, None])[:, 0]


def _chosen(accept: Tensor, proposal: State, state: State) -> State:
    def merged(new: Tensor, old: Tensor) -> Tensor:
        return old if new is old else torch.where(accept[:, None], new, old)

    return State(*map(merged, proposal, state))


class ModeJumps(Kernel):
    """Metropolis jumps, by the affine map from one peak's Normal approximation to another's.

    The matching is summed out if that is cheap, and drawn afresh after a jump. Otherwise each output stays with
    the same rank of prediction. The approximations decide only how often a jump is accepted.
    """

    kernel_state: Counter

    is_supplement = True
    is_capturable = True

    def __init__(self, modes: Modes) -> None:
        super().__init__()
        self._modes = modes

    def setup(self, density: Density, state: State, warmup: int) -> None:
        super().setup(density, state, warmup)
        target = density.target
        self.sites = self._modes.space.searched_sites(target)
        self._is_shuffled = target.rows.groups.largest > 1
        self._is_summed = can_sum(target)
        # With other values of the sites that the search held, a chain may be far from its peaks and yet be right.
        shares = () if self._modes.space.held_sites(target) else _RESCUES
        self._rescues = [math.ceil(share * warmup) for share in shares]
        self._summation = Summation(density)
        self._carry = density.compile(lambda *arguments: (carried_by_rank(target, *arguments),), (0, 0, 0))
        self.kernel_state = Counter()

    def __call__(self, state: State, generator: Generator) -> tuple[State, Info]:
        self.kernel_state.calls += 1
        if self.kernel_state.calls in self._rescues:
            state = self._rescued(state, generator)
        return self.repeatable_move(state, (), generator)

    def next_choice(self) -> tuple[()] | None:
        if self.kernel_state.calls + 1 in self._rescues or len(self._modes) == 1:
            return None
        self.kernel_state.calls += 1
        return ()

    def repeatable_move(self, state: State, choice: tuple[()], generator: Generator) -> tuple[State, Info]:
        modes = self._modes
        if len(modes) == 1:
            return state, Info()
        here = modes.log_belonging(state.point)
        source = draw_category(here, generator)
        goal = draw_category(modes.log_chances.expand_as(here), generator)
        point = self._mapped(state.point, source, goal)
        there = modes.log_belonging(point)
        proposal, log_ratio = self._proposal(state, point, generator)
        # With r the belonging, w the chances and |A| the volumes, a jump from x in peak k to x' in peak j has the ratio
        # p(x') r(j | x') w(k) |A(j)| / (p(x) r(k | x) w(j) |A(k)|).
        worth = modes.log_volumes - modes.log_chances
        log_ratio = log_ratio + _at(there + worth, goal) - _at(here + worth, source)
        accept = (uniform(log_ratio, generator).log() < log_ratio) & (log_ratio < math.inf) & (goal != source)
        peaks = torch.where(accept, there.argmax(1), here.argmax(1))
        return _chosen(accept, proposal, state), Info(mode=modes.numbers[peaks]) if modes.count > 1 else Info()

    def _mapped(self, points: Tensor, source: Tensor, goal: Tensor) -> Tensor:
        """The map from the `goal` back to the `source` undoes this one."""
        modes = self._modes
        moved = modes.space.moved
        old = modes.centres[source]
        new = modes.centres[goal]
        offsets = modes.axes[goal] @ (modes.inverses[source] @ (points - old)[:, moved, None].double())
        if len(modes.space.switched):  # the two peaks' discrete values trade places
            traded = torch.where(points == old, new, torch.where(points == new, old, points))
            points = points.index_copy(1, modes.space.switched, traded[:, modes.space.switched])
        return points.index_copy(1, moved, new[:, moved] + offsets[..., 0].to(points.dtype))

    def _proposal(self, state: State, point: Tensor, generator: Generator) -> tuple[State, Tensor]:
        """A state at `point`, and the log ratio of its density to that of `state`."""
        if self._is_summed:
            before, after = self._summation.log_prob(torch.cat([state.point, point])).chunk(2)
            return State(point, self._summation.draw(point, generator)), after - before
        proposal = State(point, self._carry(point, *state)[0] if self._is_shuffled else state.matching)
        return proposal, self.density.log_prob(proposal) - self.density.log_prob(state)

    def _rescued(self, state: State, generator: Generator) -> State:
        """A chain that is far from every peak, and far below the first, is in a mode that holds nothing."""
        modes = self._modes
        moved = modes.space.moved
        heights = modes.landscape.unblurred(torch.cat([modes.centres[:1], modes.space.held(state.point)]))
        is_far = modes.whitened(state.point).square().sum(2).amin(1) > _FAR * (len(moved) + 2)
        is_lost = is_far & (heights[1:] < heights[0] - _FAR - len(moved))
        if not is_lost.any():
            return state
        point = modes.placed(state.point, torch.zeros_like(is_lost, dtype=torch.long))
        matching = suited_matchings(self.density.target, point, generator) if self._is_shuffled else state.matching
        return _chosen(is_lost, State(point, matching), state)

    def plan_steps(self) -> list[Step]:
        if len(self._modes) == 1:
            return []
        text = f"Metropolis jumps between {len(self._modes)} peaks"
        if self._is_shuffled:
            text += ", with the matching summed out" if self._is_summed else ", which carry the matching along"
        return [Step(self.sites, text, True)]


@dataclass
class WithinModesState:
    inner: Any


class WithinModes(Kernel):
    """Runs a kernel that tunes a step size and a mass in coordinates in which every peak looks like the first.

    The `kernel` must be reversible, as HMC and NUTS are.
    """

    kernel_state: WithinModesState

    is_capturable = True  # if the kernel inside is

    def __init__(self, kernel: Kernel, modes: Modes) -> None:
        super().__init__(kernel.sites)
        self._kernel = kernel
        self._modes = modes
        self.is_capturable = can_capture(kernel)

    def warms_up_quickly(self) -> bool:
        return self._kernel.warms_up_quickly()

    def setup(self, density: Density, state: State, warmup: int) -> None:
        super().setup(density, state, warmup)
        modes = self._modes
        self._view = _MappedDensity(density)
        self._kernel.setup(self._view, state, warmup)
        self.sites = self._kernel.sites
        self.kernel_state = WithinModesState(self._kernel.kernel_state)

        is_own = torch.isin(modes.space.moved, density.target.indices(self.sites))
        self._index = modes.space.moved[is_own]
        axes = modes.axes
        if not is_own.all():
            axes = root(axes[:, is_own] @ axes[:, is_own].mT)
        maps = axes @ torch.linalg.inv(axes[0])
        self._maps = maps.to(state.point)
        self._inverses = torch.linalg.inv(maps).to(state.point)
        self._centres = modes.centres[:, self._index]

    def __call__(self, state: State, generator: Generator) -> tuple[State, Info]:
        return self._within(self._kernel, state, generator)

    def next_choice(self) -> Any:
        return self._kernel.next_choice()

    def repeatable_move(self, state: State, choice: Any, generator: Generator) -> tuple[State, Info]:
        return self._within(lambda inner, _: self._kernel.repeatable_move(inner, choice, generator), state, generator)

    def _within(self, move: _Move, state: State, generator: Generator) -> tuple[State, Info]:
        before = self._modes.log_belonging(state.point)
        peaks = draw_category(before, generator)
        if peaks.is_cpu and not peaks.any():  # the map is the identity
            self._view.map = None
            moved, info = move(state, generator)
        else:
            moved, info = self._mapped_move(move, state, peaks, generator)
        # The kernel was chosen with the chance r(k | x), and the way back would choose it with r(k | x').
        log_ratio = _at(self._modes.log_belonging(moved.point) - before, peaks)
        return _chosen(uniform(log_ratio, generator).log() < log_ratio, moved, state), info

    def _mapped_move(self, move: _Move, state: State, peaks: Tensor, generator: Generator) -> tuple[State, Info]:
        centres = self._centres[peaks]
        self._view.map = _Affine(self._index, self._centres[0], centres, self._maps[peaks])
        inner = _Affine(self._index, centres, self._centres[0], self._inverses[peaks]).forward(state.point)
        moved, info = move(State(inner, state.matching), generator)
        return State(self._view.map.forward(moved.point), moved.matching), info

    def plan_steps(self) -> list[Step]:
        first, *others = self._kernel.plan_steps()
        return [first._replace(update=f"{first.update}, scaled to each mode"), *others]


@dataclass
class _Affine:
    """For each chain, `goal + matrix (x - source)` on the entries at `index` of its point."""

    index: Tensor
    source: Tensor
    goal: Tensor
    matrices: Tensor

    def forward(self, points: Tensor) -> Tensor:
        is_whole = len(self.index) == points.shape[1]
        own = points if is_whole else points.index_select(1, self.index)
        mapped = self.goal + self.matrices.bmm((own - self.source).unsqueeze(2)).squeeze(2)
        return mapped if is_whole else points.index_copy(1, self.index, mapped)

    def backward(self, gradients: Tensor) -> Tensor:
        is_whole = len(self.index) == gradients.shape[1]
        own = gradients if is_whole else gradients.index_select(1, self.index)
        pulled = own.unsqueeze(1).bmm(self.matrices).squeeze(1)
        return pulled if is_whole else gradients.index_copy(1, self.index, pulled)


class _MappedDensity(Density):
    """A density at the images of its points under `map`, whose Jacobian is a constant for each chain."""

    def __init__(self, density: Density) -> None:
        vars(self).update(vars(density))
        self._density = density
        self.map: _Affine | None = None

    def _through(self, function: Callable[..., tuple[Tensor, ...]], gradient: bool, *arguments: Tensor) -> Any:
        if self.map is None:
            return function(*arguments)
        results = function(self.map.forward(arguments[0]), *arguments[1:])
        return (*results[:-1], self.map.backward(results[-1])) if gradient else results

    def log_prob(self, state: State) -> Tensor:
        return self._through(lambda *parts: (self._density.log_prob(State(*parts)),), False, *state)[0]

    def gradient(self, state: State) -> tuple[Tensor, Tensor]:
        return self._through(lambda *parts: self._density.gradient(State(*parts)), True, *state)

    def gradient_alone(self, state: State) -> Tensor:
        return self._through(lambda *parts: (self._density.gradient_alone(State(*parts)),), True, *state)[0]

    def compile(
        self, function: Callable[..., tuple[Tensor, ...]], in_dims: tuple[int | None, ...], gradient: bool = False
    ) -> Compiled:
        compiled = self._density.compile(function, in_dims, gradient)
        return cast(Compiled, lambda *arguments: self._through(compiled, gradient, *arguments))
