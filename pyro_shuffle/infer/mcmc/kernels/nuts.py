"""The No-U-Turn sampler, for all chains in one batch.

A trajectory doubles, forwards or backwards in time at random, until it or one of the halves, quarters and so on of its
new part turns back on itself. The draw is one of its points, with chances in proportion to exp(-energy).

The usual form tests each of those spans as it is completed. Here a doubling first makes all its leapfrog steps, and
then tests all its spans at once. That gives the same draws, and spares each step all work but the integrator's. A chain
whose trajectory has ended stands still until the others' have.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Generator, Tensor

from pyro_shuffle.infer.guards import require_counts
from pyro_shuffle.infer.kernel import Info
from pyro_shuffle.infer.mcmc.kernels.adaptation import Metric, StepSize
from pyro_shuffle.infer.mcmc.kernels.base import DIVERGENT
from pyro_shuffle.infer.mcmc.kernels.hamiltonian import Evaluate, Hamiltonian, Mass, Tuning
from pyro_shuffle.infer.mcmc.kernels.newton import Place
from pyro_shuffle.infer.plan import Step
from pyro_shuffle.ops.noise import normal, uniform
from pyro_shuffle.program.density import State
from pyro_shuffle.program.replay import replayable

_EARLY_DEPTH = 6  # until the mass has been estimated twice, before which a long trajectory gains little
_MOST_ENTRIES = 2**23  # steps times chains times numbers in one doubling, which is held in memory
_OLD = 3  # the momenta that stand for the trajectory so far: its far end, the sum of its middle, and its near end


class Spans(NamedTuple):
    """The spans to test after a doubling, in a list of the `_OLD` momenta and then the new ones."""

    ends: Tensor  # (2, S): each one's first and last place. The first three join the old part to the new
    due: Tensor  # (S - 3,): for the others, the new step with which a sampler that tests as it goes would test them

    @classmethod
    def of(cls, depth: int, device: torch.device) -> Spans:
        """Where two parts join, the whole is tested, and each part with the nearest point of the other."""
        count = 2**depth
        joins = [(0, _OLD, _OLD + count - 1)]
        for half in (2**level for level in range(depth)):
            joins += [(first, first + half, first + 2 * half - 1) for first in range(_OLD, _OLD + count, 2 * half)]
        spans = []
        for first, middle, last in joins:
            ends = [(first, last), (first, middle), (middle - 1, last)]
            spans += [(*pair, last - _OLD) for pair in (ends if last > first + 1 else ends[:1])]
        table = torch.tensor(spans, device=device).T.contiguous()
        return cls(table[:2], table[2, 3:])

    def turned(self, momenta: Tensor) -> Tensor:
        """(S, chains): whether the momentum at either end of a span points against the sum of all its momenta."""
        at_ends = momenta[self.ends]
        before, upto = momenta.cumsum(0)[self.ends]
        return (at_ends * (upto - before + at_ends[0])).sum(3).amin(0) <= 0


class Leaves(NamedTuple):
    """The points of one doubling, in the order in which they were reached."""

    phases: Tensor  # (steps, 3, chains, P): the position, the gradient and the momentum
    log_probs: Tensor  # (steps, chains)


def leapfrog(evaluate: Evaluate, mass: Mass, phase: Tensor, size: Tensor, steps: int) -> Leaves:
    """Go on from `phase` (3, chains, P), by steps of `size` (chains, 1), which is negative to go back in time."""
    position, gradient, momentum = phase
    half = size / 2
    pull = mass.backward(gradient)
    parts: list[Tensor] = []
    log_probs = []
    for _ in range(steps):
        momentum = momentum.addcmul(half, pull)
        position = position.addcmul(size, mass.forward(momentum))
        log_prob, gradient = evaluate(position)
        pull = mass.backward(gradient)
        momentum = momentum.addcmul(half, pull)
        parts += (position, gradient, momentum)
        log_probs.append(log_prob)
    return Leaves(torch.stack(parts).unflatten(0, (steps, 3)), torch.stack(log_probs))


class Trajectory(NamedTuple):
    """Each chain's. A phase is (3, chains, P), as in `Leaves`."""

    near: Tensor  # the phase at the end that grows next
    far: Tensor
    drawn: Tensor  # the phase that is the draw so far
    drawn_log_prob: Tensor
    size: Tensor  # (chains, 1): negative where the near end is the earlier one, and 0 once the trajectory has ended
    total: Tensor  # of all the points' momenta
    first_energy: Tensor
    log_weight: Tensor  # of all the points, relative to the first
    tallies: Tensor  # (4, chains): the doublings, the steps, their summed chances of acceptance, and the divergences
    growing: Tensor

    @classmethod
    def starting(cls, start: Place, momentum: Tensor, size: Tensor) -> Trajectory:
        """It first grows forwards, since a fresh momentum is as likely as its reverse."""
        phase = torch.stack([start.position, start.gradient, momentum])
        energy = momentum.square().sum(1) / 2 - start.log_prob
        tallies = energy.new_zeros(4, len(energy))
        growing = torch.ones_like(size, dtype=torch.bool)
        return cls(phase, phase, phase, start.log_prob, size[:, None], momentum, energy, tallies[0], tallies, growing)

    def doubled(self, leaves: Leaves, spans: Spans, coins: Tensor) -> Trajectory:
        """With the `leaves` beyond its near end. The `coins` (steps + 2, chains) are uniform draws."""
        momenta = leaves.phases[:, 2]
        # A point's weight is exp(H₀ - H), where the energy H is |momentum|² / 2 - log p(position).
        log_weights = leaves.log_probs + self.first_energy - momenta.square().sum(2) / 2
        log_weights = log_weights.nan_to_num(-math.inf, -math.inf, -math.inf)
        old = torch.stack([self.far[2], self.total - self.far[2] - self.near[2], self.near[2]])
        turned = spans.turned(torch.cat([old, momenta]))
        tallies, is_sound = self._tallied(log_weights, spans.due, turned[3:])
        growing = is_sound & ~turned[:3].any(0)

        # The draw moves to the new part with chance min(1, its weight / the old part's), which favours far points.
        log_weight = log_weights.logsumexp(0)
        moves = is_sound & (coins[0].log() < log_weight - self.log_weight)
        choice = (_chosen(log_weights, coins[2:]), torch.arange(len(moves), device=moves.device))

        near = leaves.phases[-1].where(is_sound[:, None], self.near)
        turns_round = coins[1, :, None] < 0.5
        return self._replace(
            near=self.far.where(turns_round, near),
            far=near.where(turns_round, self.far),
            drawn=leaves.phases.transpose(1, 2)[choice].transpose(0, 1).where(moves[:, None], self.drawn),
            drawn_log_prob=leaves.log_probs[choice].where(moves, self.drawn_log_prob),
            size=torch.where(turns_round, -self.size, self.size) * growing[:, None],
            total=self.total + momenta.sum(0),
            log_weight=self.log_weight.logaddexp(log_weight),
            tallies=tallies,
            growing=growing,
        )

    def _tallied(self, log_weights: Tensor, due: Tensor, turned: Tensor) -> tuple[Tensor, Tensor]:
        """Count the new steps up to the first that diverges or ends a turn, and say which chains have no such step."""
        diverged = (log_weights < -DIVERGENT).to(log_weights.dtype)
        stops = diverged.index_add(0, due, turned.to(diverged.dtype)) if len(due) else diverged
        so_far = stops.cumsum(0)
        reached = ((so_far == stops) & self.growing).to(diverged.dtype)
        chances = log_weights.clamp(max=0).exp()
        new = [reached[0], reached.sum(0), (reached * chances).sum(0), (reached * diverged).sum(0)]
        return self.tallies + torch.stack(new), (so_far[-1] == 0) & self.growing

    def outcome(self) -> tuple[Place, Info]:
        position, gradient, momentum = self.drawn
        doublings, steps, chances, divergences = self.tallies
        return Place(position, self.drawn_log_prob, gradient), Info(
            accept=(chances / steps).to(position.dtype),
            divergent=divergences > 0,
            energy=momentum.square().sum(1) / 2 - self.drawn_log_prob,
            n_steps=steps.long(),
            tree_depth=doublings.long(),
        )


