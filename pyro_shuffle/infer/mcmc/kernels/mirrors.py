"""A jump between the two signs of the slopes, for models whose group effects take up each group's mean output.

Only the spread within groups then tells of the slopes, and that is the same for either sign if the matching turns
round too. The chains all start from a fit to the groups' means, so they could otherwise agree on the wrong sign.
"""

from __future__ import annotations

import random
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Generator, Tensor

from pyro_shuffle.infer.kernel import Info
from pyro_shuffle.infer.mcmc.kernels.group_layout import Grouping, groupings
from pyro_shuffle.infer.mcmc.kernels.jumps import Jumps, JumpsState, SummedJumps
from pyro_shuffle.infer.mcmc.kernels.line import Line
from pyro_shuffle.infer.plan import Step
from pyro_shuffle.ops.noise import uniform
from pyro_shuffle.ops.sums import index_add
from pyro_shuffle.program.density import Density, State
from pyro_shuffle.program.target import Target

_HOPELESS = -30.0  # a log ratio
_BACK_OFF = 4  # the factor by which a hopeless try lengthens the wait for the next
_ROUNDING = 1e-10  # a column's sum of squares within levels, as a share of its whole
_RIDGE = 1e-8  # so that coefficients which no prediction follows stay as they are


class Mirror(NamedTuple):
    """Turns round each input's distance from its level's mean prediction, and keeps that mean.

    It is its own inverse, and keeps volume. An effect adds `exp(growth · point)` times its entry to the predictions.
    """

    coefficients: Tensor  # (D,): places in a point
    change: Tensor  # (D, D): what the coefficients gain, from their values
    effects: Tensor  # (J,): places in a point
    lean: Tensor  # (D, J): how those entries follow the coefficients' change, with the effects as they are
    centres: Tensor  # (D, J): and how much the effects must make up for it
    growth: Tensor  # (P,), which is 0 at both sets of places

    @classmethod
    def of_line(cls, target: Target, line: Line) -> Mirror | None:
        levels = line.levels
        if levels is None or not _holds_whole_groups(target, levels.level):
            return None
        centres = levels.means(line.x.T)
        change = _reflection(line.x.T, levels.weights * centres[:, levels.level])
        if change is None:
            return None
        growth = centres.new_zeros(sum(target.sizes))
        growth[levels.spread.place] = levels.growth
        return cls(line.index, change, levels.index, levels.lean, centres / levels.first_gain, growth)

    @classmethod
    def of_formula(cls, target: Target) -> Mirror | None:
        grouping = next((each for each in groupings(target) if _takes_the_means(target, each)), None)
        index = target.indices([name for name in target.continuous if name.startswith("coef")])
        if grouping is None or not len(index) or target.is_unlabelled:
            return None
        rows = target.rows
        one_row = rows.take(rows.groups.inputs[:1])
        origin = target.first_point(0.0)
        run = target.run(origin, one_row)
        if "coef" not in run.values or run.values["coef"].dim() != 1 or grouping.root(run)[0, 0] == 0:
            return None
        steps = origin.repeat(len(index), 1).scatter(1, index[:, None], origin[index, None] + 1)
        slopes = torch.stack([target.run(step, one_row).values["coef"] for step in steps]) - run.values["coef"]
        level = grouping.level[: rows.num_inputs]
        x = slopes.double() @ (rows.x[: rows.num_inputs] - rows.scaling.x.mean).double().T
        sizes = torch.bincount(level, minlength=len(grouping.places)).clamp(min=1)
        centres = index_add(x.new_zeros(len(x), len(sizes)), 1, level, x) / sizes
        growth = torch.zeros_like(origin).index_fill(0, target.indices([grouping.names.sd])[:1], 1.0).double()
        gain = grouping.root(run)[0, 0] / (origin.double() @ growth).exp()
        change = _reflection(x, centres[:, level])
        if change is None:
            return None
        return cls(index, change, grouping.places[:, 0], torch.zeros_like(centres), centres / gain, growth)

    def image(self, points: Tensor) -> Tensor:
        exact = points.double()
        step = exact[:, self.coefficients] @ self.change
        made_up = step @ self.centres / (exact @ self.growth).exp()[:, None]
        moved = index_add(exact, 1, self.coefficients, step)
        return index_add(moved, 1, self.effects, step @ self.lean - made_up).to(points.dtype)


def _takes_the_means(target: Target, grouping: Grouping) -> bool:
    return grouping.group.matrix.intercept and _holds_whole_groups(target, grouping.level)


def _holds_whole_groups(target: Target, level: Tensor) -> bool:
    """Whether there is a shuffle, and most inputs share their `level` (N,) with the first of their group."""
    groups = target.rows.groups
    is_shared = level == level[groups.inputs[groups.starts]][groups.of_input]
    return groups.largest > 1 and bool(is_shared[: target.rows.num_inputs].double().mean() > 0.9)


def _reflection(x: Tensor, between: Tensor) -> Tensor | None:
    """`Mirror.change` for the columns `x` (D, N), whose means by level are `between`; or None if it would be 0.

    It keeps the part of the predictions that columns with no spread within levels can give, such as the intercept's.
    """
    units = x.norm(dim=1, keepdim=True)
    units = torch.where(units > 0, units, 1.0)
    within = (x - between) / units
    spreads, axes = torch.linalg.eigh(within @ within.T)
    flat = axes[:, spreads < _ROUNDING]
    if flat.shape[1] == len(x):
        return None
    identity = torch.eye(len(x), dtype=x.dtype, device=x.device)
    products = (x @ x.T / (units * units.T) + _RIDGE * identity) @ flat
    kept = products @ torch.linalg.solve(flat.T @ products, flat.T)
    return 2 * (kept - identity) * units / units.T


@dataclass
class MirrorsState(JumpsState):
    wait: int = _BACK_OFF  # calls between tries, which warm-up sets
    due: int = _BACK_OFF


class Mirrors(Jumps):
    """Proposes the `mirror`'s image, with each output at the same rank of prediction. It is seldom tried in vain."""

    kernel_state: MirrorsState

    def __init__(self, target: Target, mirror: Mirror) -> None:
        places = torch.cat([mirror.coefficients, mirror.effects])
        super().__init__([name for name in target.continuous if torch.isin(target.indices([name]), places).any()])
        self._mirror = mirror

    def setup(self, density: Density, state: State, warmup: int) -> None:
        super().setup(density, state, warmup)
        self.kernel_state = MirrorsState(random.Random())

    def __call__(self, state: State, generator: Generator) -> tuple[State, Info]:
        own = self.kernel_state
        own.calls += 1
        if own.calls < own.due:
            return state, Info()
        proposal = self._moved_to(self._mirror.image(state.point), state)
        log_ratio = self._log_prob(proposal) - self._log_prob(state)
        if own.calls <= self.warmup:
            own.wait = self._period if (log_ratio > _HOPELESS).any() else _BACK_OFF * own.wait
        own.due = own.calls + own.wait
        # Barker's rule accepts with the chance r / (1 + r). Under Metropolis's, equal signs would take strict turns.
        accept = (uniform(log_ratio, generator) < log_ratio.sigmoid())[:, None]
        return State(*(torch.where(accept, new, old) for new, old in zip(proposal, state, strict=True))), Info()

    def plan_steps(self) -> list[Step]:
        return [Step(self.sites, "changes of the slopes' sign that keep each level's mean", True)]


class SummedMirrors(SummedJumps, Mirrors):
    """The same proposal, judged with the matching summed out."""

    kernel_state: MirrorsState

    def plan_steps(self) -> list[Step]:
        return Mirrors.plan_steps(self)
