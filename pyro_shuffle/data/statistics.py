"""Summaries of the data that do not depend on the matching."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class Moments(NamedTuple):
    """A mean and a spread for each column. The spread is never zero."""

    mean: Tensor
    sd: Tensor

    @classmethod
    def of(cls, values: Tensor) -> "Moments":
        """Over the rows of `values`, leaving out NaN. A constant column's spread is its size, or 1."""
        values = values.double()
        mean = values.nanmean(0).nan_to_num()
        sd = (values - mean).square().nanmean(0).sqrt().nan_to_num()
        return cls(mean, torch.where(sd > 1e-13 * mean.abs(), sd, mean.abs().clamp(min=1)))

    def like(self, tensor: Tensor) -> "Moments":
        return Moments(self.mean.to(tensor), self.sd.to(tensor))


def noise_floor(y: Tensor) -> Tensor:
    """For each column of `y`, the least noise that a mixture should be allowed, as a share of its spread.

    A component could otherwise shrink onto a repeated value, whose density has no bound. The floor is the root of the
    chance that two of the column's values are equal, times 0.7, and at least 0.001. A constant column has no
    mixture to fear, and gets that least floor.
    """
    ordered = y.T.sort(1).values.nan_to_num(torch.inf).contiguous()
    seen = ordered.isfinite()
    equals = torch.searchsorted(ordered, ordered, right=True) - torch.searchsorted(ordered, ordered) - 1
    chance = (equals * seen).sum(1).double() / (seen.sum(1) * (seen.sum(1) - 1)).clamp(min=1)
    return (0.7 * chance.sqrt() * (chance < 1)).clamp(min=1e-3)


def value_ranks(y: np.ndarray) -> np.ndarray:
    """Integers that order the rows of `y` and are equal for equal rows. Missing values come last."""
    y = np.nan_to_num(y.reshape(len(y), -1), nan=np.inf)
    if y.shape[1] == 1:
        return np.unique(y[:, 0], return_inverse=True)[1]
    return np.unique(y, axis=0, return_inverse=True)[1].reshape(-1)


def background_log_density(y: np.ndarray) -> np.ndarray:
    """Estimate each output's log density when its input is unknown. A missing output gets 0.

    The margins come from the spacings of the sorted values, which follow skew and ties alike. A Gaussian
    copula joins the columns.
    """
    from scipy.stats import norm, rankdata

    y = y.reshape(len(y), -1)
    seen = ~np.isnan(y)
    total, scores = np.zeros(len(y)), np.zeros(y.shape)
    for column, rows in enumerate(seen.T):
        total[rows] += _spacing_log_density(y[rows, column])
        scores[rows, column] = norm.ppf(rankdata(y[rows, column]) / (rows.sum() + 1))
    scores /= np.sqrt(np.square(scores).sum(0) / seen.sum(0)).clip(min=1e-12)
    correlation = (scores.T @ scores + np.eye(y.shape[1])) / (seen.T.astype(float) @ seen + 1)
    np.fill_diagonal(correlation, 1.0)
    for pattern in np.unique(seen, axis=0):
        rows = (seen == pattern).all(1)
        variances, axes = np.linalg.eigh(correlation[np.ix_(pattern, pattern)])
        variances = variances.clip(min=1e-3)
        rotated = np.square(scores[np.ix_(rows, pattern)] @ axes)
        total[rows] -= (rotated @ (1 / variances - 1) + np.log(variances).sum()) / 2
    return total


def _spacing_log_density(y: np.ndarray) -> np.ndarray:
    values, codes, counts = np.unique(y, return_inverse=True, return_counts=True)
    if len(values) < 2:
        return np.zeros(len(y))
    padded = np.concatenate([[2 * values[0] - values[1]], values, [2 * values[-1] - values[-2]]])
    edges, below = (padded[1:] + padded[:-1]) / 2, np.concatenate([[0], counts.cumsum()])
    centre = (below[1:] + below[:-1]) / 2
    reach = np.minimum(np.sqrt(len(y)), np.minimum(centre, len(y) - centre))  # stay centred in the tails
    low = np.searchsorted(below, centre - reach, side="right") - 1
    high = np.searchsorted(below, centre + reach, side="left")
    return np.log((below[high] - below[low]) / len(y) / (edges[high] - edges[low]))[codes]
