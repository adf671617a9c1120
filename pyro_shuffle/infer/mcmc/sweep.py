"""A full sweep: each kernel in turn, and the check that they leave no site behind."""

from __future__ import annotations

import copy
from collections.abc import Sequence

from torch import Generator

from pyro_shuffle.errors import FitError
from pyro_shuffle.infer.engine import Engine
from pyro_shuffle.infer.kernel import Disqualified, Info, Kernel
from pyro_shuffle.infer.mcmc.kernels.discrete import DiscreteGibbs
from pyro_shuffle.infer.mcmc.kernels.fused_linear import FusedLinear
from pyro_shuffle.infer.mcmc.kernels.hmc import HMC
from pyro_shuffle.infer.mcmc.kernels.jumps import Jumps
from pyro_shuffle.infer.mcmc.kernels.summed import SummedHMC
from pyro_shuffle.infer.plan import Step
from pyro_shuffle.matching.starts import well_grouped
from pyro_shuffle.models.primitive import matching_site
from pyro_shuffle.program.density import Density, State
from pyro_shuffle.program.target import Target


class Sweep:
    """Runs `kernels` in turn, or the ones that suit the model. Call `setup` first."""

    def __init__(self, density: Density, engine: Engine, state: State, kernels: Sequence[Kernel] | None) -> None:
        self._density, self._calls = density, 0
        self._matching = matching_site(density.target.name)
        self._paired = density.target.rows.groups.largest == 1
        self._chosen = kernels is None
        self.notes: list[str] = []
        self._engine = engine
        self.kernels = engine.kernels(density, state) if kernels is None else [copy.copy(kernel) for kernel in kernels]

    @property
    def is_fused(self) -> bool:
        return any(isinstance(kernel, FusedLinear) for kernel in self.kernels)

    @property
    def is_quick(self) -> bool:
        """Whether it needs little warm-up: it sums the matching out, or has nothing to tune and many small groups."""
        rows = self._density.target.rows
        small = rows.groups.largest <= 16 and well_grouped(rows)
        return any(isinstance(kernel, SummedHMC) or (type(kernel) is FusedLinear and small) for kernel in self.kernels)

    def setup(self, state: State, warmup: int) -> None:
        density, self._warmup = self._density, warmup
        for kernel in self.kernels:
            kernel.density, kernel.warmup = density, warmup
            kernel.setup(density, state, warmup)
        if self._chosen:  # a kernel may find out only in its set-up that it has to leave some sites
            taken = [name for kernel in self.kernels for name in kernel.sites]
            for kernel in _for_the_rest(density.target, taken):
                kernel.setup(density, state, warmup)
                self.kernels.append(kernel)
        density.indices([name for kernel in self.kernels for name in kernel.sites if name != self._matching])
        updated = {name for kernel in self.kernels if not isinstance(kernel, Jumps) for name in kernel.sites}
        if left := [n for n in (*density.target.sites, *[self._matching] * (not self._paired)) if n not in updated]:
            raise ValueError(
                f"No kernel updates {', '.join(map(repr, left))}. Add one for each to `kernels`: Swaps for the "
                "matching, HMC for continuous sites, DiscreteGibbs for discrete ones, Buffet for a buffet."
            )

    def __call__(self, state: State, generator: Generator) -> tuple[State, Info]:
        info: Info = {}
        for kernel in self.kernels:
            try:
                state, latest = kernel(state, generator)
            except Disqualified:
                self._fall_back(state)
                return self(state, generator)
            if "divergent" in latest and "divergent" in info:
                latest = latest | {"divergent": latest["divergent"] | info["divergent"]}
            info |= latest
        self._calls += 1
        return state, info

    def _fall_back(self, state: State) -> None:
        if self._calls >= 0.9 * self._warmup:
            raise FitError(
                "The model looked like a built-in one in warm-up, but differs from it in part of the posterior. "
                "Pass kernels=[ps.kernels.Swaps(), ps.kernels.HMC()] to ps.MCMC."
            )
        self.notes.append("the fused kernels' density differed from the model's in warm-up, so the general ones ran")
        self.kernels, warmup, self._calls = (
            self._engine.kernels(self._density, state, fused=False),
            self._warmup - self._calls,
            0,
        )
        self.setup(state, warmup)

    def steps(self) -> list[Step]:
        known = [Step((self._matching,), "known", True)] * self._paired
        return known + [step for kernel in self.kernels for step in kernel.plan_steps()]


def check_kernels(kernels: Sequence[Kernel] | None) -> None:
    if kernels is not None and not (isinstance(kernels, Sequence) and all(isinstance(k, Kernel) for k in kernels)):
        raise TypeError("kernels must be a list such as [ps.kernels.Swaps(), ps.kernels.HMC()].")


def _for_the_rest(target: Target, updated: Sequence[str]) -> list[Kernel]:
    discrete, continuous = (
        [name for name, site in target.sites.items() if name not in updated and (site.discrete is None) == wanted]
        for wanted in (False, True)
    )
    return [*[DiscreteGibbs(discrete)] * bool(discrete), *[HMC(continuous, max_steps=32)] * bool(continuous)]
