"""HMC on the density with the matchings summed out. In small groups that costs less than their drag does."""

from __future__ import annotations

import torch
from torch import Generator, Tensor

from pyro_shuffle.infer.density import Density, State
from pyro_shuffle.infer.kernels.base import Info
from pyro_shuffle.infer.kernels.hmc import HMC
from pyro_shuffle.infer.kernels.matchings import ExactMatchings
from pyro_shuffle.infer.plan import Step
from pyro_shuffle.infer.starts import well_grouped
from pyro_shuffle.infer.target import Target
from pyro_shuffle.ops.permanent import log_permanent

_LARGEST, _PAIRS = 8, 400_000


class SummedHMC(HMC):
    """Updates every site of a model whose sites are all continuous, and then draws the matching given them."""

    _relaxation = -0.4  # there is no drag to offset, and more would slow the mixing of variances

    @staticmethod
    def suits(target: Target) -> bool:
        data, largest = target.data, target.data._groups.largest
        plain = not (target.is_unlabelled or target.has_row_sites or any(s.discrete for s in target.sites.values()))
        drags = largest > (2 if data._mismatch is None else 1)
        cheap = data._x.is_cpu and largest <= _LARGEST and largest * len(data) <= _PAIRS
        return plain and drags and cheap and well_grouped(data) and HMC._has_many_rows(sum(target.sizes), len(data))

    def setup(self, density: Density, state: State, warmup: int) -> None:
        super().setup(density, state, warmup)
        self._summed, self._matchings = density._compile(self._joint, (0,), True), ExactMatchings()
        self._matchings.setup(density, state, warmup)
        self.sites += self._matchings.sites
        self._seen: list[tuple[Tensor, ...]] = []

    def _joint(self, point: Tensor) -> tuple[Tensor]:
        run, groups = self.density._target.run(point), self.density._target.data._groups
        pairs = run.pairs(groups.all_pairs())
        sums = (log_permanent(block.logits(pairs)).sum(dtype=torch.float64) for block in groups.blocks.values())
        return (sum(sums, self.density._prior(run)),)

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
        state, moved = self._matchings(state, generator)
        return state, info | moved

    def _steps(self) -> list[Step]:
        (step,) = super()._steps()
        summed = Step(self.sites[:-1], f"{step.update}, with the matching summed out", True)
        return [summed, *self._matchings._steps()]
