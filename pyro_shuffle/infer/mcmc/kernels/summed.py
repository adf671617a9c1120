"""HMC on the density with the matchings summed out. In small groups that costs less than their drag does."""

from __future__ import annotations

import torch
from torch import Generator, Tensor

from pyro_shuffle.infer.kernel import Info
from pyro_shuffle.infer.mcmc.kernels.hmc import HMC
from pyro_shuffle.infer.plan import Step
from pyro_shuffle.matching import limits
from pyro_shuffle.matching.exact import Matrices
from pyro_shuffle.matching.starts import well_grouped
from pyro_shuffle.models.primitive import matching_site
from pyro_shuffle.program.density import Density, State
from pyro_shuffle.program.target import Target


class SummedHMC(HMC):
    """Updates every site of a model whose sites are all continuous, and then draws the matching given them."""

    _relaxation = -0.4  # there is no drag to offset, and more would slow the mixing of variances

    @staticmethod
    def suits(target: Target) -> bool:
        rows, largest = target.rows, target.rows.groups.largest
        plain = not (target.is_unlabelled or target.has_row_sites or any(s.discrete for s in target.sites.values()))
        drags = largest > (2 if rows.mismatch is None else 1)
        cheap = limits.can_sum_in_gradients(rows)
        return plain and drags and cheap and well_grouped(rows) and HMC._has_many_rows(sum(target.sizes), len(rows))

    def warms_up_quickly(self) -> bool:
        return True

    def setup(self, density: Density, state: State, warmup: int) -> None:
        super().setup(density, state, warmup)
        target = density.target
        self._summed, self._tables = density.compile(self._joint, (0,), True), density.compile(self._logits, (0,))
        self._groups, self._seen = target.rows.groups, list[tuple[Tensor, ...]]()
        self.sites += (matching_site(target.name),)

    def _logits(self, point: Tensor) -> tuple[Tensor, ...]:
        return tuple(Matrices.with_remainder(self.density.pair_scores(point))[0].by_size.values())

    def _joint(self, point: Tensor) -> tuple[Tensor]:
        run = self.density.target.run(point)
        matrices, remainder = Matrices.with_remainder(run.pairs)
        return (matrices.log_total(self.density.log_prior(run) + remainder),)

    def _evaluate(self, state: State, position: Tensor, value: bool = True) -> tuple[Tensor, ...]:
        """A sweep begins where the last one began or ended, so its first evaluation is already known."""
        if len(self._seen) == 2 and torch.equal(position, state.point):
            old, new = self._seen
            moved = (position == new[0]).all(1)
            if (moved | (position == old[0]).all(1)).all():
                known = torch.where(moved, new[1], old[1]), torch.where(moved[:, None], new[2], old[2])
                self._seen = [(position, *known)]
                return known
        found = self._summed(position)
        self._seen = [*self._seen[:1], (position, *found)]
        return found

    def __call__(self, state: State, generator: Generator) -> tuple[State, Info]:
        state, info = super().__call__(state, generator)
        if self._calls < self.warmup:  # nothing reads the matching yet
            return state, info
        by_size = dict(zip(self._groups.blocks, self._tables(state.point), strict=True))
        matching = Matrices(self._groups, by_size).draw(generator)
        return State(state.point, matching), info | {"rematched": (matching != state.matching).float().mean(1)}

    def plan_steps(self) -> list[Step]:
        (step,) = super().plan_steps()
        summed = Step(self.sites[:-1], f"{step.update}, with the matching summed out", True)
        return [summed, Step(self.sites[-1:], "exact Gibbs draws", True)]
