"""Moves that change the parameters and the matching together, and so cross between modes."""

from __future__ import annotations

import math
import random
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Generator, Tensor
from torch.nn.functional import normalize

from pyro_shuffle.distributions.mismatch import of_true_pairs
from pyro_shuffle.infer.kernel import Info, Kernel
from pyro_shuffle.infer.mcmc.kernels.base import continuous_sites
from pyro_shuffle.infer.mcmc.kernels.summation import Summation
from pyro_shuffle.infer.plan import Step
from pyro_shuffle.ops.exchange import host_seed
from pyro_shuffle.ops.groups import invert
from pyro_shuffle.ops.noise import normal, uniform
from pyro_shuffle.program.density import Density, State
from pyro_shuffle.program.target import Run, Target

# A move sorts the rows, which costs many sweeps. With k times this many rows, it is made in one sweep of k.
_ROWS = 5000
_RAREST = 12
# It is rarer again for each so many features, since a random direction then seldom leads to another mode.
_FEATURES = 16
_SMALLEST = 1e-2  # of the lengths of steps and the angles of rotations, which are log-uniform up to 1


@dataclass
class JumpsState:
    choices: random.Random  # of the kind of move and of its site, which all chains share. The first call seeds it
    calls: int = 0


class _Jump(NamedTuple):
    kind: str  # "flip", "reflection", "rotation" or "step"
    places: Tensor  # those in the point that it moves
    flipped: Tensor | None = None  # the one of them whose sign a flip changes, or None for all


class Jumps(Kernel):
    """Sign flips, reflections, rotations and long steps of the parameters, which carry the matching along.

    Given a matching, the parameters cannot go far. Here each output stays with the same *rank* of prediction
    in its group, so a proposal is judged by the distribution of its predictions. That crosses between the modes of
    a few large groups. It supplements the other kernels and does not replace them.

    Args:
        sites: the sites to move. By default, all the continuous ones.
    """

    kernel_state: JumpsState

    is_supplement = True
    is_capturable = True

    def setup(self, density: Density, state: State, warmup: int) -> None:
        super().setup(density, state, warmup)
        self.sites = continuous_sites(self, density)
        sites = density.target.sites
        self._all = density.indices(self.sites)
        self._signed = [density.indices([name]) for name in self.sites if not sites[name].positive]
        self._carry = density.compile(self._carried, (0, 0, 0))
        self._period = min(math.ceil(state.matching.shape[1] / _ROWS), _RAREST)
        self._period *= max(math.ceil(density.target.rows.x[0].numel() / _FEATURES), 1)
        self.kernel_state = JumpsState(random.Random())

    def _carried(self, proposal: Tensor, point: Tensor, matching: Tensor) -> tuple[Tensor]:
        return (carried_by_rank(self.density.target, proposal, point, matching),)

    def _log_prob(self, state: State) -> Tensor:
        return self.density.log_prob(state)

    def _moved_to(self, point: Tensor, state: State) -> State:
        return State(point, self._carry(point, *state)[0])

    def _propose(self, point: Tensor, jump: _Jump, generator: Generator) -> Tensor:
        """A symmetric proposal."""
        index = jump.places
        values = point[:, index]
        if jump.kind == "step":
            scale = _log_uniform(point, generator) / math.sqrt(len(index))
            return point.index_copy(1, index, values + scale * normal(values, generator))
        if jump.kind == "flip":
            values = -values if jump.flipped is None else torch.where(index == jump.flipped, -values, values)
            return point.index_copy(1, index, values)
        # One reflection goes anywhere on the sphere; two in nearby mirrors make a small rotation.
        mirror = normalize(normal(values, generator), dim=1)
        values = _reflected(values, mirror)
        if jump.kind == "rotation":
            tilt = _log_uniform(point, generator)
            values = _reflected(values, normalize(mirror + tilt * normal(values, generator), dim=1))
        return point.index_copy(1, index, values)

    def _choose(self) -> _Jump:
        """The first jump of a call, which moves one site that can take either sign."""
        choices = self.kernel_state.choices
        kind = choices.choice(["flip", "reflection", "rotation"])
        if not self._signed:
            return _Jump("step", self._all)
        (index,) = choices.choices(self._signed, [len(index) ** 2 for index in self._signed])
        if kind != "flip":
            return _Jump(kind, index)
        flipped = choices.randrange(-len(index), len(index))  # all the signs half of the time, and else one
        return _Jump(kind, index, None if flipped < 0 else index[flipped])

    def __call__(self, state: State, generator: Generator) -> tuple[State, Info]:
        if not len(self._all):
            return state, Info()
        own = self.kernel_state
        if not own.calls:
            own.choices.seed(host_seed(generator))
        own.calls += 1
        if own.calls % self._period:
            return state, Info(jumped=torch.full_like(state.point[:, 0], torch.nan, dtype=torch.float64))
        return self.repeatable_move(state, self._choose(), generator)

    def next_choice(self) -> _Jump | None:
        own = self.kernel_state
        if not own.calls or (own.calls + 1) % self._period:
            return None
        own.calls += 1
        return self._choose()

    def repeatable_move(self, state: State, choice: _Jump, generator: Generator) -> tuple[State, Info]:
        log_prob = self._log_prob(state)
        jumped = torch.zeros_like(log_prob)
        for jump in (choice, _Jump("step", self._all)):
            proposal = self._moved_to(self._propose(state.point, jump, generator), state)
            proposed = self._log_prob(proposal)
            # The proposal is symmetric, and the way back carries the matching back: ratio = p(x', m') / p(x, m).
            accept = proposed.isfinite() & (uniform(log_prob, generator).log() < proposed - log_prob)
            state = State(*(torch.where(accept[:, None], new, old) for new, old in zip(proposal, state, strict=True)))
            log_prob = torch.where(accept, proposed, log_prob)
            jumped = jumped + accept / 2
        return state, Info(jumped=jumped)

    def plan_steps(self) -> list[Step]:
        return [Step(self.sites, "flips, rotations and long steps that carry the matching along", True)]


