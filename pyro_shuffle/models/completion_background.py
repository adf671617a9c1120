"""What one column of an output with no partner looks like, given its earlier columns.

Columns that travel together agree with each other whether or not their pair is true. A background that took them to be
independent would count that agreement as evidence for the pair. So this is a regression like a true pair's, without
the input. Every output follows it, so it is fitted once to them all.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from pyro_shuffle.distributions.ranked import Warp
from pyro_shuffle.distributions.sequential import Regression, Step
from pyro_shuffle.ops.batches import spread_rows
from pyro_shuffle.ops.linking.warp import WAVES

_MOST_ROWS = 20_000
_STEPS = 80
_DECIMALS = 3  # so that another machine, which loads a saved fit, finds the same


def fitted_background(step: Step, level: Tensor, columns: Tensor, spreads: Tensor, is_noisy: Tensor) -> Regression:
    """The posterior mode, for the rows' `level` (N,) and `columns` (N, D).

    `spreads` (D,) are the coefficients' prior deviations, of which most are 0. Some columns are also `is_noisy`.
    """
    zero = columns.new_zeros(())
    no_warp = Warp.of(columns.new_zeros(WAVES))
    if not spreads.any():  # the ranks say it all
        return Regression(zero, zero + 1, zero + 1, spreads, spreads, no_warp, None)
    rows = (step.outcome[level] >= 0).nonzero()[:, 0]
    if len(rows) > _MOST_ROWS:
        rows = rows[spread_rows(_MOST_ROWS, len(rows), rows.device)]
    codes = step.outcome[level[rows]].to(columns)
    columns = columns[rows]
    sizes = [len(spreads), len(spreads), WAVES, 1, 1, 1, 1]

    def regression(units: Tensor) -> Regression:
        """Each of `units` has a standard Normal prior."""
        coef, noise_coef, warp, mean, log_sd, share, factor = units.split(sizes)
        if len(step.levels.values) <= 2:
            return Regression(mean[0], zero + 1, zero + 1, 2 * spreads * coef, 0 * spreads, no_warp, None)
        tail = ((0.8 * share[0] - 1.8).sigmoid(), (0.3 * factor[0] + math.log(2.2)).exp())
        noise_coef = 0.15 * noise_coef * is_noisy
        return Regression(mean[0], zero + 1, log_sd[0].exp(), 2 * spreads * coef, noise_coef, Warp.of(0.4 * warp), tail)

    units = columns.new_zeros(sum(sizes), requires_grad=True)
    search = torch.optim.LBFGS([units], max_iter=_STEPS, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        search.zero_grad()
        total = (units.square().sum() / 2 - regression(units).at(step, columns).log_prob(codes).sum()) / len(codes)
        total.backward()
        return total

    search.step(loss)
    return regression(units.detach().round(decimals=_DECIMALS))