def _chosen(log_weights: Tensor, coins: Tensor) -> Tensor:
    """Each chain's point, in proportion to the weights, by Gumbel noise."""
    return (log_weights - (-coins.clamp(min=1e-30).log()).log()).argmax(0)


class Doublings:
    """Grows trajectories. The arithmetic after the leapfrog steps is recorded once for each depth, and replayed."""

    def __init__(self) -> None:
        self._graphs: dict[int, Callable[..., tuple[Tensor, ...]]] = {}

    def grown(
        self, trajectory: Trajectory, evaluate: Evaluate, mass: Mass, most: int, generator: Generator
    ) -> Trajectory:
        """After all chains' trajectories have ended, or have doubled `most` times."""
        for depth in range(most):
            leaves = leapfrog(evaluate, mass, trajectory.near, trajectory.size, 2**depth)
            coins = uniform(leaves.log_probs, generator, 2**depth + 2, len(trajectory.size))
            arguments = (coins, *leaves, *trajectory)
            if depth not in self._graphs:
                self._graphs[depth] = replayable(partial(_doubled, Spans.of(depth, coins.device)), arguments)
            trajectory = Trajectory(*self._graphs[depth](*arguments))
            if not trajectory.growing.any():  # the only wait for the device
                break
        return trajectory


def _doubled(spans: Spans, coins: Tensor, phases: Tensor, log_probs: Tensor, *trajectory: Tensor) -> Trajectory:
    return Trajectory(*trajectory).doubled(Leaves(phases, log_probs), spans, coins)