class SummedJumps(Jumps):
    """The same proposals, judged with the matching summed out. A chain that has jumped draws its matching afresh."""

    kernel_state: JumpsState

    def setup(self, density: Density, state: State, warmup: int) -> None:
        super().setup(density, state, warmup)
        self._summation = Summation(density)

    def _log_prob(self, state: State) -> Tensor:
        return self._summation.log_prob(state.point)

    def _moved_to(self, point: Tensor, state: State) -> State:
        return State(point, state.matching)

    def __call__(self, state: State, generator: Generator) -> tuple[State, Info]:
        moved, info = super().__call__(state, generator)
        has_jumped = (moved.point != state.point).any(1, keepdim=True)
        if not has_jumped.any():
            return state, info
        matching = torch.where(has_jumped, self._summation.draw(moved.point, generator), state.matching)
        return State(moved.point, matching), info

    def plan_steps(self) -> list[Step]:
        return [Step(self.sites, "flips, rotations and long steps, with the matching summed out", True)]


def carried_by_rank(target: Target, proposal: Tensor, point: Tensor, matching: Tensor) -> Tensor:
    """The matching that gives each output the rank of prediction under `proposal` that it has under `point`."""
    before, after = (_order(target.run(at)) for at in (point, proposal))
    return matching[before][invert(after)]


def _order(run: Run) -> Tensor:
    """The input at each position, by rising prediction. Any fixed rule would be valid."""
    outputs = run.rows.outputs
    assert outputs is not None
    # The log-odds of a high output against a low one rise with the prediction, and need no `mean`.
    flat = outputs.values.reshape(len(outputs.values), -1)[:, 0]
    fn = of_true_pairs(run.fn)
    high, low = (fn.log_prob(outputs.values[end.reshape(1)]) for end in (flat.argmax(), flat.argmin()))
    key = fn.loc if isinstance(fn, torch.distributions.StudentT) else high - low
    return run.rows.groups.sort_inputs(key.nan_to_num())


def _log_uniform(point: Tensor, generator: Generator) -> Tensor:
    """(chains, 1), between `_SMALLEST` and 1."""
    return (uniform(point, generator, len(point), 1) * math.log(_SMALLEST)).exp()


def _reflected(values: Tensor, mirror: Tensor) -> Tensor:
    return values - 2 * mirror * (mirror * values).sum(1, keepdim=True)
