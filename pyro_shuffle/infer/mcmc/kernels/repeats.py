"""How many sweeps a compiled loop should make in one call, if the matching drags at the parameters."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

_FIRST_WINDOW = 12  # calls. Each later window is as long as all before it
_CHOICES = np.arange(1, 152, 2)  # odd, since two relaxed draws undo each other
_CALL = 80_000  # the work that goes with a call, in rows swept
_SWEEP = 200  # and with a sweep
_UNSEEN = 2.0  # standard errors, below which a correlation may be noise


@dataclass
class Repeats:
    """Warm-up sets `count` to give the most effective draws for the work."""

    count: int = 1
    window: list[Tensor] = field(default_factory=list)

    def observe(self, values: np.ndarray, rows: int, calls: int, warmup: int) -> None:
        """Take the `values` (chains, D) that a call of warm-up gave, of which this is number `calls` from 1."""
        self.window.append(torch.from_numpy(values))
        is_long = len(self.window) >= max(_FIRST_WINDOW, calls / 2) and 1.5 * calls <= warmup
        if is_long or (calls == warmup and len(self.window) >= _FIRST_WINDOW):
            overhead = 2 + _CALL / (len(values) * (rows + _SWEEP))
            self.count = self._best(torch.stack(self.window).numpy(), overhead, calls == warmup)
            self.window = []

    def _best(self, draws: np.ndarray, overhead: float, is_final: bool) -> int:
        """Draws with a correlation r count for (1 - r) / (1 + r) each, and r falls geometrically with the sweeps."""
        correlation = _slow_correlation(draws)
        if correlation * math.sqrt(draws[..., 0].size) < _UNSEEN and not is_final:
            return self.count // 4 * 2 + 1  # half as many may do, and the next window will tell
        decay = -math.log(min(max(correlation, 0.01), 0.9)) / self.count
        return int(_CHOICES[np.argmax(np.tanh(decay * _CHOICES / 2) / (_CHOICES + overhead))])


def _slow_correlation(draws: np.ndarray) -> float:
    """That between one of the `draws` (calls, chains, D) and the next, over the slowest quarter of the D."""
    variances = draws.var(0, ddof=1).mean(0)
    steps = np.square(np.diff(draws, axis=0)).mean((0, 1))
    is_moving = variances > 0
    correlations = np.sort(1 - steps[is_moving] / (2 * variances[is_moving]))
    return float(correlations[3 * len(correlations) // 4 :].mean()) if len(correlations) else 0.0