@dataclass(kw_only=True)
class NUTSState(Tuning):
    steps: Tensor  # the sum, over the sweeps since warm-up, of the chains' mean number of leapfrog steps


class NUTS(Hamiltonian):
    """The No-U-Turn sampler for continuous sites, given all the others.

    Each trajectory goes on until it turns back, so its length suits the part of the posterior where the chain is.
    Warm-up adapts each chain's step size and the mass (dense for up to 64 numbers), as for `HMC`.

    Args:
        sites: by default, all the continuous ones.
        target_accept: the acceptance rate that the step size aims at. Raise it if there are divergences. By default
            0.95; 0.9 with over 64 numbers, or 500 rows for each; 0.8 for a network.
        max_depth: the most times that a trajectory doubles, to 2^max_depth - 1 leapfrog steps.
    """

    kernel_state: NUTSState

    def __init__(
        self, sites: str | Sequence[str] | None = None, *, target_accept: float | None = None, max_depth: int = 10
    ) -> None:
        super().__init__(sites, target_accept)
        require_counts(max_depth=max_depth)
        self.max_depth = max_depth

    def _first_state(self, state: State, step_size: StepSize, metric: Metric) -> NUTSState:
        affordable = _MOST_ENTRIES // max(len(state.point) * len(self._index), 1)
        self._depth = min(self.max_depth, max(affordable.bit_length(), 3))
        self._doublings = Doublings()
        return NUTSState(step_size=step_size, metric=metric, steps=state.point.new_zeros(()))

    def _transition(self, evaluate: Evaluate, start: Place, mass: Mass, generator: Generator) -> tuple[Place, Info]:
        own = self.kernel_state
        most = min(self._depth, _EARLY_DEPTH) if own.calls <= self._windows[1] else self._depth
        trajectory = Trajectory.starting(start, normal(start.position, generator), own.step_size.value)
        end, info = self._doublings.grown(trajectory, evaluate, mass, most, generator).outcome()
        info["step_size"] = own.step_size.value
        if own.calls <= self.warmup:
            self._adapt(end, info["accept"])
        else:
            own.steps = own.steps + info["n_steps"].to(own.steps.dtype).mean()
        return end, info

    def plan_steps(self) -> list[Step]:
        own = self.kernel_state
        text = f"NUTS, about {float(own.steps) / max(own.calls - self.warmup, 1):.0f} leapfrog step(s) a sweep"
        if self._depth < self.max_depth:
            text += f", and at most {2**self._depth - 1} to save memory"
        return [Step(self.sites, text, True)]
