"""Group effects under any likelihood.

Warm-up fits a Normal shape, exp(hᵀe - eᵀAe / 2), to the likelihood of the effects and the other sites e. Write those as
e = T b, where b holds z in place of the effects, and T the roots of their covariances. Under that shape,

    b | T = L⁻ᵀ (v + w),  with  LLᵀ = I + TᵀAT,  v = L⁻¹Tᵀh  and  w ~ Normal(0, I).

HMC moves b with the mass LLᵀ. The variances then move with w held, and carry b along, which is nearly as if b were
summed out (Papaspiliopoulos and others, 2007). Both moves use the model's own density, so a poor shape only slows them.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import torch
from torch import Generator, Tensor

from pyro_shuffle.infer.kernel import Info, Kernel
from pyro_shuffle.infer.mcmc.kernels.adaptation import window_ends
from pyro_shuffle.infer.mcmc.kernels.group_layout import Layout, groupings, variance_sites
from pyro_shuffle.infer.mcmc.kernels.hmc import HMC, HMCState
from pyro_shuffle.infer.mcmc.kernels.tries import Tries, chosen
from pyro_shuffle.infer.plan import Step
from pyro_shuffle.ops.arrow import Arrow, Factor, scaled_vector
from pyro_shuffle.program.density import Density, State

_CELLS = 40_000  # rows times chains times proposals, above which there are fewer
_NUDGE = 1e-4  # for central differences
_FLATTEST = 0.3  # the least prior curvature that a site is taken to have


@dataclass
class GroupEffectsState:
    hmc: HMCState
    tries: Tries
    shape: list[Tensor]  # the three parts of A as an `Arrow`; the other sites' prior curvature, which replaces I; and h
    calls: int = 0


@dataclass(frozen=True)
class _Mass:
    """A `Factor` for a position whose numbers are in the model's order."""

    factor: Factor
    order: Tensor  # the place in the position of each of the factor's numbers
    back: Tensor

    def forward(self, whitened: Tensor) -> Tensor:
        return self.factor.forward(whitened)[:, self.back]

    def backward(self, gradient: Tensor) -> Tensor:
        return self.factor.backward(gradient[:, self.order])


