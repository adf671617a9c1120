"""What MCMC keeps of its draws."""

from __future__ import annotations

import pandas as pd
import torch
from torch import Tensor

from pyro_shuffle.infer.compiled import Compiled
from pyro_shuffle.infer.density import State
from pyro_shuffle.infer.guards import require_finite
from pyro_shuffle.infer.kernels.base import Info
from pyro_shuffle.infer.matches import pair_counts
from pyro_shuffle.infer.plan import Estimate, Plan
from pyro_shuffle.infer.target import Target
from pyro_shuffle.ops.groups import invert

_KEPT_ENTRIES = 2_000_000  # of whole matchings, and of per-row sites
_COUNTED = 1000  # matchings, when groups are large


class Record:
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
        # Few whole states of a factor model are kept, so the means of its missing cells are summed as they pass.
        assert target.data._y is not None
        self._missing = target.data._y.isnan().flatten().nonzero()[:, 0] if target.is_factor_model else []
        self._impute, self._imputed = Compiled(self._missing_means, (0, 0)), state.point.new_zeros(len(self._missing))

    def _missing_means(self, point: Tensor, matching: Tensor) -> tuple[Tensor]:
        return (self._target.run(point).fn.mean[invert(matching)].flatten()[self._missing],)

    def add(self, state: State, info: Info) -> None:
        self._points[:, self.count] = state.point if self._whole else state.point[:, self.shared]
        if self.count % self._stride == 0:
            self._states.append(state)
        if self.count % self._count_stride == 0:
            self._counts.add(state.matching)
        if len(self._missing):
            self._imputed += self._impute(*state)[0].mean(0)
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
        if not self._whole:
            names = ", ".join([*target.per_row, *target.over_rows])
            plan.notes.append(f"posterior leaves out {names}: a value for each row at each draw is too much to keep")
        states = State(*(torch.cat(parts) for parts in zip(*self._states, strict=True)))
        found = self._counts.pairs(), self._whole, self._imputed / self.count if len(self._missing) else None
        return Estimate(points, shared.flatten(0, 1), states, plan, history, doubts, *found)
