"""A full sweep: each kernel in turn, and the check that they leave no site behind."""

from __future__ import annotations

import copy
from collections.abc import Sequence

from torch import Generator

from pyro_shuffle.infer.engine import Engine
from pyro_shuffle.infer.kernel import Info, Kernel, merged
from pyro_shuffle.infer.mcmc.captured import CapturedSweep
from pyro_shuffle.infer.mcmc.kernels.discrete import DiscreteGibbs
from pyro_shuffle.infer.mcmc.kernels.hmc import HMC
from pyro_shuffle.infer.mcmc.kernels.modes import ModeJumps, WithinModes
from pyro_shuffle.infer.mcmc.kernels.nuts import NUTS
from pyro_shuffle.infer.mcmc.kernels.summed import SummedHMC
from pyro_shuffle.infer.plan import Step
from pyro_shuffle.infer.search.modes import Modes
from pyro_shuffle.models.primitive import matching_site
from pyro_shuffle.program.density import Density, State


class Sweep:
    """Runs `kernels` in turn, or the ones that suit the model. Call `setup` first.

    If a search has found several `modes`, jumps between them are added.

    On paired rows no kernel moves the matching, so each chain keeps the one that it starts with, whichever that is.
    """

    def __init__(
        self,
        density: Density,
        engine: Engine,
        state: State,
        kernels: Sequence[Kernel] | None,
        modes: Modes | None = None,
    ) -> None:
        self._modes = modes
        self._density = density
        self._matching = matching_site(density.target.name)
        self._is_paired = density.target.rows.groups.largest == 1
        self._is_default = kernels is None
        self.kernels = engine.kernels(density, state) if kernels is None else [copy.copy(kernel) for kernel in kernels]

    @property
    def is_fused(self) -> bool:
        return any(kernel.is_fused for kernel in self.kernels)

    @property
    def is_quick(self) -> bool:
        """Whether it needs little warm-up."""
        return any(kernel.warms_up_quickly() for kernel in self.kernels)

    def setup(self, state: State, warmup: int) -> None:
        self.kernels = [self._within_modes(kernel) for kernel in self.kernels]
        for kernel in self.kernels:
            # A user's `setup` need not call that of `Kernel`.
            kernel.density = self._density
            kernel.warmup = warmup
            kernel.setup(self._density, state, warmup)
        if self._is_default:  # a kernel may find out only in its set-up that it has to leave some sites
            for kernel in map(self._within_modes, self._kernels_for_the_rest()):
                kernel.setup(self._density, state, warmup)
                self.kernels.append(kernel)
        self._require_every_site()
        if self._modes is not None:
            jumps = ModeJumps(self._modes)
            jumps.setup(self._density, state, warmup)
            # A fused kernel stays last, since it gives the log-likelihood of the draw.
            self.kernels.insert(0 if self.is_fused else len(self.kernels), jumps)
        self._captured = CapturedSweep(self.kernels) if state.point.is_cuda else None

    def _within_modes(self, kernel: Kernel) -> Kernel:
        """One step size and mass do not suit modes of different shapes. A user's subclass may not be reversible."""
        if self._modes is None or self._modes.count == 1 or type(kernel) not in (HMC, NUTS, SummedHMC):
            return kernel
        return WithinModes(kernel, self._modes)

    def _kernels_for_the_rest(self) -> list[Kernel]:
        taken = {name for kernel in self.kernels for name in kernel.sites}
        rest = {name: site for name, site in self._density.target.sites.items() if name not in taken}
        discrete = [name for name, site in rest.items() if site.discrete is not None]
        continuous = [name for name, site in rest.items() if site.discrete is None]
        kernels: list[Kernel] = []
        if discrete:
            kernels.append(DiscreteGibbs(discrete))
        if continuous:
            kernels.append(HMC(continuous, max_steps=32))
        return kernels

    def _require_every_site(self) -> None:
        named = [name for kernel in self.kernels for name in kernel.sites if name != self._matching]
        self._density.indices(named)  # which refuses a name that the model lacks
        needed = list(self._density.target.sites)
        if not self._is_paired:
            needed.append(self._matching)
        updated = {name for kernel in self.kernels if not kernel.is_supplement for name in kernel.sites}
        if left := [name for name in needed if name not in updated]:
            raise ValueError(
                f"No kernel updates {', '.join(map(repr, left))}. Add one for each to `kernels`: Swaps for the "
                "matching, HMC for continuous sites, DiscreteGibbs for discrete ones, Buffet for a buffet."
            )

    def __call__(self, state: State, generator: Generator) -> tuple[State, Info]:
        if self._captured is not None:
            return self._captured(state, generator)
        info = Info()
        for kernel in self.kernels:
            state, latest = kernel(state, generator)
            info = merged(info, latest)
        return state, info

    def steps(self) -> list[Step]:
        steps = [step for kernel in self.kernels for step in kernel.plan_steps()]
        if self._is_paired:
            steps.insert(0, Step((self._matching,), "known", True))
        return steps

    def notes(self) -> list[str]:
        """For the plan: what was captured as CUDA graphs."""
        return [] if self._captured is None else self._captured.notes()


def check_kernels(kernels: Sequence[Kernel] | None) -> None:
    if kernels is not None and not (isinstance(kernels, Sequence) and all(isinstance(k, Kernel) for k in kernels)):
        raise TypeError("kernels must be a list such as [ps.kernels.Swaps(), ps.kernels.HMC()].")
