"""Whether the outputs are all but a linear function of the inputs, on the scale of the model's link.

The linking model sees only ranks, so it swaps outputs that lie within a few percent of their spread of each other.
Where the noise is smaller than that, those swaps would be most of what the fitted model took for noise.
"""

from __future__ import annotations

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyro_shuffle.data.rows import Rows
from pyro_shuffle.models.likelihoods import Likelihood
from pyro_shuffle.models.regression import ShuffledRegression
from pyro_shuffle.ops.batches import spread_rows

_LITTLE = 0.05  # of the spread among the outputs that could be confused
_FITTED = 0.6  # the share of the groups that the line must fit; the others may hold false pairs
_ROUNDS = 10
_SPARE_GROUPS = 5  # fitted ones, beyond the number of coefficients
_SPARE_PAIRS = 10
_MOST_GROUPS = 2000
_MOST_PAIRS = 50_000
_MOST_FEATURES = 200
_MOST_ITERATIONS = 300  # of sparse least squares, which errs on the side of more noise


def has_little_noise(rows: Rows, model: ShuffledRegression) -> bool:
    """Judged by a line through the groups' means, which no matching changes, and then by the rows in its order.

    False also if too few groups are whole to tell, or if it takes a formula's group effects to leave so little.
    """
    amounts = _amounts(rows, model.likelihood)
    if amounts is None:
        return False
    groups = rows.groups
    outputs = amounts[groups.outputs]  # by position
    seen = outputs[~outputs.isnan()]
    if seen.min() == seen.max():
        return True
    is_gap = outputs.isnan() | (groups.inputs >= rows.num_inputs)
    is_whole = groups.sizes.new_zeros(groups.count).index_add(0, groups.of_position, is_gap.long()) == 0
    whole = is_whole.nonzero()[:, 0]
    if _FITTED * len(whole) < rows.x.shape[1] + 1 + _SPARE_GROUPS:
        return False
    if len(whole) > _MOST_GROUPS:
        whole = whole[spread_rows(_MOST_GROUPS, len(whole), whole.device)]
    is_taken = is_whole.new_zeros(groups.count).index_fill(0, whole, True)[groups.of_position]

    inputs = groups.inputs[is_taken]
    group = groups.of_position[is_taken].cpu().numpy()
    design, shift = _design(rows, inputs, model)
    y = outputs[is_taken].cpu().numpy()
    y = y[np.lexsort((y, group))]

    # Sums over the root of a group's size have the noise of one row.
    by_group = pd.DataFrame(np.column_stack([design, y - shift])).groupby(group)
    sums = by_group.sum().to_numpy() / np.sqrt(by_group.size().to_numpy())[:, None]
    coef, of_groups = _trimmed_fit(sums[:, :-1], sums[:, -1])
    fitted = design @ coef + shift
    of_rows = np.quantile(np.abs(y - fitted[np.lexsort((fitted, group))]), _FITTED)
    return bool(max(of_groups, of_rows) < _LITTLE * np.median(np.abs(y - _centres(rows, y, group))))


def leaves_little_noise(rows: Rows, model: ShuffledRegression, pairing: Tensor) -> bool:
    """Judged by least squares on the true pairs of a drawn `pairing` (N,), which needs no whole group."""
    amounts = _amounts(rows, model.likelihood)
    if amounts is None:
        return False
    inputs = (pairing < len(rows)).nonzero()[:, 0]
    inputs = inputs[~amounts[pairing[inputs]].isnan()][:_MOST_PAIRS]
    y = amounts[pairing[inputs]].cpu().numpy()
    if len(y) < rows.x.shape[1] + 1 + _SPARE_PAIRS:
        return False
    design, shift = _design(rows, inputs, model)
    squares, freedom = _least_squares(rows, inputs, design, y - shift)
    if freedom < _SPARE_PAIRS:
        return False
    departures = y - _centres(rows, y, rows.groups.of_input[inputs].cpu().numpy())
    return bool(squares / freedom < _LITTLE**2 * np.square(departures).mean())


def _amounts(rows: Rows, likelihood: Likelihood) -> Tensor | None:
    """(N,): the outputs on the link's scale, with NaN for one that is missing, censored or infinite there.

    None if the question does not arise. It does not for outputs that are linked without ranks, nor for grades, yes and
    no or small counts, whose ends are much of the noise.
    """
    assert rows.y is not None
    if rows.x.dim() != 2 or rows.x.shape[1] > _MOST_FEATURES:
        return None
    y = rows.y.double()
    if likelihood.outputs == "censored":
        y = y[:, 0] * y[:, 1]  # the log of a censored time is then infinite
    elif likelihood.outputs != "numbers" or y.dim() != 1:
        return None
    if likelihood.link == "identity":
        return y
    if isinstance(likelihood.trials, int):
        y = y / likelihood.trials
    amounts = y.logit() if likelihood.link == "logit" else y.log()
    finite = amounts[amounts.isfinite()]
    if len(finite) < (~y.isnan()).sum() and len(finite.unique()) < max(len(finite) / 2, _SPARE_PAIRS):
        return None
    return torch.where(amounts.isfinite(), amounts, torch.nan)


def _least_squares(rows: Rows, inputs: Tensor, design: np.ndarray, y: np.ndarray) -> tuple[float, int]:
    """The residual sum of squares and its degrees of freedom, with a free coefficient for each of the group effects."""
    if rows.names.design is None or not rows.names.design.groups:
        return float(np.square(y - design @ np.linalg.lstsq(design, y)[0]).sum()), len(y) - design.shape[1]
    from scipy import sparse  # slow to import
    from scipy.sparse.linalg import lsmr

    blocks = [sparse.csr_array(design)]
    for group in rows.names.design.groups:
        level = rows.extras[group.level_extra][inputs].unique(return_inverse=True)[1].cpu().numpy()
        columns = rows.extras[group.columns_extra][inputs].double().cpu().numpy()
        for column in np.linalg.qr(columns)[0].T * np.sqrt(len(y)):  # orthogonal ones need fewer iterations
            blocks.append(sparse.csr_array((column, (np.arange(len(y)), level))))
    matrix = sparse.hstack(blocks, "csr")
    residual_norm = lsmr(matrix, y - y.mean(), maxiter=_MOST_ITERATIONS)[3]
    return float(residual_norm**2), len(y) - matrix.shape[1]


def _design(rows: Rows, inputs: Tensor, model: ShuffledRegression) -> tuple[np.ndarray, np.ndarray]:
    """The standardised features of `inputs` with a column of ones, and their offsets.

    An offset to a log hazard moves the log time by an unknown multiple, so it is one more feature.
    """
    x = ((rows.x[inputs].double() - rows.scaling.x.mean) / rows.scaling.x.sd).cpu().numpy()
    shift = np.zeros(len(x))
    for name in (model.offset, rows.names.design and rows.names.design.offset_extra):
        if name is not None:
            shift += rows.extras[name][inputs].double().cpu().numpy().reshape(len(x))
    if model.likelihood.outputs == "censored" and shift.any():
        x = np.column_stack([x, shift - shift.mean()])
        shift = np.zeros(len(x))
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
