"""One rank's chains: their warm-up, and their draws."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Generator, Tensor

from pyro_shuffle.infer.engine import Job
from pyro_shuffle.infer.guards import require_memory
from pyro_shuffle.infer.kernel import Kernel, declares_state, merged
from pyro_shuffle.infer.mcmc import convergence
from pyro_shuffle.infer.mcmc.candidates import link_kernel
from pyro_shuffle.infer.mcmc.init import Init
from pyro_shuffle.infer.mcmc.kernels.links import LinkKernel
from pyro_shuffle.infer.mcmc.noiseless import is_noise_due, require_noise
from pyro_shuffle.infer.mcmc.record import Record, RecordState
from pyro_shuffle.infer.mcmc.starts import chain_starts
from pyro_shuffle.infer.mcmc.sweep import Sweep
from pyro_shuffle.program.density import Density, State

_MAX_THIN = 8
_WANTED = 0.15  # effective draws for each draw kept
POOLED_DRAWS = 1000  # of each chain of a fit in two stages, by default
_FEWEST_SWEEPS = 50  # from which the thinning is chosen
_JUDGED = 500  # entries of a site
_ENTRIES_EACH = 50  # for each that is passed over, since the least of many noisy sample sizes is far too low


@dataclass
class SamplerState:
    """All that passes from one step to the next, but for the attributes of a user's own kernels."""

    chains: State
    generator: Generator
    kernels: list[Any]  # the `kernel_state` of each kernel that declares one
    record: RecordState
    thin: int | None  # None until warm-up has chosen it
    late_warmup: list[Tensor] = field(default_factory=list)  # the shared sites in its second half, for that choice


def _kept_draws(asked: int | None, usual: int, job: Job) -> int:
    """If two stages are `asked` for twice their default, the linking model's chains run for twice their own."""
    if asked is None or not job.pairings:
        return asked or usual
    return max(min(asked, usual), usual * asked // POOLED_DRAWS)


class Sampler:
    """The arguments are those of `MCMC`. The engine chooses the ones that are None."""

    def __init__(
        self,
        job: Job,
        chains: int,
        draws: int | None,
        warmup: int | None,
        thin: int | None,
        kernels: Sequence[Kernel] | None,
        init: Init | None = None,
    ) -> None:
        target = job.target
        engine = job.engine
        self._ranks = ranks = job.loop.ranks
        require_memory(target, chains, _kept_draws(draws, engine.lengths(target, fused=True, quick=True).draws, job))
        self.density = Density(target)
        links = None if target.rows.candidates is None else link_kernel(self.density, engine, kernels, init)
        if links is None:
            start, self.search = chain_starts(engine, self.density, chains, job.generator, kernels is None, init)
        else:
            start = links.first_state(chains, job.generator)
            self.search = links.search
        own = slice(min(ranks.rank, chains - 1), None, ranks.size)  # a spare rank runs a chain that is not used
        start = State(start.point[own].contiguous(), start.matching[own].contiguous())

        if links is None:
            self.sweep = Sweep(self.density, engine, start, kernels, self.search.modes)
        else:
            self.sweep = Sweep(self.density, engine, start, [links])
        usual = engine.lengths(target, self.sweep.is_fused, self.sweep.is_quick) if links is None else links.lengths()
        usual = ranks.gather(usual)[0]
        self.draws = _kept_draws(draws, usual.draws, job)
        self.warmup = usual.warmup if warmup is None else warmup
        self.sweep.setup(start, self.warmup)
        self.record = Record(target, engine, start, self.draws, self.sweep.is_fused, chains, job.pairings)

        every = [*self.sweep.kernels]
        every += [part for kernel in self.sweep.kernels if isinstance(kernel, LinkKernel) for part in kernel.parts]
        self.undeclared = [kernel for kernel in every if not declares_state(kernel)]
        self.state = SamplerState(
            chains=start,
            generator=ranks.stream(job.generator),
            kernels=[kernel.kernel_state for kernel in every if declares_state(kernel)],
            record=self.record.state,
            thin=thin or usual.thin,
        )

    def advance(self, step: int) -> None:
        """A sweep of warm-up, or a draw."""
        state = self.state
        if is_noise_due(step):
            require_noise(self.density, state.chains, self.sweep.is_fused)
        if step < self.warmup:
            state.chains = self.sweep(state.chains, state.generator)[0]
            if state.thin is None and step >= self.warmup // 2:
                state.late_warmup.append(state.chains.point[:, self.record.shared])
            return
        if state.thin is None:
            state.thin = self._thinning(state.late_warmup)
            state.late_warmup = []
        state.chains, info = self.sweep(state.chains, state.generator)
        for _ in range(state.thin - 1):
            state.chains, latest = self.sweep(state.chains, state.generator)
            info = merged(info, latest)
        self.record.add(state.chains, info)

    def _thinning(self, sweeps: list[Tensor]) -> int:
        """Sweeps for each draw, so that the slowest site of `sweeps`, each (chains, P), gives enough."""
        if len(sweeps) < _FEWEST_SWEEPS or not len(self.record.shared):
            return 1
        draws = torch.cat(self._ranks.gather(torch.stack(sweeps, 1)))
        target = self.density.target
        least = math.inf
        for name in target.sites:
            own = draws[..., torch.isin(self.record.shared, target.indices([name]))][..., :_JUDGED]
            ess = np.sort(np.nan_to_num(convergence.rhat_and_ess(own.cpu().numpy())[1], nan=math.inf))
            least = ess[len(ess) // _ENTRIES_EACH :].min(initial=least)
        slowest = least / (draws.shape[0] * draws.shape[1])
        return int(np.clip(round(_WANTED / slowest), 1, _MAX_THIN))
