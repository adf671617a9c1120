"""A full sweep: the choice of kernels, and the check that they leave no site behind."""

from __future__ import annotations

import copy
from collections.abc import Sequence

from torch import Generator

from pyro_shuffle.infer.density import Density, State
from pyro_shuffle.infer.kernels.base import Info, Kernel
from pyro_shuffle.infer.kernels.conjugate import Conjugate, conjugate_blocks
from pyro_shuffle.infer.kernels.discrete import DiscreteGibbs
from pyro_shuffle.infer.kernels.hmc import HMC
from pyro_shuffle.infer.kernels.jumps import Jumps
from pyro_shuffle.infer.kernels.matchings import ExactMatchings, Swaps
from pyro_shuffle.infer.plan import Step
from pyro_shuffle.infer.starts import well_grouped
from pyro_shuffle.models.primitive import matching_site

_EXACT_UP_TO = 5  # beyond this, swaps give more for their cost


class Sweep:
    """Runs `kernels` in turn, or the ones that suit the model."""

    def __init__(self, density: Density, state: State, kernels: Sequence[Kernel] | None, warmup: int) -> None:
        target = density._target
        self.kernels = default_kernels(density, state) if kernels is None else [copy.copy(k) for k in kernels]
        for kernel in self.kernels:
            kernel.density, kernel.warmup = density, warmup
            kernel.setup(density, state, warmup)
        self._matching = matching_site(target.run(state.point[0]).name)
        self._paired = target.data._groups.largest == 1
        density.indices([name for kernel in self.kernels for name in kernel.sites if name != self._matching])
        updated = {name for kernel in self.kernels if not isinstance(kernel, Jumps) for name in kernel.sites}
        if left := [n for n in (*target.sites, *[self._matching] * (not self._paired)) if n not in updated]:
            raise ValueError(
                f"No kernel updates {', '.join(map(repr, left))}. Add one for each to `kernels`: Swaps for the "
                "matching, HMC for continuous sites, DiscreteGibbs for discrete ones."
            )

    def __call__(self, state: State, generator: Generator) -> tuple[State, Info]:
        info: Info = {}
        for kernel in self.kernels:
            state, latest = kernel(state, generator)
            if "divergent" in latest and "divergent" in info:
                latest = latest | {"divergent": latest["divergent"] | info["divergent"]}
            info |= latest
        return state, info

    def steps(self) -> list[Step]:
        known = [Step((self._matching,), "known", True)] * self._paired
        return known + [step for kernel in self.kernels for step in kernel._steps()]


def check_kernels(kernels: Sequence[Kernel] | None) -> None:
    if kernels is not None and not (isinstance(kernels, Sequence) and all(isinstance(k, Kernel) for k in kernels)):
        raise TypeError("kernels must be a list such as [ps.kernels.Swaps(), ps.kernels.HMC()].")


def default_kernels(density: Density, state: State) -> list[Kernel]:
    target = density._target
    data, largest = target.data, target.data._groups.largest
    continuous = [name for name, site in target.sites.items() if site.discrete is None]
    kernels: list[Kernel] = []
    if len(continuous) < len(target.sites):
        kernels.append(DiscreteGibbs())
    # A network's linear terms stay with its weights, which they trade off against.
    offered = [name for name in continuous if target.sites[name].positive or not target.is_network]
    blocks = conjugate_blocks(density, state, offered)
    rest = [name for name in continuous if all(name not in block.sites for block in blocks)]
    if not target.is_network and len(rest) > 1:  # coupled sites mix better when HMC moves them together
        blocks, rest = [], continuous
    if blocks:
        conjugate = Conjugate([name for name in continuous if name not in rest])
        conjugate._found = blocks
        kernels.append(conjugate)
    if rest:
        kernels.append(HMC(rest))
    if largest > 1:
        if continuous and not target.is_network and not well_grouped(data):
            kernels.append(Jumps([name for name in continuous if name not in target.per_row]))
        kernels.append(ExactMatchings() if largest <= _EXACT_UP_TO and not data._x.is_cuda else Swaps())
    return kernels
