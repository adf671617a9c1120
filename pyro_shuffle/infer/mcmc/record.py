"""What MCMC keeps of its draws."""

from __future__ import annotations

from dataclasses import replace

import pandas as pd
import torch
from torch import Tensor

from pyro_shuffle.errors import Finding
from pyro_shuffle.infer.engine import Engine
from pyro_shuffle.infer.estimate import Chains
from pyro_shuffle.infer.guards import require_finite
from pyro_shuffle.infer.kernel import Info
from pyro_shuffle.infer.plan import Plan
from pyro_shuffle.matching.counts import PairCounts
from pyro_shuffle.ops.groups import invert
from pyro_shuffle.ops.noise import normal
from pyro_shuffle.program.compiled import Compiled
from pyro_shuffle.program.density import State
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
        "the posterior. Pass kernels with a higher HMC(target_accept=...), or reparametrise the model."
    )
    return [Finding("divergences", message)]


class Record:
    """What is kept of the draws. Nothing here grows with draws times rows, beyond a fixed allowance."""

    def __init__(
        self, target: Target, engine: Engine, state: State, draws: int, fused: bool, chains: int | None = None
    ) -> None:
        """The allowances are for `chains`, if other ranks hold some of them."""
        self._target, self.count, self._trusts = target, 0, fused  # a fused sweep gives the log-likelihood
        (own, rows), chains = state.matching.shape, chains or len(state.point)
        self.shared = target.shared_indices
        # Per-row values, whether sampled or derived, are kept only while they are small.
        values = target.sample()[0].run(state.point[0]).values
        scale = rows / len(target.sample()[1])
        self._whole = chains * draws * sum(values[name].numel() for name in target.per_row) * scale <= _KEPT_ENTRIES
        # A value derived from per-row sites cannot be rebuilt once they are gone, so it is kept as it passes.
        lost = not (self._whole or engine.keeps_few_states) and target.has_row_sites
        self._derived = [name for name in values if lost and name not in (*target.sites, *target.per_row)]
        self._derive, self._values = Compiled(self._derived_values, (0,)), list[tuple[Tensor, ...]]()
        self._target = replace(target, over_rows=tuple(dict.fromkeys([*target.over_rows, *self._derived])))
        self._points = state.point.new_zeros(own, draws, state.point.shape[1] if self._whole else len(self.shared))
        self._stride = -(
            -draws // max(_KEPT_ENTRIES // (chains * (rows + state.point.shape[1])), 4 if rows < 500_000 else 1)
        )
        self._states: list[State] = []
        self._infos: list[Info] = []
        self._counts = PairCounts(target.rows.groups)
        counted = max(_COUNTED, 4_000_000 // rows) if self._counts.is_dense else min(_COUNTED, max(10**8 // rows, 40))
        self._count_stride = -(-draws * chains // counted)
        # Few whole states of a factor model are kept, so the means of its missing cells are summed as they pass.
        assert target.rows.y is not None
        self._missing = (target.rows.y.isnan().flatten() & engine.keeps_few_states).nonzero()[:, 0]
        self._impute, self._imputed = Compiled(self._missing_means, (0, 0)), state.point.new_zeros(len(self._missing))

        # Random sums of the outputs as the inputs hold them show how the matching mixes. Ties do not move them.
        generator, y = torch.Generator(state.point.device).manual_seed(0), target.rows.y.reshape(rows, -1)
        y = ((y - target.rows.scaling.y.mean) / target.rows.scaling.y.sd).nan_to_num().to(y.dtype)
        self._outputs = (y @ normal(y, generator, y.shape[1]) / y.shape[1] ** 0.5).expand(own, rows)
        self._directions = normal(y, generator, _SUMS, rows).T.contiguous()
        self._jitter = normal(y, generator, own, draws, _SUMS)
        self._sums, self._log_likelihood = torch.zeros_like(self._jitter), Compiled(self._likelihood, (0, 0))
        self._waiting: list[tuple[int, State, list[Tensor]]] = []

    def _derived_values(self, point: Tensor) -> tuple[Tensor, ...]:
        values = self._target.run(point).values
        return tuple(values[name] for name in self._derived)

    def _likelihood(self, point: Tensor, matching: Tensor) -> tuple[Tensor, ...]:
        """The log-likelihood; and if pairs may be false, the probability that each is not."""
        run = self._target.run(point)
        total = run.pairs(matching).sum(dtype=torch.float64)
        return (total,) if run.rows.mismatch is None else (total, run.right(matching))

    def _missing_means(self, point: Tensor, matching: Tensor) -> tuple[Tensor]:
        return (self._target.run(point).fn.mean[invert(matching)].flatten()[self._missing],)

    def add(self, state: State, info: Info) -> None:
        if self.count % self._stride == 0:
            self._states.append(state)
        known = self._trusts and "log_likelihood" in info
        log_likelihood, *right = [info["log_likelihood"]] if known else self._log_likelihood(*state)
        if self._derived:
            self._values.append(self._derive(state.point))
        if self._missing.numel():
            self._imputed += self._impute(*state)[0].mean(0)
        self._waiting.append((self.count, state, right))
        self._infos.append(info | {"log_likelihood": log_likelihood})
        self.count += 1
        if not self._trusts or len(self._waiting) * state.matching.numel() >= _WAITING:
            self._tally()

    def _tally(self) -> None:
        for draw, (point, matching), right in self._waiting:
            self._points[:, draw] = point if self._whole else point[:, self.shared]
            self._sums[:, draw] = self._outputs.gather(1, matching) @ self._directions
            if draw % self._count_stride == 0:
                self._counts.add(matching, *right)
        self._waiting = []

    def estimate(self, plan: Plan, findings: list[Finding]) -> Chains:
        self._tally()
        target, points = self._target, self._points[:, : self.count]
        require_finite("during sampling", points)
        shared = points[..., self.shared] if self._whole else points
        infos = self._infos[: self.count]
        columns = {key: torch.stack([info[key] for info in infos], 1).flatten().cpu().numpy() for key in infos[0]}
        index = pd.MultiIndex.from_product(map(range, points.shape[:2]), names=["chain", "draw"])
        history = pd.DataFrame(columns, index=index)
        findings += divergences(history)
        traces = {"the log-likelihood": torch.stack([info["log_likelihood"] for info in infos], 1)}
        if target.rows.groups.largest > 1:  # noise the size of one swap, so that a few rare ones do not count
            sums = (self._sums + self._jitter)[:, : self.count].unbind(2)
            traces |= {f"the matching (by random sum {number})": value for number, value in enumerate(sums, 1)}
        by_name = zip(*self._values[: self.count], strict=True)
        derived = {name: torch.stack(draws, 1) for name, draws in zip(self._derived, by_name, strict=True)}
        if not self._whole:
            names = ", ".join(name for name in (*target.per_row, *target.over_rows) if name not in self._derived)
            plan.notes.append(f"posterior leaves out {names}: a value for each row at each draw is too much to keep")
        states = State(*(torch.cat(parts) for parts in zip(*self._states, strict=True)))
        return Chains(
            target=target,
            points=points,
            with_rows=self._whole,
            predictors=shared.flatten(0, 1),
            states=states,
            plan=plan,
            history=history,
            findings=findings,
            pairs=self._counts.pairs(),
            imputed=self._imputed / self.count if len(self._missing) else None,
            traces=traces,
            derived=derived,
        )
