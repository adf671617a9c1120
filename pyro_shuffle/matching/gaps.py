"""The slopes that the spacing of each group's outputs gives away.

Where groups have effects of their own, their means can point anywhere. With little noise, a chain that starts from
them is then caught in a false mode. But a group's sorted outputs have the gaps of its sorted predictions, whatever its
effect, and with enough groups that tells both the slopes and their sign.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyro_shuffle.data.rows import Rows
from pyro_shuffle.ops.ranks import normal_scores

_MOST_ROWS = 2500
_MOST_INPUTS = 30
_LARGEST = 100  # rows of a group. The gaps of larger ones are all alike
_SPARE_GROUPS = 10  # beyond two for each input
_STARTS = 8  # and their mirror images
_STEPS = 20
_CLEAR = 5.0  # standard errors


class _Sample(NamedTuple):
    """Some whole groups, by rising size. Each one's rows are consecutive, and centred on their mean."""

    x: np.ndarray  # (n, D)
    y: np.ndarray  # (n,): Normal scores, which rise within a group
    group: np.ndarray  # (n,)

    def order(self, slopes: np.ndarray) -> np.ndarray:
        """(S, n): the inputs by rising prediction under each of `slopes` (S, D)."""
        predictions = slopes @ self.x.T
        return (predictions + 3 * abs(predictions).max() * self.group).argsort()

    def log_errors(self, slopes: np.ndarray) -> np.ndarray:
        """(S, G): how far each group's sorted predictions are from its outputs."""
        residuals = np.take_along_axis(slopes @ self.x.T, self.order(slopes), 1) - self.y
        squares = np.stack([np.bincount(self.group, row**2) for row in residuals])
        return np.log(squares + 1e-3 * squares.mean() + 1e-12)

    def with_neighbours_outputs(self) -> _Sample:
        """Each group has those of the group before it, at the same quantiles."""
        sizes = np.bincount(self.group)
        starts = sizes.cumsum() - sizes
        other = abs(self.group - 1)
        quantiles = (np.arange(len(self.y)) - starts[self.group] + 0.5) / sizes[self.group]
        return self._replace(y=self.y[starts[other] + (quantiles * sizes[other]).astype(int)])


def slopes_from_gaps(rows: Rows) -> Tensor | None:
    """(D,): the direction of a linear fit within groups, in the inputs' units, if the gaps leave no doubt of it."""
    sample = _sample(rows)
    if sample is None:
        return None
    best = _best_fit(sample)
    slopes = np.stack([best, -best])
    errors, of_mirror = sample.log_errors(slopes)
    # Skewed inputs fit any skewed outputs better than their mirror image does. That says nothing of the slopes.
    by_chance, of_mirror_by_chance = sample.with_neighbours_outputs().log_errors(slopes)
    gains = (of_mirror - errors, of_mirror - errors - (of_mirror_by_chance - by_chance))
    if all(gain.mean() > _CLEAR * gain.std() / len(gain) ** 0.5 for gain in gains):
        return torch.as_tensor(best, dtype=rows.x.dtype, device=rows.x.device)
    return None


def _best_fit(sample: _Sample) -> np.ndarray:
    """Sort and fit by least squares in turn, from several directions."""
    units = sample.x.std(0) + (np.ptp(sample.x, axis=0) == 0)
    solver = np.linalg.pinv(sample.x / units, 1e-6) / units[:, None]
    slopes = np.random.default_rng(0).normal(size=(_STARTS, len(sample.y))) @ solver.T
    slopes = np.concatenate([slopes, -slopes])
    held = np.empty((len(slopes), len(sample.y)))
    for _ in range(_STEPS):
        np.put_along_axis(held, sample.order(slopes), sample.y, 1)
        slopes = held @ solver.T
    return slopes[sample.log_errors(slopes).sum(1).argmin()]


def _sample(rows: Rows) -> _Sample | None:
    """None if there are too few groups of three or more, with all their inputs and one output for each.

    Binary outputs give None too. Their gaps are only their group's mean, which follows its effect.
    """
    assert rows.y is not None
    groups = rows.groups
    if rows.x.dim() != 2 or not 0 < rows.x.shape[1] <= _MOST_INPUTS or rows.y[0].numel() != 1:
        return None
    y = rows.y.reshape(-1)[groups.any_matching]
    is_lacking = y.isnan() if rows.real is None else y.isnan() | ~rows.real
    is_usable = (groups.sum(is_lacking.long()) == 0) & (groups.sizes > 2) & (groups.sizes <= _LARGEST)
    fewest = 2 * rows.x.shape[1] + _SPARE_GROUPS
    usable = is_usable.nonzero()[:, 0]
    if len(usable) < fewest:
        return None
    count = max(int((groups.sizes[usable].cumsum(0) <= _MOST_ROWS).sum()), 3 * fewest)
    chosen = usable[:count][groups.sizes[usable[:count]].argsort(stable=True)]
    sizes = groups.sizes[chosen].cpu().numpy()
    group = np.arange(len(sizes)).repeat(sizes)
    positions = (groups.starts[chosen].cpu().numpy() - sizes.cumsum() + sizes)[group] + np.arange(len(group))
    inputs = groups.inputs[positions]
    if len(y[inputs].unique()) <= 2:
        return None
    table = torch.column_stack([rows.x[inputs].double(), normal_scores(y[inputs])]).cpu().numpy()
    first = sizes.cumsum() - sizes
    table = table - table[first][group]  # so that a column with no spread within groups is exactly 0
    table -= (np.add.reduceat(table, first) / sizes[:, None])[group]
    return _Sample(table[:, :-1], table[:, -1], group)
