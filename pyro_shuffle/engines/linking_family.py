"""The engine of the linking model for categories, trials and zeros, which has no fused sweep."""

from __future__ import annotations

from torch import Generator

from pyro_shuffle.engines.linking import LinkingEngine
from pyro_shuffle.infer.engine import Lengths
from pyro_shuffle.infer.kernel import Kernel
from pyro_shuffle.infer.mcmc.kernels.hmc import HMC
from pyro_shuffle.infer.mcmc.kernels.matchings import ExactMatchings, Swaps
from pyro_shuffle.infer.mcmc.starts import require_finite_start
from pyro_shuffle.infer.starts import first_points
from pyro_shuffle.matching import limits
from pyro_shuffle.matching.starts import group_mean_matchings
from pyro_shuffle.program.density import Density, State
from pyro_shuffle.program.target import Target

_MOST_STEPS = 16


class FamilyLinkingEngine(LinkingEngine):
    def first_state(self, density: Density, chains: int, generator: Generator, fused: bool = False) -> State:
        target = density.target
        state = State(*first_points(target, group_mean_matchings(target.rows, chains, generator)))
        require_finite_start(density, state)
        return state

    def kernels(self, density: Density, state: State, fused: bool = True) -> list[Kernel]:
        kernels: list[Kernel] = [HMC(max_steps=_MOST_STEPS, target_accept=0.9)]
        largest = density.target.rows.groups.largest
        if largest > 1:
            kernels.append(ExactMatchings() if largest <= limits.IN_SWEEPS else Swaps())
        return kernels

    def lengths(self, target: Target, fused: bool, quick: bool) -> Lengths:
        return Lengths(draws=300, warmup=150, thin=1)
