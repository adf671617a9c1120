"""The engine of a model with a network, whose weights the data do not identify."""

from __future__ import annotations

from collections.abc import Mapping

from torch import Generator, Tensor

from pyro_shuffle.engines.general import GeneralEngine
from pyro_shuffle.infer.engine import Lengths
from pyro_shuffle.infer.kernel import Kernel
from pyro_shuffle.infer.mcmc.choice import general_kernels
from pyro_shuffle.infer.mcmc.kernels.fused_network import NetworkSweep
from pyro_shuffle.infer.mcmc.starts import require_finite_start
from pyro_shuffle.infer.mode.ssem import SSEM, StochasticFit
from pyro_shuffle.infer.starts import first_points
from pyro_shuffle.matching.starts import group_mean_matchings
from pyro_shuffle.program.density import Density, State
from pyro_shuffle.program.target import Target

_START_STEPS = 800  # of SSEM, before the chains start
_BATCHES = 75  # in an epoch, above which Adam's step shrinks


class NetworkEngine(GeneralEngine):
    is_identified = False
    check_points = 20

    def first_state(self, density: Density, chains: int, generator: Generator, fused: bool = False) -> State:
        target = density.target
        if target.has_row_sites or any(site.discrete is not None for site in target.sites.values()):  # SSEM cannot
            matchings = group_mean_matchings(target.rows, chains, generator)
            state = State(*first_points(target, matchings, shrink_jitter=False))
        else:
            search = StochasticFit(SSEM(starts=chains), target, self, generator, _START_STEPS)
            search.train(progress=False)
            state = State(search.state.points, search.state.tables[:, 0])
        require_finite_start(density, state)
        return state

    def kernels(self, density: Density, state: State) -> list[Kernel]:
        kernel = NetworkSweep.qualifying(density, state)
        return general_kernels(density, state, identified=False) if kernel is None else [kernel]

    def lengths(self, target: Target, fused: bool, quick: bool) -> Lengths:
        return Lengths(draws=500, warmup=200, thin=1) if fused else Lengths(draws=250, warmup=150, thin=1)

    def search_starts(self, target: Target) -> int:
        return min(max(4000 // sum(target.sizes), 1), 8)

    def step_share(self, batches: int) -> float:
        return (_BATCHES / batches) ** 0.5

    def watched(self, target: Target, values: Mapping[str, Tensor], generator: Generator) -> dict[str, Tensor]:
        # The weights' own scales are as free as the weights are.
        scales = {
            "gain",
            *(name.replace("weight_", "variance_") for name, site in target.sites.items() if site.network),
        }
        watched = super().watched(target, values, generator)
        return {name: value for name, value in watched.items() if name not in scales or not target.has_built_in_network}

    def hidden(self, target: Target) -> set[str]:
        # The linear part trades off against the units, and the warp only feeds them.
        beside = {"coef", "intercept", "warp"} if target.has_built_in_network else set()
        return super().hidden(target) | beside
