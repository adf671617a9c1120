"""A full sweep: the choice of kernels, and the check that they leave no site behind."""

from __future__ import annotations

import copy
from collections.abc import Sequence

from torch import Generator

from pyro_shuffle.errors import FitError
from pyro_shuffle.infer.mcmc.kernels.base import Disqualified, Info, Kernel
from pyro_shuffle.infer.mcmc.kernels.buffet import Buffet, buffets
from pyro_shuffle.infer.mcmc.kernels.carried import CarriedSwaps, latent_site
from pyro_shuffle.infer.mcmc.kernels.conjugate import Conjugate, conjugate_blocks
from pyro_shuffle.infer.mcmc.kernels.discrete import DiscreteGibbs, enumerable
from pyro_shuffle.infer.mcmc.kernels.fused_linear import FusedLinear
from pyro_shuffle.infer.mcmc.kernels.fused_network import FusedNetwork
from pyro_shuffle.infer.mcmc.kernels.hmc import HMC
from pyro_shuffle.infer.mcmc.kernels.jumps import Jumps
from pyro_shuffle.infer.mcmc.kernels.matchings import ExactMatchings, Swaps
from pyro_shuffle.infer.mcmc.kernels.summed import SummedHMC
from pyro_shuffle.infer.plan import Step
from pyro_shuffle.matching.families import FamilySwaps
from pyro_shuffle.matching.starts import well_grouped
from pyro_shuffle.models.primitive import matching_site
from pyro_shuffle.ncfr.kernel import Factors
from pyro_shuffle.program.density import Density, State
from pyro_shuffle.program.target import Target

_EXACT_UP_TO = 5  # beyond this, swaps give more for their cost


class Sweep:
    """Runs `kernels` in turn, or the ones that suit the model. Call `setup` first."""

    def __init__(self, density: Density, state: State, kernels: Sequence[Kernel] | None) -> None:
        self._density, self._calls = density, 0
        self._matching = matching_site(density._target.name)
        self._paired = density._target.data._groups.largest == 1
        self._chosen = kernels is None
        self.notes: list[str] = []
        if kernels is not None:
            self.kernels = [copy.copy(kernel) for kernel in kernels]
        elif density._target.is_factor_model:
            self.kernels = [Factors()]
        elif fused := FusedLinear.qualifying(density, state) or FusedNetwork.qualifying(density, state):
            self.kernels = [*_jumps(density._target), fused]
        else:
            self.kernels = general_kernels(density, state)

    @property
    def is_fused(self) -> bool:
        return any(isinstance(kernel, FusedLinear) for kernel in self.kernels)

    @property
    def is_quick(self) -> bool:
        """Whether it needs little warm-up: it sums the matching out, or has nothing to tune and many small groups."""
        data = self._density._target.data
        small = data._groups.largest <= 16 and well_grouped(data)
        return any(isinstance(kernel, SummedHMC) or (type(kernel) is FusedLinear and small) for kernel in self.kernels)

    def setup(self, state: State, warmup: int) -> None:
        density, self._warmup = self._density, warmup
        for kernel in self.kernels:
            kernel.density, kernel.warmup = density, warmup
            kernel.setup(density, state, warmup)
            if self._chosen and isinstance(kernel, Factors):  # only now is it known which sites it leaves
                self.kernels += _for_the_rest(density._target, kernel.sites)
        density.indices([name for kernel in self.kernels for name in kernel.sites if name != self._matching])
        updated = {name for kernel in self.kernels if not isinstance(kernel, Jumps) for name in kernel.sites}
        if left := [n for n in (*density._target.sites, *[self._matching] * (not self._paired)) if n not in updated]:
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
        self.kernels, warmup, self._calls = general_kernels(self._density, state), self._warmup - self._calls, 0
        self.setup(state, warmup)

    def steps(self) -> list[Step]:
        known = [Step((self._matching,), "known", True)] * self._paired
        return known + [step for kernel in self.kernels for step in kernel._steps()]


def check_kernels(kernels: Sequence[Kernel] | None) -> None:
    if kernels is not None and not (isinstance(kernels, Sequence) and all(isinstance(k, Kernel) for k in kernels)):
        raise TypeError("kernels must be a list such as [ps.kernels.Swaps(), ps.kernels.HMC()].")


def _for_the_rest(target: Target, updated: Sequence[str]) -> list[Kernel]:
    discrete, continuous = (
        [name for name, site in target.sites.items() if name not in updated and (site.discrete is None) == wanted]
        for wanted in (False, True)
    )
    return [*[DiscreteGibbs(discrete)] * bool(discrete), *[HMC(continuous, max_steps=32)] * bool(continuous)]


def _jumps(target: Target) -> list[Kernel]:
    continuous = [name for name, site in target.sites.items() if site.discrete is None]
    if target.data._groups.largest == 1 or not continuous or target.is_network or well_grouped(target.data):
        return []
    return [Jumps([name for name in continuous if name not in target.per_row])]


def general_kernels(density: Density, state: State) -> list[Kernel]:
    target = density._target
    data, largest = target.data, target.data._groups.largest
    continuous = [name for name, site in target.sites.items() if site.discrete is None]
    kernels: list[Kernel] = []
    if buffets(target):
        kernels.append(Buffet())
    if enumerable(target):
        kernels.append(DiscreteGibbs())
    # A network's linear terms stay with its weights, which they trade off against.
    offered = [name for name in continuous if target.sites[name].positive or not target.is_network]
    blocks = conjugate_blocks(density, state, offered)
    rest = [name for name in continuous if all(name not in block.sites for block in blocks)]
    if rest and SummedHMC.suits(target):
        return [SummedHMC()]
    # Coupled sites mix better when HMC moves them together, and with many rows that costs no more than moving one.
    if not target.is_network and (len(rest) > 1 or (rest and len(data) >= 100 * max(sum(target.sizes), 5))):
        blocks, rest = [], continuous
    if blocks:
        conjugate = Conjugate([name for name in continuous if name not in rest])
        conjugate._found = blocks
        kernels.append(conjugate)
    if rest:
        kernels.append(HMC(rest))
    if largest > 1:
        kernels += _jumps(target)
        exact = largest <= _EXACT_UP_TO and data._x.is_cpu and FamilySwaps.qualifying(target, state.point[0]) is None
        kernels.append(ExactMatchings() if exact else Swaps())
        if target.has_row_sites and latent_site(target.run(state.point[0])):
            kernels.append(CarriedSwaps())
    return kernels
