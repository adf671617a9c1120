"""How many passes of the fused sweep make one sweep. Warm-up raises that number while the chains disagree."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
from torch import Tensor

from pyro_shuffle.infer.mcmc.convergence import rhat_and_ess
from pyro_shuffle.ncfr.parameters import Parameters
from pyro_shuffle.posterior.values import evenly

_FEWEST = 3
_GROWTH = 4
_FIRST_WATCHED = 80  # sweep, by which the start is over
_LAST_WATCHED = 240
_WINDOW = 40  # sweeps that are judged together
_AGREED = 1.12  # the largest R-hat of a window whose sweeps are nearly independent
_ALLOWANCE = 13_000  # microseconds for one chain's sweep, so that four chains of the default length take 40 seconds
_WATCHED_ROWS = 8
_WATCHED_OUTPUTS = 30


def affordable_passes(factors: float, rows: int, rank: int, outputs: int) -> int:
    """By a formula for the time on one core, and not by a clock, so that one seed gives one result."""
    for_each_row = 0.07 + 0.004 * min(factors, 15) + 0.0018 * rank + 0.0008 * outputs
    for_each_output = 1.5 + 0.012 * factors**2 + 0.02 * rank + 0.00005 * rows * rank
    microseconds = 30 + (factors + 1) * (8 + rows * for_each_row) + outputs * for_each_output
    return max(round(_ALLOWANCE / microseconds), 1)


@dataclass
class Pace:
    """The state of the kernel for NCFR."""

    calls: int = 0
    passes: int = _FEWEST
    is_easy: bool = False  # whether the chains agreed in the last window, with passes to spare
    window: list[Tensor] = field(default_factory=list)  # (B, M) for each sweep

    def adapt(self, params: Parameters, x: Tensor, rank: int) -> None:
        """Take note of a sweep of warm-up, which ended at `params`."""
        if self.calls >= _LAST_WATCHED:
            return
        if self.calls >= _FIRST_WATCHED:
            self.window.append(_watched(params, evenly(x, _WATCHED_ROWS)))
        factors = float((params.usage > 0).sum(1).double().mean())
        most = affordable_passes(factors, len(x), rank, params.sigma.shape[1])
        if len(self.window) == _WINDOW:
            rhat, _ = rhat_and_ess(torch.stack(self.window, 1).numpy())
            self.window = []
            disagree = bool((rhat > _AGREED).any())
            self.is_easy = not disagree and 2 * self.passes < most
            if disagree:
                self.passes *= _GROWTH
        self.passes = min(max(self.passes, _FEWEST), most)


def _watched(params: Parameters, x: Tensor) -> Tensor:
    """(B, M): alpha, which follows the number of factors, and some outputs' noise and predictions."""
    expected = params.log_odds(x).sigmoid() * params.factor_means(x)
    predictions = params.linear_part(x) + params.loadings.mT @ expected
    some = slice(_WATCHED_OUTPUTS)
    return torch.cat([params.alpha[:, None], params.sigma[:, some], predictions[:, some].flatten(1)], 1)
