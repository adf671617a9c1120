"""Whole sweeps of the built-in linking model, which do not run the model. They serve on a CPU."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Generator, Tensor

from pyro_shuffle.data import Data
from pyro_shuffle.distributions.mismatch import of_true_pairs
from pyro_shuffle.distributions.ranked import Levels, RankedOutputs
from pyro_shuffle.distributions.ranked_survival import RankedSurvival
from pyro_shuffle.infer.kernel import Info, Kernel
from pyro_shuffle.infer.mcmc.kernels.base import checking
from pyro_shuffle.infer.mcmc.kernels.linking_reader import (
    CensoredReader,
    Reader,
    Unsuited,
    read_effects,
    read_inputs,
    read_outputs,
)
from pyro_shuffle.infer.mcmc.kernels.linking_singles import single_columns
from pyro_shuffle.infer.plan import Step
from pyro_shuffle.matching.starts import heeding_gaps
from pyro_shuffle.models.linking_design import Design, linking_design
from pyro_shuffle.models.primitive import matching_site
from pyro_shuffle.ops.exchange import host_seed
from pyro_shuffle.ops.groups import invert
from pyro_shuffle.ops.noise import normal
from pyro_shuffle.program.density import Density, State
from pyro_shuffle.program.fast_paths import disqualify, is_allowed
from pyro_shuffle.program.target import Run

_PATH = "the linking model's fused sweep"
_SWEEPS = 14  # in a call; more for few rows
_MOST_SWEEPS = 32
_SWEPT_ROWS = 16_800
_MANY_ROWS = 30_000  # from which a call makes half as many
_LOWEST = -300.0  # log-likelihood of a pair that is compared; the sampler's ratios underflow near -700


@dataclass
class FusedLinkingState:
    calls: int = 0


class FusedLinking(Kernel):
    """Runs `ops.linking`. It takes any prior on a scale or a share, and Normal priors on the other sites."""

    kernel_state: FusedLinkingState
    is_fused = True
    reader: Any  # a `Reader` and a `Sampler`, or their counterparts for two times
    sampler: Any

    def __init__(self, density: Density, point: Tensor) -> None:
        target = density.target
        super().__init__([*target.sites, matching_site(target.name)])
        self.density = density
        run = target.sample()[0].run(point)
        # `agrees` sees only the pairs of a few matchings, so it could miss a weight or a subclass that changes others.
        if not _is_built_in(of_true_pairs(run.fn)) or target.weighs_pairs or not target.rows.whole:
            raise Unsuited
        design = linking_design(Data.from_rows(target.rows))
        self._read(design, run)
        self._outputs = target.rows.groups.outputs.numpy()
        self._positions = invert(target.rows.groups.outputs).numpy()
        self.sweeps = min(max(_SWEPT_ROWS // len(target.rows), _SWEEPS), _MOST_SWEEPS)
        if len(target.rows) > _MANY_ROWS:
            self.sweeps //= 2
        elif target.rows.groups.largest > 1 and (design.is_binary or design.has_strangers):
            self.sweeps *= 2  # such outputs say less of their pairs, so the chains move more slowly

    def _read(self, design: Design, run: Run) -> None:
        """Set the reader and the sampler."""
        from pyro_shuffle.ops.linking import censored, sweep  # numba is slow to import

        target = self.density.target
        self._log_shares = np.zeros(len(target.rows))
        singles = single_columns(design, run)

        def sampler(reader: Reader, levels: Levels) -> sweep.Sampler:
            outputs, log_shares = read_outputs(target, design, levels)
            self._log_shares += log_shares
            inputs = read_inputs(target, design, reader.priors, singles)
            return sweep.Sampler(inputs, outputs, reader.priors, read_effects(design))

        if design.survival is None or design.survival.of_censoring is None:
            self.reader = Reader(target, design, run, singles=singles)
            self.sampler = sampler(self.reader, design.levels)
            self._rounds = sweep.ROUNDS
        else:
            self.reader = CensoredReader(target, design, run, singles)
            event = sampler(self.reader.event, design.levels)
            self.sampler = censored.CensoredSampler(event, sampler(self.reader.censoring, design.survival.of_censoring))
            self._rounds = censored.ROUNDS

    @classmethod
    def qualifying(cls, density: Density, state: State) -> FusedLinking | None:
        """The kernel, if it describes the model."""
        if not (density.target.rows.x.is_cpu and is_allowed(_PATH)):
            return None
        try:
            kernel = cls(density, state.point[0])
        except Unsuited:
            return None
        return kernel if kernel.agrees(state, state, 0) else None

    def setup(self, density: Density, state: State, warmup: int) -> None:
        super().setup(density, state, warmup)
        self.kernel_state = FusedLinkingState()

    def started(self, state: State, generator: Generator) -> State:
        """A start for each chain, drawn from what the groups' means say. Only the scales of `state` count.

        If those leave a sign open, the next chain is the mirror image, so that they do not agree on it by chance.
        A chain that the gaps between outputs contradict starts from the matching that those tell.
        """
        random = np.random.default_rng(host_seed(generator))
        vectors, holders = self._unpack(state)
        centre = None
        for chain in range(len(vectors)):
            if centre is None:
                centre = self.sampler.start(self.reader.values(vectors[chain], holders[chain]), random)
                continue
            vectors[chain] = vectors[chain - 1]
            holders[chain] = holders[chain - 1]
            self.sampler.mirror(self.reader.values(vectors[chain], holders[chain]), centre, random)
            centre = None
        from_means = self._pack(vectors, holders).matching
        told = heeding_gaps(self.density.target.rows, from_means)
        first_vectors, holders = self._unpack(State(state.point, told))
        for chain in (told != from_means).any(1).nonzero()[:, 0].tolist():
            vectors[chain] = first_vectors[chain]
            self.sampler.start_from_matching(self.reader.values(vectors[chain], holders[chain]), random)
        return self._pack(vectors, holders)

    def __call__(self, state: State, generator: Generator) -> tuple[State, Info]:
        random = np.random.default_rng(host_seed(generator))
        vectors, holders = self._unpack(state)
        totals = np.zeros(len(vectors))
        right = np.zeros(holders.shape)
        for chain, vector in enumerate(vectors):
            values = self.reader.values(vector, holders[chain])
            self.sampler.run(values, self.sweeps, random)
            log_ratios, right[chain] = self.sampler.score(values)
            totals[chain] = log_ratios.sum()
        moved = self._pack(vectors, holders)

        calls = self.kernel_state.calls
        if checking(calls, self.warmup) and not self.agrees(state, moved, calls):
            disqualify(_PATH, "its density differed from the model's in part of the posterior")
        self.kernel_state.calls += 1
        info = Info(log_likelihood=torch.from_numpy(totals + self._log_shares.sum()))
        rows = self.density.target.rows
        if rows.groups.largest > 1:
            info["rematched"] = (moved.matching != state.matching).to(state.point.dtype).mean(1)
        if rows.mismatch is not None:
            info["right"] = torch.from_numpy(right).to(state.point.dtype)
        return moved, info

    def agrees(self, before: State, after: State, seed: int) -> bool:
        """Whether it scores each pair as the model does, and its log prior changes as the model's does.

        They are compared at one chain's two states, and out in the tails on either side.
        """
        chain = seed % len(after.point)
        noise = normal(after.point[chain], torch.Generator().manual_seed(seed))
        points = [before.point[chain], *(after.point[chain] + reach * noise for reach in (0.0, -0.1, 0.5))]
        states = State(torch.stack(points), torch.stack([before.matching[chain], *[after.matching[chain]] * 3]))
        tolerance = torch.finfo(after.point.dtype).eps ** 0.35
        gaps = []
        for point, matching, vector, holder in zip(*states, *self._unpack(states), strict=True):
            run = self.density.target.run(point)
            log_ratios = self.sampler.score(self.reader.values(vector, holder))[0]
            own = (log_ratios + self._log_shares[self._positions[matching.numpy()]]).clip(min=_LOWEST)
            if not np.allclose(own, run.pairs(matching).clamp(min=_LOWEST).numpy(), tolerance, tolerance):
                return False
            log_prior = float(self.density.log_prior(run))
            gaps.append((self.reader.log_prior(vector) - log_prior, 10 + abs(log_prior)))
        differences, sizes = np.array(gaps).T
        return bool((np.abs(differences - differences[0]) <= tolerance * (sizes + sizes[0])).all())

    def plan_steps(self) -> list[Step]:
        steps = [Step(self.sites[:-1], f"Gibbs, slice and Metropolis steps, fused, {self.sweeps} to a sweep", True)]
        if self.density.target.rows.groups.largest > 1:
            swaps = f"Metropolis swaps, {self._rounds} rounds after each of those, fused"
            steps.append(Step(self.sites[-1:], swaps, True))
        return steps

    def _unpack(self, state: State) -> tuple[np.ndarray, np.ndarray]:
        """Each chain's vector, and the input at each position."""
        holders = np.empty(state.matching.shape, np.int64)
        np.put_along_axis(holders, self._positions[state.matching.numpy()], np.arange(holders.shape[1]), 1)
        return self.reader.vectors(state.point), holders

    def _pack(self, vectors: np.ndarray, holders: np.ndarray) -> State:
        matchings = np.empty_like(holders)
        np.put_along_axis(matchings, holders, self._outputs, 1)
        return State(self.reader.points(vectors), torch.from_numpy(matchings))


def _is_built_in(fn: Any) -> bool:
    if type(fn) is RankedSurvival:
        return _is_built_in(fn.event) and (fn.censoring is None or _is_built_in(fn.censoring.fn))
    return type(fn) is RankedOutputs
