"""Whether the outputs are all but a linear function of the inputs.

The linking model sees only ranks, so it swaps outputs that lie within a few percent of their spread of each other.
Where the noise is smaller than that, those swaps would be most of what the fitted model took for noise.
"""

from __future__ import annotations

import numpy as np
import pandas as pd
from torch import Tensor

from pyro_shuffle.data.rows import Rows
from pyro_shuffle.ops.batches import spread_rows

_LITTLE = 0.05  # of the spread among the outputs that could be confused
_FITTED = 0.6  # the share of the groups that the line must fit; the others may hold false pairs
_ROUNDS = 10
_SPARE_GROUPS = 5  # fitted ones, beyond the number of coefficients
_SPARE_PAIRS = 10
_MOST_GROUPS = 2000
_MOST_PAIRS = 50_000
_MOST_FEATURES = 200


def has_little_noise(rows: Rows, link: str, offset: str | None) -> bool:
    """Judged by a line through the groups' means, which no matching changes, and then by the rows in its order.

    False also if too few groups are whole to tell.
    """
    assert rows.y is not None
    if rows.x.dim() != 2 or rows.x.shape[1] > _MOST_FEATURES or link == "logit":
        return False
    groups = rows.groups
    outputs = rows.y[groups.outputs].double()  # by position, so rising within each group
    seen = outputs[~outputs.isnan()]
    if seen.min() == seen.max():
        return True
    is_gap = outputs.isnan() | (groups.inputs >= rows.num_inputs)
    if link == "log":
        is_gap |= outputs <= 0
        outputs = outputs.log()
    is_whole = groups.sizes.new_zeros(groups.count).index_add(0, groups.of_position, is_gap.long()) == 0
    whole = is_whole.nonzero()[:, 0]
    if _FITTED * len(whole) < rows.x.shape[1] + 1 + _SPARE_GROUPS:
        return False
    if len(whole) > _MOST_GROUPS:
        whole = whole[spread_rows(_MOST_GROUPS, len(whole), whole.device)]
    is_taken = is_whole.new_zeros(groups.count).index_fill(0, whole, True)[groups.of_position]

    inputs = groups.inputs[is_taken]
    group = groups.of_position[is_taken].cpu().numpy()
    design, shift = _design(rows, inputs, offset)
    y = outputs[is_taken].cpu().numpy()

    # Sums over the root of a group's size have the noise of one row.
    by_group = pd.DataFrame(np.column_stack([design, y - shift])).groupby(group)
    sums = by_group.sum().to_numpy() / np.sqrt(by_group.size().to_numpy())[:, None]
    coef, of_groups = _trimmed_fit(sums[:, :-1], sums[:, -1])
    fitted = design @ coef + shift
    of_rows = np.quantile(np.abs(y - fitted[np.lexsort((fitted, group))]), _FITTED)
    return bool(max(of_groups, of_rows) < _LITTLE * np.median(np.abs(y - _centres(rows, y, group))))


def leaves_little_noise(rows: Rows, link: str, offset: str | None, pairing: Tensor) -> bool:
    """Judged by least squares on the true pairs of a drawn `pairing` (N,), which needs no whole group."""
    assert rows.y is not None
    if rows.x.dim() != 2 or rows.x.shape[1] > _MOST_FEATURES or link == "logit":
        return False
    inputs = (pairing < len(rows)).nonzero()[:, 0]
    inputs = inputs[~rows.y[pairing[inputs]].isnan()][:_MOST_PAIRS]
    y = rows.y[pairing[inputs]].double().cpu().numpy()
    if len(y) < rows.x.shape[1] + 1 + _SPARE_PAIRS or (link == "log" and y.min() <= 0):
        return False
    if link == "log":
        y = np.log(y)
    design, shift = _design(rows, inputs, offset)
    residuals = y - shift - design @ np.linalg.lstsq(design, y - shift)[0]
    noise = np.square(residuals).sum() / (len(y) - design.shape[1])
    departures = y - _centres(rows, y, rows.groups.of_input[inputs].cpu().numpy())
    return bool(noise < _LITTLE**2 * np.square(departures).mean())


def _design(rows: Rows, inputs: Tensor, offset: str | None) -> tuple[np.ndarray, np.ndarray]:
    """The standardised features of `inputs` with a column of ones, and their offsets."""
    x = ((rows.x[inputs].double() - rows.scaling.x.mean) / rows.scaling.x.sd).cpu().numpy()
    shift = np.zeros(len(x)) if offset is None else rows.extras[offset][inputs].double().cpu().numpy()
    return np.column_stack([x, np.ones(len(x))]), shift


def _centres(rows: Rows, y: np.ndarray, group: np.ndarray) -> np.ndarray:
    """The middle of the outputs that each could be confused with."""
    if rows.groups.largest == 1:
        return np.full(len(y), np.median(y))
    return pd.Series(y).groupby(group).transform("mean").to_numpy()


def _trimmed_fit(design: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, float]:
    """Least squares on the share `_FITTED` of the rows that it fits best, and the largest of their residuals."""
    kept = np.ones(len(y), bool)
    for _ in range(_ROUNDS):
        coef = np.linalg.lstsq(design[kept], y[kept])[0]
        residuals = np.abs(y - design @ coef)
        largest = float(np.quantile(residuals, _FITTED))
        kept = residuals <= largest
    return coef, largest
