"""The MCMC driver."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np
import pandas as pd
import torch
from torch import Generator, Tensor
from tqdm.auto import tqdm

from pyro_shuffle.infer import convergence
from pyro_shuffle.infer.chains import first_state
from pyro_shuffle.infer.density import Density, State
from pyro_shuffle.infer.draws import watched
from pyro_shuffle.infer.kernels.base import Info, Kernel
from pyro_shuffle.infer.kernels.sweep import Sweep, check_kernels
from pyro_shuffle.infer.matches import pair_counts
from pyro_shuffle.infer.plan import Estimate, Plan, back_end
from pyro_shuffle.infer.guards import require_counts, require_finite
from pyro_shuffle.infer.target import Target

_MAX_THIN = 8
_WANTED = 0.15  # effective draws for each draw kept
_KEPT_ENTRIES = 2_000_000  # of whole matchings, and of per-row sites
_COUNTED = 1000  # matchings, when groups are large


@dataclass(frozen=True, eq=False)
class MCMC:
    """Markov chain Monte Carlo, whose draws follow the exact posterior. All chains run in one batch.

    Args:
        draws: how many to keep from each chain. By default 1,000, or 250 for a network.
        warmup: sweeps of each chain that tune the kernels and are discarded. By default 400, or 150 for a network.
        chains: how many, each from a start of its own.
        kernels: `ps.kernels` to run in turn. Together they must update every site. By default they are chosen
            from the model's trace.
        thin: sweeps for each draw kept. By default up to 8, from the autocorrelation seen in warm-up, and 1 for
            a network.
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
        density = Density(target)
        state = first_state(density, self.chains, generator)
        sweep = Sweep(density, state, self.kernels)
        draws, warmup, thin = _default_length(target, sweep.is_fused)
        draws, warmup, thin = self.draws or draws, warmup if self.warmup is None else self.warmup, self.thin or thin
        sweep.setup(state, warmup)
        record = _Record(target, state, draws)
        doubts = []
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
                doubts.append(f"Sampling was interrupted: the result holds {record.count} of {draws} draws a chain.")

        plan = Plan(f"MCMC: {self.chains} chain(s) of {record.count} draws", sweep.steps())
        plan.notes = [f"{warmup} sweeps of warm-up, then {thin} for each draw", back_end(*density._compiled)]
        plan.notes += sweep.notes
        if target.modules:
            plan.notes.append("the parameters of the model's modules have Normal(0, 1) priors")
        return record.estimate(plan, doubts)


def _default_length(target: Target, fused: bool) -> tuple[int, int, int | None]:
    """Draws, warm-up and thinning, which is None where warm-up can choose it from the sites' autocorrelation."""
    if target.is_factor_model:  # each draw is large, so keep few
        return 250, 300, 3
    if target.is_network:
        return (700, 300, 1) if fused else (250, 150, 1)
    return 1000, 400, 1 if target.is_unlabelled else None


def _thinning(draws: Tensor) -> int:
    """Sweeps for each draw, so that the slowest coordinate of `draws` (chain, sweep, P) gives enough."""
    if not draws.shape[2]:
        return 1
    ess = convergence.rhat_and_ess(draws[..., :200].cpu().numpy())[1]
    slowest = np.nan_to_num(ess, nan=math.inf).min() / (draws.shape[0] * draws.shape[1])
    return int(np.clip(round(_WANTED / slowest), 1, _MAX_THIN))


class _Record:
    """What is kept of the draws. Nothing here grows with draws times rows, beyond a fixed allowance."""

    def __init__(self, target: Target, state: State, draws: int) -> None:
        self._target, self.count = target, 0
        chains, rows = state.matching.shape
        self.shared = target.indices(target.for_new_rows().sites)
        # Per-row values, whether sampled or derived, are kept only while they are small.
        values = target.run(state.point[0]).values
        self._whole = chains * draws * sum(values[name].numel() for name in target.per_row) <= _KEPT_ENTRIES
        self._points = state.point.new_empty(chains, draws, state.point.shape[1] if self._whole else len(self.shared))
        self._stride = -(-draws // max(_KEPT_ENTRIES // (chains * (rows + state.point.shape[1])), 4))
        self._states: list[State] = []
        self._infos: list[Info] = []
        self._counts = pair_counts(target.data._groups)
        self._count_stride = 1 if self._counts.is_cheap else -(-draws * chains // _COUNTED)

    def add(self, state: State, info: Info) -> None:
        self._points[:, self.count] = state.point if self._whole else state.point[:, self.shared]
        if self.count % self._stride == 0:
            self._states.append(state)
        if self.count % self._count_stride == 0:
            self._counts.add(state.matching)
        self._infos.append(info)
        self.count += 1

    def estimate(self, plan: Plan, doubts: list[str]) -> Estimate:
        target, points = self._target, self._points[:, : self.count]
        require_finite("during sampling", points)
        shared = points[..., self.shared] if self._whole else points
        infos = self._infos[: self.count]
        columns = {key: torch.stack([info[key] for info in infos], 1).flatten().cpu().numpy() for key in infos[0]}
        index = pd.MultiIndex.from_product(map(range, points.shape[:2]), names=["chain", "draw"])
        history = pd.DataFrame(columns, index=index)
        if "divergent" in history and (divergences := int(history["divergent"].sum())):
            doubts.append(
                f"{divergences} of {len(history)} draws met a divergent trajectory, so the chains may miss part of "
                "the posterior. Pass kernels with a higher HMC(target_accept=...), or reparametrise the model."
            )
        doubts += convergence.doubts(*watched(target, shared))
        if not self._whole:
            names = ", ".join([*target.per_row, *target.over_rows])
            plan.notes.append(f"posterior leaves out {names}: a value for each row at each draw is too much to keep")
        states = State(*(torch.cat(parts) for parts in zip(*self._states, strict=True)))
        return Estimate(points, shared.flatten(0, 1), states, plan, history, doubts, self._counts.pairs(), self._whole)
