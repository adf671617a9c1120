"""Group effects under any likelihood.

HMC moves the effects with all the sites that they trade off against, under a mass that follows their variances. Those
are then updated twice, as in Yu and Meng's (2011) interweaving: given z, which mixes well if a level's rows say little,
and given the effects, which does if they say much.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import torch
from torch import Generator, Tensor

from pyro_shuffle.infer.kernel import Info, Kernel
from pyro_shuffle.infer.mcmc.kernels.adaptation import window_ends
from pyro_shuffle.infer.mcmc.kernels.base import checking
from pyro_shuffle.infer.mcmc.kernels.group_layout import Grouping, Layout, groupings
from pyro_shuffle.infer.mcmc.kernels.hmc import HMC, HMCState
from pyro_shuffle.infer.mcmc.kernels.tries import Tries, chosen
from pyro_shuffle.infer.plan import Step
from pyro_shuffle.ops.arrow import Arrow, Factor
from pyro_shuffle.program.density import Density, State
from pyro_shuffle.program.fast_paths import disqualify, is_allowed

_PATH = "the update of variances given the group effects"
_NUDGE = 1e-4  # for central differences
_FLATTEST = 0.3  # the least prior curvature that a site is taken to have


@dataclass
class GroupEffectsState:
    hmc: HMCState
    given_z: Tries
    given_effects: list[Tries]
    information: list[Tensor]  # the parts of an `Arrow`: the likelihood's curvature in the sites and the effects
    ridge: Tensor  # the priors'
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
        continuous = [name for name, site in target.sites.items() if site.discrete is None]
        of_groups = {name for grouping in groupings(target) for name in grouping.names}
        layout = Layout(target, [name for name in continuous if name not in of_groups])
        return cls(continuous, layout) if layout.is_affordable and is_allowed(_PATH) else None

    def __init__(self, sites: list[str], layout: Layout) -> None:
        super().__init__(sites)
        self._layout = layout

    def setup(self, density: Density, state: State, warmup: int) -> None:
        super().setup(density, state, warmup)
        target = density.target
        layout = self._layout
        names = [(grouping.names.sd, grouping.names.partial) for grouping in layout.groupings]
        self._variance_sites = tuple(name for name in self.sites if any(name in pair for pair in names))
        self._variances = target.indices(self._variance_sites)
        self._own_variances = [target.indices(pair) for pair in names]
        self._one_row = target.rows.take(target.rows.groups.inputs[:1])
        self._back = layout.index.argsort()
        self._by_row = density.compile(self._row_scores, (0, None))
        self._scales = density.compile(lambda point: layout.scales(target.run(point, self._one_row)), (0,))
        self._priors = [density.compile(partial(self._prior, grouping), (0,)) for grouping in layout.groupings]
        self._hmc = HMC([name for name in self.sites if name not in self._variance_sites], target_accept=0.85)
        self._hmc.setup(density, state, warmup)
        self._hmc.kernel_state.newton = None
        information, ridge = self._curvature(state, 0)
        given_effects = [
            Tries.untrained(state.point, len(index), len(grouping.index) ** -0.5, 4 * len(index))
            for grouping, index in zip(layout.groupings, self._own_variances, strict=True)
        ]
        given_z = Tries.untrained(state.point, len(self._variances), 0.1, 2)
        self.kernel_state = GroupEffectsState(self._hmc.kernel_state, given_z, given_effects, list(information), ridge)

    def _row_scores(self, point: Tensor, matching: Tensor) -> tuple[Tensor, Tensor]:
        run = self.density.target.run(point)
        return run.pairs(matching), self.density.log_prior(run)

    def _prior(self, grouping: Grouping, point: Tensor) -> tuple[Tensor, Tensor]:
        run = self.density.target.run(point, self._one_row)
        return self.density.log_prior(run), grouping.root(run)

    def _curvature(self, state: State, chain: int) -> tuple[Arrow, Tensor]:
        """The sum of the outer products of the rows' gradients, whose mean is the curvature; and the priors' own.

        A row belongs to one level, so one nudge to an effect of all the levels gives each row's gradient for its own.
        """
        layout = self._layout
        point = state.point[chain]
        steps = [torch.nn.functional.one_hot(layout.plain, len(point)).to(point.dtype)]
        for grouping, prior in zip(layout.groupings, self._priors, strict=True):
            inverse = torch.linalg.inv_ex(prior(state.point)[1][chain]).inverse
            step = point.new_zeros(len(inverse), len(point))
            step[:, grouping.index] = inverse.T[:, None]  # in z, for a unit step in each effect
            steps.append(step)
        sizes = _NUDGE / torch.cat(steps).abs().amax(1, keepdim=True)
        nudges = sizes * torch.cat(steps)
        scores, priors = self._by_row(point + torch.cat([nudges, -nudges, 0 * nudges[:1]]), state.matching[chain])
        above, below = scores[:-1].chunk(2)
        gradients = ((above - below) / (2 * sizes)).nan_to_num(0.0, 0.0, 0.0).T
        plain, *by_grouping = gradients.split([len(step) for step in steps], 1)
        bend = (2 * priors[-1] - sum(priors[:-1].chunk(2)))[: len(layout.plain)] / _NUDGE**2
        ridge = torch.cat([bend.nan_to_num(0.0, 0.0, 0.0).clamp(min=_FLATTEST), point.new_ones(layout.num_others)])
        return layout.gram(plain, by_grouping), ridge[: layout.num_others]

    def __call__(self, state: State, generator: Generator) -> tuple[State, Info]:
        own = self.kernel_state
        own.calls += 1
        if own.calls <= window_ends(self.warmup)[-1] and (own.calls < 10 or own.calls % 3 == 0):
            information, ridge = self._curvature(state, own.calls // 3 % len(state.point))
            share = max(3 / (own.calls + 3), 0.05)
            own.information = [old.lerp(new, share) for old, new in zip(own.information, information, strict=True)]
            own.ridge = own.ridge.lerp(ridge, share)
        # The mass depends only on the variances, which this trajectory leaves alone.
        factor = Arrow(*own.information).scaled(*self._scales(state.point)).factor(own.ridge)
        mass = _Mass(factor, self._back.argsort(), self._back)
        state, info = self._hmc.move(state, partial(self._hmc.given_the_rest, state), generator, mass=mass)
        if len(self._variances):
            state = self._given_z(state, generator)
            moved = state
            for place in range(len(self._priors)):
                moved = self._given_effects(place, moved, generator)
            if checking(own.calls - 1, self.warmup) and not self._same_likelihood(state, moved):
                disqualify(_PATH, "it changed the likelihood")
            state = moved
        return state, info

    def _given_z(self, state: State, generator: Generator) -> State:
        own = self.kernel_state
        proposals = own.given_z.propose(state.point[:, self._variances], generator)
        points = _with(state.point, self._variances, proposals)
        log_prob = torch.stack([self.density.log_prob(State(p.contiguous(), state.matching)) for p in points.unbind(1)])
        choice = own.given_z.choose(proposals, log_prob.T, own.calls <= self.warmup, generator)
        return State(chosen(points, choice), state.matching)

    def _given_effects(self, place: int, state: State, generator: Generator) -> State:
        """With u = root z held, the variances have the density p(variances) |root|⁻ᴶ exp(-|root⁻¹u|² / 2)."""
        index = self._own_variances[place]
        if not len(index):
            return state
        own = self.kernel_state
        levels = self._layout.groupings[place].index
        tries = own.given_effects[place]
        proposals = tries.propose(state.point[:, index], generator)
        points = _with(state.point, index, proposals)
        # Every proposal keeps the old z here, whose prior is then a constant.
        log_prior, root = (part.unflatten(0, points.shape[:2]) for part in self._priors[place](points.flatten(0, 1)))
        z = torch.linalg.solve_triangular(root, root[:, :1], upper=False) @ state.point[:, None, levels].mT
        log_prob = log_prior - len(levels) * root.diagonal(0, -2, -1).log().sum(-1) - z.square().sum((-2, -1)) / 2
        choice = tries.choose(proposals, log_prob, own.calls <= self.warmup, generator)
        point = chosen(points, choice)
        point[:, levels] = chosen(z, choice).mT
        return State(point, state.matching)

    def _same_likelihood(self, before: State, after: State) -> bool:
        old, new = (self.density.pair_scores(state.point[-1])(state.matching[-1]) for state in (before, after))
        return torch.allclose(old, new, 1e-5, 1e-5)

    def plan_steps(self) -> list[Step]:
        (step,) = self._hmc.plan_steps()
        steps = [
            step._replace(update=f"{step.update}, under a mass that follows the group effects' variances"),
            Step(self._variance_sites, "choices among proposals, given z and then given the effects", True),
        ]
        return [step for step in steps if step.sites]


def _with(point: Tensor, index: Tensor, proposals: Tensor) -> Tensor:
    """(chains, proposals, P): `point` with each of the `proposals` at `index`."""
    return point[:, None].expand(-1, proposals.shape[1], -1).index_copy(2, index, proposals)
