"""The sweep of any model on a linker's candidate pairs: the links, and then the model's own kernels given them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Generator, Tensor

from pyro_shuffle.infer.engine import Engine, Lengths
from pyro_shuffle.infer.kernel import Info, Kernel
from pyro_shuffle.infer.mcmc.init import Init
from pyro_shuffle.infer.mcmc.kernels.fused_completion import FusedCompletionLinks
from pyro_shuffle.infer.mcmc.kernels.fused_links import FusedLinks
from pyro_shuffle.infer.mcmc.kernels.links import LinkKernel, LinksState
from pyro_shuffle.infer.mcmc.starts import chain_starts
from pyro_shuffle.infer.mcmc.sweep import Sweep
from pyro_shuffle.infer.plan import Step
from pyro_shuffle.matching.links import as_ratios
from pyro_shuffle.models.completion import is_completion_model
from pyro_shuffle.ops.exchange import host_seed
from pyro_shuffle.program.density import Density, State
from pyro_shuffle.program.links import GivenLinks, GivenMatching, log_ratios

_SCORED_TOGETHER = 20_000  # pairs, up to which one compiled call scores them all for every chain
_MANY_ROWS = 30_000  # from which the chains are shorter


def link_kernel(
    density: Density, engine: Engine, kernels: Sequence[Kernel] | None, init: Init | None = None
) -> LinkKernel:
    """`kernels`, or else the engine's, update the model's sites given the links."""
    kind = FusedCompletionLinks if is_completion_model(density.target.sites) else FusedLinks
    fused = kind.qualifying(density) if kernels is None else None
    return fused or LinksInTurn(density, engine, kernels, init)


class LinksInTurn(LinkKernel):
    """It sees the model only through `PairScores` and its trace."""

    kernel_state: LinksState

    def __init__(
        self, density: Density, engine: Engine, kernels: Sequence[Kernel] | None, init: Init | None = None
    ) -> None:
        target = density.target
        self._engine = engine
        self._kernels = kernels
        self._init = init
        self._kind = GivenMatching if is_completion_model(target.sites) else GivenLinks
        self._given = self._kind(target, target.rows, target.rows.groups.any_matching)
        super().__init__(density, self._given.target)
        self._every_pair = np.arange(len(self.candidates))
        self._score_all = density.compile(lambda point: (log_ratios(target, point, self._every_pair),), (0,))

    def lengths(self) -> Lengths:
        usual = self._engine.lengths(self._given.target, False, False)
        if len(self.density.target.rows) + len(self.candidates) // 10 > _MANY_ROWS:
            return Lengths(draws=min(usual.draws, 200), warmup=min(usual.warmup, 100), thin=1)
        return Lengths(draws=min(usual.draws, 500), warmup=min(usual.warmup, 200), thin=usual.thin)

    def first_state(self, chains: int, generator: Generator) -> State:
        target = self.density.target
        is_possible = log_ratios(target, target.first_point(0.0), self._every_pair) > -torch.inf
        state = self.starts(chains, is_possible.cpu().numpy(), np.random.default_rng(host_seed(generator)))
        self._given = self._kind(target, target.rows, state.matching[0])
        self._inner = Density(self._given.target)
        start, self.search = chain_starts(
            self._engine, self._inner, chains, generator, init=self._init, pairs_vary=True
        )
        return State(state.point.index_copy(1, self.others, start.point), state.matching)

    def setup(self, density: Density, state: State, warmup: int) -> None:
        super().setup(density, state, warmup)
        given = State(state.point[:, self.others], self._given.tables(state.matching))
        self._sweep = Sweep(self._inner, self._engine, given, self._kernels, self.search.modes)
        given_by_user = () if self._kernels is None else self._sweep.kernels
        for kernel in given_by_user:
            if own := [name for name in kernel.sites if name not in self._inner.target.sites and name in self.sites]:
                raise _not_for_kernels(kernel, own[0])
        self._sweep.setup(given, warmup)
        for kernel in given_by_user:
            if self.sites[-1] in kernel.sites:
                raise _not_for_kernels(kernel, self.sites[-1])
        density.compiled += self._inner.compiled

    @property
    def parts(self) -> list[Kernel]:
        return self._sweep.kernels

    def __call__(self, state: State, generator: Generator) -> tuple[State, Info]:
        random = np.random.default_rng(host_seed(generator))
        points = state.point.cpu().numpy().astype(float)
        if len(self.candidates) <= _SCORED_TOGETHER:
            scorers = [ratios.take for ratios in as_ratios(self._score_all(state.point)[0].double().cpu().numpy())]
        else:
            scorers = [partial(self._ratios, point) for point in state.point]
        links = map(self.candidates.links, state.matching.cpu().numpy())
        moves = [self.move(*chain, random) for chain in zip(points, links, scorers, strict=True)]
        self.kernel_state.calls += 1

        point = torch.as_tensor(points).to(state.point)
        tables = self._given.tables(self.matchings([moved.true for moved in moves]))
        given, info = self._sweep(State(point[:, self.others], tables), generator)
        info.pop("log_likelihood", None)
        matching = self.matchings([moved.links for moved in moves])
        info["rematched"] = (matching != state.matching)[:, : self.candidates.num_inputs].to(point.dtype).mean(1)
        return State(point.index_copy(1, self.others, given.point), matching), info

    def _ratios(self, point: Tensor, pairs: np.ndarray) -> np.ndarray:
        return as_ratios(log_ratios(self.density.target, point, pairs).double().cpu().numpy())

    def plan_steps(self) -> list[Step]:
        return [*(step for step in self._sweep.steps() if step.sites != self.sites[-1:]), *super().plan_steps()]


def _not_for_kernels(kernel: Kernel, site: str) -> ValueError:
    return ValueError(
        f"kernels has {type(kernel).__name__} for {site!r}, but with a linker's pairs that site has an update of its "
        "own. Leave it out: the kernels fit the model given the links."
    )
