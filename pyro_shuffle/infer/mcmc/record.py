"""What MCMC keeps of its draws."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import cast

import pandas as pd
import torch
from torch import Tensor

from pyro_shuffle.errors import Finding
from pyro_shuffle.infer.engine import Engine
from pyro_shuffle.infer.estimate import Chains
from pyro_shuffle.infer.guards import require_finite
from pyro_shuffle.infer.kernel import Info
from pyro_shuffle.infer.plan import Plan
from pyro_shuffle.matching.counts import PairCounts, Tallies
from pyro_shuffle.matching.link_counts import LinkCounts
from pyro_shuffle.ops.groups import invert
from pyro_shuffle.ops.noise import normal
from pyro_shuffle.program.compiled import Compiled
from pyro_shuffle.program.density import State
from pyro_shuffle.program.isolation import side_stream
from pyro_shuffle.program.target import Target

_KEPT_ENTRIES = 2_000_000  # of whole matchings, and of per-row sites
_SUMS = 3
_COUNTED = 1000  # matchings, or more if that is cheap
_WAITING = 100_000  # entries of a fused sweep's matchings: their tallies are faster in a row, with warm caches


def divergences(history: pd.DataFrame) -> list[Finding]:
    if "divergent" not in history or not (count := int(history["divergent"].sum())):
        return []
    message = (
        f"{count} of {len(history)} draws met a divergent trajectory, so the chains may miss part of "
        "the posterior. Reparametrise the model, as by writing a hierarchical effect as its scale times a standard "
        "Normal, or pass kernels with HMC(target_accept=0.99) or NUTS(target_accept=0.99)."
    )
    return [Finding("divergences", message)]


def affordable_states(target: Target, chains: int) -> int:
    """How many whole states of each chain a fit keeps."""
    rows = len(target.rows)
    return max(_KEPT_ENTRIES // (chains * (rows + sum(target.sizes))), 4 if rows < 500_000 else 1)


@dataclass
class RecordState:
    """What has been kept of the first `count` draws."""

    points: Tensor  # (chains, draws, P), or of the shared sites alone
    sums: Tensor  # (chains, draws, _SUMS): random sums that follow the matching
    imputed: Tensor  # the sums over the draws of the missing cells' means
    pairs: Tallies
    count: int = 0
    infos: list[Info] = field(default_factory=list)
    derived: list[tuple[Tensor, ...]] = field(default_factory=list)
    whole_states: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # the point and matching of some draws
    # Draws that are not yet in `points`, `sums` and `pairs`: the number, point, matching and chances of true pairs.
    waiting: list[tuple[int, Tensor, Tensor, Tensor | None]] = field(default_factory=list)


class Record:
    """What is kept of the draws. Nothing here grows with draws times rows, beyond a fixed allowance."""

    def __init__(
        self,
        target: Target,
        engine: Engine,
        state: State,
        draws: int,
        fused: bool,
        chains: int | None = None,
        fewest_states: int = 0,
    ) -> None:
        """The allowances are for `chains`, if other ranks hold some of them."""
        own_chains, rows = state.matching.shape
        size = state.point.shape[1]
        chains = chains or own_chains
        self._is_fused = fused
        self.shared = target.shared_indices

        # Per-row values, whether sampled or derived, are kept only while they are small.
        sample, sampled = target.sample()
        values = sample.run(state.point[0]).values
        row_entries = sum(values[name].numel() for name in target.per_row) * rows / len(sampled)
        self._with_rows = chains * draws * row_entries <= _KEPT_ENTRIES
        # A value derived from per-row sites cannot be rebuilt once they are gone, so it is kept as it passes.
        self._derived = []
        if target.has_row_sites and not self._with_rows and not engine.keeps_few_states:
            self._derived = [name for name in values if name not in (*target.sites, *target.per_row)]
        self._target = replace(target, over_rows=tuple(dict.fromkeys([*target.over_rows, *self._derived])))

        self._between_states = math.ceil(draws / affordable_states(target, chains))
        if fewest_states:
            self._between_states = min(self._between_states, max(draws // fewest_states, 1))
        candidates = target.rows.candidates
        self._counts: PairCounts | LinkCounts = (
            PairCounts(target.rows.groups) if candidates is None else LinkCounts(candidates, state.point.device)
        )
        counted = max(_COUNTED, 4_000_000 // rows) if self._counts.is_dense else min(_COUNTED, max(10**8 // rows, 40))
        self._between_counts = math.ceil(draws * chains / counted)

        # Few whole states of a factor model are kept, so the means of its missing cells are summed as they pass.
        assert target.rows.y is not None
        self._missing = (target.rows.y.isnan().flatten() & engine.keeps_few_states).nonzero()[:, 0]

        # Random sums of the outputs as the inputs hold them show how the matching mixes. Ties do not move them.
        generator = side_stream(state.point.device)
        moments = target.rows.scaling.y
        y = ((target.rows.y.reshape(rows, -1) - moments.mean) / moments.sd).nan_to_num().to(target.rows.y.dtype)
        weights = normal(y, generator, y.shape[1])  # of the columns. Small ones would leave the sums to the jitter
        self._outputs = (y @ weights / weights.norm()).expand(own_chains, rows)
        self._directions = normal(y, generator, _SUMS, rows).T.contiguous()
        self._jitter = normal(y, generator, own_chains, draws, _SUMS)

        self._derive = Compiled(self._derived_values, (0,))
        self._impute = Compiled(self._missing_means, (0, 0))
        self._log_likelihood = Compiled(self._likelihood, (0, 0))
        self.state = RecordState(
            points=state.point.new_zeros(own_chains, draws, size if self._with_rows else len(self.shared)),
            sums=torch.zeros_like(self._jitter),
            imputed=state.point.new_zeros(len(self._missing)),
            pairs=self._counts.state,
        )

    def _derived_values(self, point: Tensor) -> tuple[Tensor, ...]:
        values = self._target.run(point).values
        return tuple(values[name] for name in self._derived)

    def _likelihood(self, point: Tensor, matching: Tensor) -> tuple[Tensor, ...]:
        """The log-likelihood; and if pairs may be false, the probability that each is not."""
        run = self._target.run(point)
        total = run.pairs.log_likelihood(matching).sum(dtype=torch.float64)
        return (total,) if run.rows.mismatch is None else (total, run.pairs.right(matching))

    def _missing_means(self, point: Tensor, matching: Tensor) -> tuple[Tensor]:
        return (self._target.run(point).fn.mean[invert(matching)].flatten()[self._missing],)

    def add(self, state: State, info: Info) -> None:
        kept = self.state
        point, matching = state
        if kept.count % self._between_states == 0:
            kept.whole_states.append((point, matching))
        info = info.copy()
        right = info.pop("right", None)
        if not (self._is_fused and "log_likelihood" in info):
            log_likelihood, *more = self._log_likelihood(point, matching)
            info = info | Info(log_likelihood=log_likelihood)
            right = more[0] if more else None
        if self._derived:
            kept.derived.append(self._derive(point))
        if self._missing.numel():
            kept.imputed += self._impute(point, matching)[0].mean(0)
        kept.waiting.append((kept.count, point, matching, right))
        kept.infos.append(info)
        kept.count += 1
        if not self._is_fused or len(kept.waiting) * matching.numel() >= _WAITING:
            self._tally()

    def _tally(self) -> None:
        kept = self.state
        for draw, point, matching, right in kept.waiting:
            kept.points[:, draw] = point if self._with_rows else point[:, self.shared]
            kept.sums[:, draw] = self._outputs.gather(1, matching) @ self._directions
            if draw % self._between_counts == 0:
                self._counts.add(matching, right)
        kept.waiting = []

    def estimate(self, plan: Plan, findings: list[Finding]) -> Chains:
        self._tally()
        kept = self.state
        target = self._target
        points = kept.points[:, : kept.count]
        require_finite("during sampling", points)
        shared = points[..., self.shared] if self._with_rows else points

        infos = cast(list[dict[str, Tensor]], kept.infos[: kept.count])
        statistics = {name: torch.stack([info[name] for info in infos], 1) for name in infos[0]}
        index = pd.MultiIndex.from_product(map(range, points.shape[:2]), names=["chain", "draw"])
        history = pd.DataFrame({name: value.flatten().cpu().numpy() for name, value in statistics.items()}, index=index)

        traces = {"the log-likelihood": statistics["log_likelihood"]}
        if target.rows.groups.largest > 1:  # noise the size of one swap, so that a few rare ones do not count
            sums = (kept.sums + self._jitter)[:, : kept.count].unbind(2)
            traces |= {f"the matching (by random sum {number})": value for number, value in enumerate(sums, 1)}
        by_name = zip(*kept.derived[: kept.count], strict=True)
        derived = {name: torch.stack(draws, 1) for name, draws in zip(self._derived, by_name, strict=True)}
        if not self._with_rows:
            names = ", ".join(name for name in (*target.per_row, *target.over_rows) if name not in self._derived)
            plan.notes.append(f"posterior leaves out {names}: a value for each row at each draw is too much to keep")
        return Chains(
            target=target,
            points=points,
            with_rows=self._with_rows,
            predictors=shared.flatten(0, 1),
            states=State(*(torch.cat(parts) for parts in zip(*kept.whole_states, strict=True))),
            plan=plan,
            history=history,
            findings=findings + divergences(history),
            pairs=self._counts.pairs(),
            imputed=kept.imputed / kept.count if len(self._missing) else None,
            traces=traces,
            derived=derived,
        )
