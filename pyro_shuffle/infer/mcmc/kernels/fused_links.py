"""Whole sweeps of the built-in linking model on a linker's candidate pairs, which do not run the model."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Generator

from pyro_shuffle.infer.engine import Lengths
from pyro_shuffle.infer.kernel import Info
from pyro_shuffle.infer.mcmc.kernels.base import checking
from pyro_shuffle.infer.mcmc.kernels.fused_linking import FusedLinking
from pyro_shuffle.infer.mcmc.kernels.links import LinkKernel, LinksState
from pyro_shuffle.infer.plan import Step
from pyro_shuffle.matching.links import as_ratios
from pyro_shuffle.matching.starts import likeliest_links
from pyro_shuffle.ops.exchange import host_seed
from pyro_shuffle.ops.groups import invert
from pyro_shuffle.program.density import Density, State
from pyro_shuffle.program.fast_paths import disqualify, is_allowed
from pyro_shuffle.program.links import log_ratios
from pyro_shuffle.program.target import Target

_PATH = "the linking model's fused sweep on candidate pairs"
_MOST_SWEEPS = 5  # in a call
_SWEPT_ROWS = 100_000  # in a call, from which it makes fewer
_MANY_ROWS = 300_000  # from which the chains are shorter
_COMPARED = 2000  # pairs


class FusedLinks(LinkKernel):
    """`FusedLinking` reads the priors and checks them. Its sampler then runs on the real inputs' true links."""

    kernel_state: LinksState
    is_fused = True
    whole_kernel: type[FusedLinking] = FusedLinking

    def __init__(self, density: Density, whole: FusedLinking) -> None:
        super().__init__(density, whole.density.target)
        target = density.target
        rows = target.rows
        self._whole = whole
        self._sampler = self._given_links(whole)
        self._size = len(rows) + len(self.candidates) // 10
        self._sweeps = min(max(_SWEPT_ROWS // self._size, 1), _MOST_SWEEPS)
        scores = target.run(target.first_point(0.0)).pairs
        self._log_background = float(scores.background(torch.arange(len(rows))).sum())

    def _given_links(self, whole: FusedLinking) -> Any:
        from pyro_shuffle.ops.linking.given_links import SamplerGivenLinks  # numba is slow to import

        rows = self.density.target.rows
        return SamplerGivenLinks(whole.sampler, invert(rows.groups.outputs).numpy(), rows.num_inputs)

    @classmethod
    def qualifying(cls, density: Density) -> FusedLinks | None:
        """The kernel, if it describes the model."""
        target = density.target
        rows = target.rows
        if not (any(site.linking for site in target.sites.values()) and is_allowed(_PATH)):
            return None
        plain = Target.unchecked(target.program, replace(rows, mismatch=None))
        state = State(plain.first_point(0.1)[None], likeliest_links(rows)[None])
        whole = cls.whole_kernel.qualifying(Density(plain), state)
        return None if whole is None else cls(density, whole)

    def lengths(self) -> Lengths:
        return Lengths(draws=100 if self._size < _MANY_ROWS else 50, warmup=20 if self._sweeps > 2 else 30, thin=1)

    def first_state(self, chains: int, generator: Generator) -> State:
        random = np.random.default_rng(host_seed(generator))
        state = self.starts(chains, np.ones(len(self.candidates), bool), random)
        vectors = self._whole.reader.vectors(state.point[:, self.others])
        for vector, matching in zip(vectors, state.matching.numpy(), strict=True):
            self._sampler.start(self._values(vector), matching, random)
        return State(state.point.index_copy(1, self.others, self._whole.reader.points(vectors)), state.matching)

    def __call__(self, state: State, generator: Generator) -> tuple[State, Info]:
        random = np.random.default_rng(host_seed(generator))
        candidates = self.candidates
        points = state.point.numpy().astype(float)
        vectors = self._whole.reader.vectors(state.point[:, self.others])
        totals = np.full(len(points), self._log_background)
        right = np.ones(state.matching.shape)
        found = []
        for chain, point in enumerate(points):
            values = self._values(vectors[chain])
            self._sampler.prepare(values)
            links = candidates.links(state.matching[chain].numpy())
            for _ in range(self._sweeps):
                links, true = self.move(point, links, partial(self._ratios, values), random)
                self._sampler.sweep(values, candidates.matching(true), random)
            calibration = self.calibration(point)
            likelihoods = calibration.likelihoods(self._ratios(values, links)).clip(min=1e-300)
            totals[chain] += np.log(likelihoods).sum()
            right[chain, candidates.inputs[links]] = 1 - calibration.rate / likelihoods
            found.append(links)
        point = torch.from_numpy(points).to(state.point.dtype)
        moved = State(point.index_copy(1, self.others, self._whole.reader.points(vectors)), self.matchings(found))

        calls = self.kernel_state.calls
        if checking(calls, self.warmup) and not self._agrees(state, moved, calls):
            disqualify(_PATH, "its density differed from the model's in part of the posterior")
        self.kernel_state.calls += 1
        changed = (moved.matching != state.matching)[:, : candidates.num_inputs]
        return moved, Info(
            log_likelihood=torch.from_numpy(totals),
            rematched=changed.to(point.dtype).mean(1),
            right=torch.from_numpy(right).to(point.dtype),
        )

    def _values(self, vector: np.ndarray) -> Any:
        return self._whole.reader.values(vector, self._sampler.holder)

    def _ratios(self, values: Any, pairs: np.ndarray) -> np.ndarray:
        return self._sampler.ratios(values, self.candidates.inputs[pairs], self.candidates.outputs[pairs])

    def _agrees(self, before: State, after: State, seed: int) -> bool:
        """Whether its prior changes as the model's does, and it gives some candidates the model's ratios."""
        first, second = (State(state.point[:, self.others], state.matching) for state in (before, after))
        if not self._whole.agrees(first, second, seed):
            return False
        point = after.point[seed % len(after.point)]
        values = self._values(self._whole.reader.vectors(point[None, self.others])[0])
        self._sampler.prepare(values)
        pairs = np.random.default_rng(seed).integers(len(self.candidates), size=_COMPARED)
        expected = as_ratios(log_ratios(self.density.target, point, pairs).double().numpy())
        tolerance = torch.finfo(point.dtype).eps ** 0.35
        return np.allclose(self._ratios(values, pairs), expected, tolerance, tolerance)

    def plan_steps(self) -> list[Step]:
        text = f"Gibbs, slice and Metropolis steps given the links, fused, {self._sweeps} to a sweep"
        return [Step(self._whole.sites[:-1], text, True), *super().plan_steps()]