class GroupEffects(Kernel):
    """Updates every continuous site."""

    kernel_state: GroupEffectsState

    @classmethod
    def qualifying(cls, density: Density) -> GroupEffects | None:
        """The kernel, unless its mass would be too large."""
        target = density.target
        continuous = target.continuous
        variances = variance_sites(target)
        of_groups = {*variances, *(grouping.names.z for grouping in groupings(target))}
        layout = Layout(target, [name for name in continuous if name not in of_groups])
        return cls(continuous, layout, variances) if layout.is_affordable else None

    def __init__(self, sites: list[str], layout: Layout, variances: list[str]) -> None:
        super().__init__(sites)
        self._layout = layout
        self._variance_sites = tuple(variances)

    def setup(self, density: Density, state: State, warmup: int) -> None:
        super().setup(density, state, warmup)
        target = density.target
        layout = self._layout
        self._variances = target.indices(self._variance_sites)
        one_row = target.rows.take(target.rows.groups.inputs[:1])
        self._back = layout.index.argsort()
        self._by_row = density.compile(self._row_scores, (0, None))
        self._scales = density.compile(lambda point: layout.scales(target.run(point, one_row)), (0,))
        self._roots = density.compile(lambda point: layout.roots(target.run(point, one_row)), (0,))
        self._hmc = HMC([name for name in self.sites if name not in self._variance_sites], target_accept=0.85)
        self._hmc.setup(density, state, warmup)
        self._hmc.kernel_state.newton = None
        size = len(self._variances)
        count = min(max(_CELLS // (len(state.point) * len(target.rows)), size + 1), 4 * size)
        tries = Tries.untrained(state.point, torch.isin(self._variances, layout.deviations), count)
        self.kernel_state = GroupEffectsState(self._hmc.kernel_state, tries, self._shape(state, 0))

    def _row_scores(self, point: Tensor, matching: Tensor) -> tuple[Tensor, Tensor]:
        run = self.density.target.run(point)
        return run.pairs(matching), self.density.log_prior(run)

    def _shape(self, state: State, chain: int) -> list[Tensor]:
        """At one chain's state. A is the sum of the outer products of the rows' gradients, whose mean is the curvature.

        A row belongs to one level, so one nudge to an effect of all the levels gives each row's gradient for its own.
        """
        layout = self._layout
        point = state.point[chain]
        roots = [root[chain] for root in self._roots(state.point)]
        steps = [torch.nn.functional.one_hot(layout.plain, len(point)).to(point.dtype)]
        for grouping, root in zip(layout.groupings, roots, strict=True):
            step = point.new_zeros(len(root), len(point))
            step[:, grouping.places] = torch.linalg.inv_ex(root).inverse.T[
                :, None
            ]  # in z, for a unit step in an effect
            steps.append(step)
        sizes = _NUDGE / torch.cat(steps).abs().amax(1, keepdim=True)
        nudges = sizes * torch.cat(steps)
        scores, priors = self._by_row(point + torch.cat([nudges, -nudges, 0 * nudges[:1]]), state.matching[chain])
        above, below = scores[:-1].chunk(2)
        gradients = _finite((above - below) / (2 * sizes)).T
        plain, *by_grouping = gradients.split([len(step) for step in steps], 1)

        # h = gradient + A e, where each row adds g (1 + g·e).
        along = plain @ point[layout.plain]
        for grouping, root, columns in zip(layout.groupings, roots, by_grouping, strict=True):
            along = along + (columns * (point[grouping.places] @ root.T)[grouping.level]).sum(1)
        linear = layout.sums(plain, by_grouping, 1 + along[None])[0]

        # The other sites' priors get a Normal shape too, one number at a time.
        above, below = (part[: len(layout.plain)] for part in priors[:-1].chunk(2))
        bend = _finite((2 * priors[-1] - above - below) / _NUDGE**2).clamp(min=_FLATTEST)
        pull = _finite((above - below) / (2 * _NUDGE)) + bend * point[layout.plain]
        first = len(linear) - layout.num_others
        linear[first : first + len(pull)] += pull
        ridge = torch.cat([bend, point.new_ones(layout.num_others - len(bend))])
        return [*layout.gram(plain, by_grouping), ridge, linear]

    def _factor(self, points: Tensor) -> tuple[Factor, Tensor]:
        """L and v, at the variances in `points`."""
        *information, ridge, linear = self.kernel_state.shape
        own, others = self._scales(points)
        factor = Arrow(*information).scaled(own, others).factor(ridge)
        return factor, factor.backward(scaled_vector(linear, own, others))

    def __call__(self, state: State, generator: Generator) -> tuple[State, Info]:
        own = self.kernel_state
        own.calls += 1
        if own.calls <= window_ends(self.warmup)[-1] and (own.calls < 10 or own.calls % 2 == 0):
            shape = self._shape(state, own.calls // 2 % len(state.point))
            share = max(4 / (own.calls + 4), 0.03)
            own.shape = [old.lerp(new, share) for old, new in zip(own.shape, shape, strict=True)]
        # The mass depends only on the variances, which this trajectory leaves alone.
        mass = _Mass(self._factor(state.point)[0], self._back.argsort(), self._back)
        state, info = self._hmc.move(state, partial(self._hmc.given_the_rest, state), generator, mass=mass)
        if len(self._variances):
            state = self._move_variances(state, generator)
        return state, info

    def _move_variances(self, state: State, generator: Generator) -> State:
        """In terms of w, the density is p(variances, b) / |L|."""
        own = self.kernel_state
        index = self._layout.index
        proposals = own.tries.propose(state.point[:, self._variances], generator)
        shape = proposals.shape[:2]
        points = state.point[:, None].expand(*shape, -1).index_copy(2, self._variances, proposals)
        flat, means = self._factor(points.flatten(0, 1))
        factor = Factor(*(part.unflatten(0, shape) for part in flat))
        means = means.unflatten(0, shape)
        whitened = Factor(*(part[:, 0] for part in factor)).whitened(state.point[:, index]) - means[:, 0]
        points[:, 1:, index] = factor.forward(means + whitened[:, None])[:, 1:]
        matchings = state.matching.repeat_interleave(shape[1], 0)
        log_prob = self.density.log_prob(State(points.flatten(0, 1), matchings)).view(shape) - factor.log_determinant
        choice = own.tries.choose(proposals, log_prob, own.calls <= self.warmup, generator)
        return State(chosen(points, choice), state.matching)

    def plan_steps(self) -> list[Step]:
        (step,) = self._hmc.plan_steps()
        choice = f"a choice among {self.kernel_state.tries.count} proposals, which carry the effects along"
        steps = [
            step._replace(update=f"{step.update}, under a mass that follows the group effects' variances"),
            Step(self._variance_sites, choice, True),
        ]
        return [step for step in steps if step.sites]


def _finite(values: Tensor) -> Tensor:
    return values.nan_to_num(0.0, 0.0, 0.0)
