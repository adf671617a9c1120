"""The MCMC driver."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np
import torch
from torch import Generator, Tensor
from tqdm.auto import tqdm

from pyro_shuffle.errors import Finding
from pyro_shuffle.infer import convergence
from pyro_shuffle.infer.chains import first_state
from pyro_shuffle.infer.density import Density
from pyro_shuffle.infer.factors.finish import corrected, truncation
from pyro_shuffle.infer.guards import require_counts, require_memory
from pyro_shuffle.infer.kernels.base import Kernel
from pyro_shuffle.infer.kernels.sweep import Sweep, check_kernels
from pyro_shuffle.infer.plan import Estimate, Plan, back_end
from pyro_shuffle.infer.record import Record
from pyro_shuffle.infer.starts import well_grouped
from pyro_shuffle.infer.target import Target

_MAX_THIN = 8
_WANTED = 0.15  # effective draws for each draw kept


@dataclass(frozen=True, eq=False)
class MCMC:
    """Markov chain Monte Carlo, whose draws follow the exact posterior. All chains run in one batch.

    Args:
        draws: how many to keep from each chain. By default 1,000; for a network 500, or 250 if its sweep is
            not fused; for `NCFR` 250.
        warmup: sweeps of each chain that tune the kernels and are discarded. By default 400; for a network
            200, or 150 if its sweep is not fused; for `NCFR` 300; for a fused linear sweep on many small groups 150.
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

    def _fit(self, target: Target, generator: Generator, progress: bool) -> Estimate:
        require_memory(target, self.chains, self.draws or _default_length(target, True)[0])
        density = Density(target)
        state = first_state(density, self.chains, generator, fused=self.kernels is None)
        sweep = Sweep(density, state, self.kernels)
        draws, warmup, thin = _default_length(target, sweep.is_fused)
        draws, warmup, thin = self.draws or draws, warmup if self.warmup is None else self.warmup, self.thin or thin
        sweep.setup(state, warmup)
        record = Record(target, state, draws, sweep.is_fused)
        findings = []
        with tqdm(total=warmup + draws, desc="MCMC", unit=" draws", disable=not progress) as bar:
            late = []
            for index in range(warmup):
                state = sweep(state, generator)[0]
                if index >= warmup // 2 and thin is None:
                    late.append(state.point[:, record.shared])
                bar.update()
            thin = thin or (_thinning(torch.stack(late, 1)) if len(late) >= 50 else 1)
            try:
                for _ in range(draws):
                    divergent: Tensor | bool = False
                    for _ in range(thin):
                        state, info = sweep(state, generator)
                        divergent = divergent | info.get("divergent", False)
                    record.add(state, info | ({"divergent": divergent} if isinstance(divergent, Tensor) else {}))
                    bar.update()
            except KeyboardInterrupt:
                if not record.count:
                    raise
                message = f"Sampling was interrupted: the result holds {record.count} of {draws} draws a chain."
                findings.append(Finding("truncation", f"{message} They are valid, but fewer. Fit again for the rest."))

        plan = Plan(f"MCMC: {self.chains} chain(s) of {record.count} draws", sweep.steps())
        plan.notes = [f"{warmup} sweeps of warm-up, then {thin} for each draw", back_end(*density._compiled)]
        plan.notes += sweep.notes
        if target.modules:
            plan.notes.append("the parameters of the model's modules have Normal(0, 1) priors")
        estimate = corrected(target, record.estimate(plan, findings), generator)
        estimate.findings.extend(truncation(target, estimate))
        return estimate


def _default_length(target: Target, fused: bool) -> tuple[int, int, int | None]:
    """Draws, warm-up and thinning, which is None where warm-up can choose it from the sites' autocorrelation."""
    if target.is_factor_model:  # each draw is large, so keep few
        return 250, 300, 2
    if target.is_network:
        return (500, 200, 1) if fused else (250, 150, 1)
    if fused and target.data._groups.largest <= 16 and well_grouped(target.data):  # nothing to tune, and quick to mix
        return 1000, 150, None
    return 1000, 400, 1 if target.is_unlabelled else None


def _thinning(draws: Tensor) -> int:
    """Sweeps for each draw, so that the slowest coordinate of `draws` (chain, sweep, P) gives enough."""
    if not draws.shape[2]:
        return 1
    ess = convergence.rhat_and_ess(draws[..., :200].cpu().numpy())[1]
    slowest = np.nan_to_num(ess, nan=math.inf).min() / (draws.shape[0] * draws.shape[1])
    return int(np.clip(round(_WANTED / slowest), 1, _MAX_THIN))
