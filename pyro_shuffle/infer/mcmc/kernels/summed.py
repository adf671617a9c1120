"""HMC on the density with the matchings summed out. In small groups that costs less than their drag does."""

from __future__ import annotations

from torch import Generator, Tensor

from pyro_shuffle.infer.kernel import Info, Kernel
from pyro_shuffle.infer.mcmc.kernels.hmc import HMC, HMCState, has_many_rows
from pyro_shuffle.infer.plan import Step
from pyro_shuffle.matching import limits
from pyro_shuffle.matching.exact import Matrices
from pyro_shuffle.matching.starts import well_grouped
from pyro_shuffle.models.primitive import matching_site
from pyro_shuffle.program.density import Density, State
from pyro_shuffle.program.target import Target

_RELAXATION = -0.4  # there is no drag to offset, and more would slow the mixing of variances


class SummedHMC(Kernel):
    """Updates every site of a model whose sites are all continuous, and then draws the matching given them."""

    kernel_state: HMCState

    @staticmethod
    def suits(target: Target) -> bool:
        rows = target.rows
        if target.is_unlabelled or target.has_row_sites or any(site.discrete for site in target.sites.values()):
            return False
        drags = rows.groups.largest > (2 if rows.mismatch is None else 1)
        # Newton steps need few gradients, so those may be dear.
        is_normal = has_many_rows(sum(target.sizes), len(rows))
        cheap = limits.can_sum_in_gradients(rows) if is_normal else limits.can_sum_in_trajectories(rows)
        return drags and cheap and well_grouped(rows)

    def __init__(self, target: Target) -> None:
        super().__init__()
        self._is_quick = has_many_rows(sum(target.sizes), len(target.rows))

    def warms_up_quickly(self) -> bool:
        return self._is_quick

    def setup(self, density: Density, state: State, warmup: int) -> None:
        super().setup(density, state, warmup)
        self._hmc = HMC()
        self._hmc.relaxation = _RELAXATION
        self._hmc.reads_matching = False
        self._hmc.setup(density, state, warmup)
        self.sites = (*self._hmc.sites, matching_site(density.target.name))
        self._groups = density.target.rows.groups
        self._summed = density.compile(self._joint, (0,), gradient=True)
        self._tables = density.compile(self._logits, (0,))
        self.kernel_state = self._hmc.kernel_state

    def _logits(self, point: Tensor) -> tuple[Tensor, ...]:
        return tuple(Matrices.with_remainder(self.density.pair_scores(point))[0].by_size.values())

    def _joint(self, point: Tensor) -> tuple[Tensor]:
        run = self.density.target.run(point)
        matrices, remainder = Matrices.with_remainder(run.pairs)
        return (matrices.log_total(self.density.log_prior(run) + remainder),)

    def _evaluate(self, position: Tensor, value: bool = True) -> tuple[Tensor, ...]:
        return self._summed(position)

    def __call__(self, state: State, generator: Generator) -> tuple[State, Info]:
        state, info = self._hmc.move(state, self._evaluate, generator)
        if self.kernel_state.calls < self.warmup:  # nothing reads the matching yet
            return state, info
        by_size = dict(zip(self._groups.blocks, self._tables(state.point), strict=True))
        matching = Matrices(self._groups, by_size).draw(generator)
        info["rematched"] = (matching != state.matching).float().mean(1)
        return State(state.point, matching), info

    def plan_steps(self) -> list[Step]:
        (step,) = self._hmc.plan_steps()
        summed = step._replace(update=f"{step.update}, with the matching summed out")
        return [summed, Step(self.sites[-1:], "exact Gibbs draws", True)]
