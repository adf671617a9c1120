"""The MCMC driver."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from pyro_shuffle.errors import Finding
from pyro_shuffle.infer.engine import Job
from pyro_shuffle.infer.estimate import Chains
from pyro_shuffle.infer.guards import require_counts, require_memory
from pyro_shuffle.infer.kernel import Kernel
from pyro_shuffle.infer.mcmc import convergence
from pyro_shuffle.infer.mcmc.joining import joined
from pyro_shuffle.infer.mcmc.record import Record
from pyro_shuffle.infer.mcmc.sweep import Sweep, check_kernels
from pyro_shuffle.infer.mcmc.truncation import truncation
from pyro_shuffle.infer.plan import Plan, back_end
from pyro_shuffle.program.density import Density, State

_MAX_THIN = 8
_BETWEEN_CONTACTS = 10  # steps, among several ranks
_WANTED = 0.15  # effective draws for each draw kept


@dataclass(frozen=True, eq=False)
class MCMC:
    """Markov chain Monte Carlo, whose draws follow the exact posterior. All chains run in one batch.

    Args:
        draws: how many to keep from each chain. By default 1,000; for a network 500, or 250 if its sweep is
            not fused; for `NCFR` 250.
        warmup: sweeps of each chain that tune the kernels and are discarded. By default 400; for a network
            200, or 150 if its sweep is not fused; for `NCFR` 300; for most small models of many small groups 200.
        chains: how many, each from a start of its own.
        kernels: `ps.kernels` to run in turn. Together they must update every site. By default they are chosen
            from the model's trace.
        thin: sweeps for each draw kept. By default up to 8, from the autocorrelation seen in warm-up, but 1 for
            a network or a buffet, and 2 for `NCFR`.
    """

    draws: int | None = None
    warmup: int | None = None
    chains: int = 4
    kernels: Sequence[Kernel] | None = None
    _: KW_ONLY
    thin: int | None = None

    def __post_init__(self) -> None:
        require_counts(draws=self.draws, warmup=self.warmup or None, chains=self.chains, thin=self.thin)
        check_kernels(self.kernels)

    def run(self, job: Job) -> Chains:
        """Called by `ps.fit`."""
        target = job.target
        loop = job.loop
        findings = []
        chains = _Sampler(self, job)
        total, record = chains.warmup + chains.draws, chains.record
        try:
            with (
                tqdm(total=total, desc="MCMC", unit=" draws", disable=not job.progress) as bar,
                loop.steps(chains, target, total, _BETWEEN_CONTACTS) as steps,
            ):
                for step in steps:
                    chains.advance(step)
                    bar.update(step + 1 - bar.n)
        except KeyboardInterrupt:
            if not record.count or loop.ranks.size > 1:
                raise
            message = f"Sampling was interrupted: the result holds {record.count} of {chains.draws} draws a chain."
            advice = "Repeat the call to resume from the checkpoint." if loop.checkpoint else "Fit again for the rest."
            findings.append(Finding("truncation", f"{message} They are valid, but fewer. {advice}"))

        plan = Plan(f"MCMC: {self.chains} chain(s) of {record.count} draws", chains.sweep.steps())
        plan.notes = [f"{chains.warmup} sweeps of warm-up, then {chains.thin} for each draw"]
        plan.notes += [back_end(*chains.density.compiled), *chains.sweep.notes]
        if target.modules:
            plan.notes.append("the parameters of the model's modules have Normal(0, 1) priors")
        estimate = record.estimate(plan, findings)
        if loop.ranks.size > 1:
            estimate = joined(estimate, loop.ranks, self.chains)
        estimate.findings.extend(truncation(target, estimate))
        return estimate


class _Sampler:
    """This rank's chains, with all that passes from one step to the next."""

    def __init__(self, settings: MCMC, job: Job) -> None:
        target = job.target
        engine = job.engine
        generator = job.generator
        ranks = job.loop.ranks
        count = settings.chains
        own = slice(min(ranks.rank, count - 1), None, ranks.size)  # a spare rank runs a chain that is not used
        require_memory(target, count, settings.draws or engine.lengths(target, fused=True, quick=True).draws)
        self.density = Density(target)
        state = engine.first_state(self.density, count, generator, fused=settings.kernels is None)
        self.state, self.generator = State(*(part[own].contiguous() for part in state)), ranks.stream(generator)
        self.sweep, self._ranks = Sweep(self.density, engine, self.state, settings.kernels), ranks
        draws, warmup, thin = ranks.gather(engine.lengths(target, self.sweep.is_fused, self.sweep.is_quick))[0]
        self.draws, self.thin = settings.draws or draws, settings.thin or thin
        self.warmup = warmup if settings.warmup is None else settings.warmup
        self.sweep.setup(self.state, self.warmup)
        self.record, self._late = (
            Record(target, engine, self.state, self.draws, self.sweep.is_fused, count),
            list[Tensor](),
        )

    def advance(self, step: int) -> None:
        """A sweep of warm-up, or a draw."""
        if step < self.warmup:
            self.state = self.sweep(self.state, self.generator)[0]
            if step >= self.warmup // 2 and self.thin is None:
                self._late.append(self.state.point[:, self.record.shared])
            return
        if self.thin is None:
            enough = len(self._late) >= 50
            self.thin = _thinning(torch.cat(self._ranks.gather(torch.stack(self._late, 1)))) if enough else 1
            self._late = []
        divergent: Tensor | bool = False
        for _ in range(self.thin):
            self.state, info = self.sweep(self.state, self.generator)
            divergent = divergent | info.get("divergent", False)
        self.record.add(self.state, info | ({"divergent": divergent} if isinstance(divergent, Tensor) else {}))


def _thinning(draws: Tensor) -> int:
    """Sweeps for each draw, so that the slowest coordinate of `draws` (chain, sweep, P) gives enough."""
    if not draws.shape[2]:
        return 1
    ess = convergence.rhat_and_ess(draws[..., :200].cpu().numpy())[1]
    slowest = np.nan_to_num(ess, nan=math.inf).min() / (draws.shape[0] * draws.shape[1])
    return int(np.clip(round(_WANTED / slowest), 1, _MAX_THIN))
