"""HMC with the matchings summed out. With small groups or few distinct outputs, that beats their drag."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from torch import Generator, Tensor

from pyro_shuffle.infer.kernel import Info, Kernel
from pyro_shuffle.infer.mcmc.kernels.hmc import HMC, HMCState, has_many_rows
from pyro_shuffle.infer.mcmc.kernels.summation import Summation
from pyro_shuffle.infer.plan import Step
from pyro_shuffle.infer.swaps import changed_share
from pyro_shuffle.matching import limits
from pyro_shuffle.matching.starts import well_grouped
from pyro_shuffle.models.primitive import matching_site
from pyro_shuffle.program.density import Density, State
from pyro_shuffle.program.target import Target

_RELAXATION = -0.4  # there is no drag to offset, and more would slow the mixing of variances


class SummedHMC(Kernel):
    """Updates continuous `sites`, by default all of them, and then draws the matching."""

    kernel_state: HMCState

    @staticmethod
    def suits(target: Target) -> bool:
        rows = target.rows
        if target.has_row_sites or any(site.linking for site in target.sites.values()):
            return False
        if target.can_sum_ties(limits.ties_budget_in_sweeps(rows.groups)):
            return True
        if target.is_unlabelled or any(site.discrete for site in target.sites.values()):
            return False
        drags = rows.groups.largest > (2 if rows.mismatch is None else 1)
        # Newton steps need few gradients, so those may be dear.
        is_normal = has_many_rows(sum(target.sizes), len(rows))
        cheap = limits.can_sum_in_gradients(rows) if is_normal else limits.can_sum_in_trajectories(rows)
        return drags and cheap and well_grouped(rows)

    def __init__(self, target: Target, sites: Sequence[str] | None = None) -> None:
        super().__init__(sites)
        self._is_quick = has_many_rows(sum(target.sizes), len(target.rows))

    def warms_up_quickly(self) -> bool:
        return self._is_quick

    def setup(self, density: Density, state: State, warmup: int) -> None:
        super().setup(density, state, warmup)
        self._hmc = HMC(self.sites)
        self._hmc.relaxation = _RELAXATION
        self._hmc.reads_matching = False
        self._hmc.setup(density, state, warmup)
        self.sites = (*self._hmc.sites, matching_site(density.target.name))
        self._summation = Summation(density)
        self._index = density.indices(self._hmc.sites)
        self._is_alone = len(self._hmc.sites) == len(density.target.sites)
        self.kernel_state = self._hmc.kernel_state

    def _evaluate(self, state: State, position: Tensor, value: bool = True) -> tuple[Tensor, ...]:
        if self._is_alone:
            return self._summation.gradient(position)
        log_prob, gradient = self._summation.gradient(state.point.index_copy(1, self._index, position))
        return log_prob, gradient[:, self._index]

    def __call__(self, state: State, generator: Generator) -> tuple[State, Info]:
        state, info = self._hmc.move(state, partial(self._evaluate, state), generator)
        if self._is_alone and self.kernel_state.calls < self.warmup:  # nothing reads the matching yet
            return state, info
        matching = self._summation.draw(state.point, generator)
        info["rematched"] = changed_share(state.matching, matching)
        return State(state.point, matching), info

    def plan_steps(self) -> list[Step]:
        (step,) = self._hmc.plan_steps()
        summed = step._replace(update=f"{step.update}, with the matching summed out")
        return [summed, Step(self.sites[-1:], "exact Gibbs draws", True)]
