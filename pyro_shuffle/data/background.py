"""The density of an output whose input is unknown."""

import numpy as np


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
