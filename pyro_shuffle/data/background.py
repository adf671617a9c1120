"""The density of an output whose input is unknown.

It is estimated from the outputs that it then scores. A flexible estimate fits them better than the truth does, which
makes a mixture call too many of them strangers. So each margin takes the simplest form that BIC allows.

It is a density of the values, or for counts a probability. Other likelihoods take `infer/mode/background.py`.
"""

import warnings
from collections.abc import Iterator

import numpy as np

from pyro_shuffle.threads import TURN

_MOST_COMPONENTS, _MOST_ROWS = 8, 20_000


def background_log_density(y: np.ndarray) -> np.ndarray:
    """Each output's log density, or 0 for a missing one. A Gaussian copula joins the columns."""
    from scipy.special import ndtri

    y = y.reshape(len(y), -1)
    seen = ~np.isnan(y)
    if y.shape[1] > 1 and len(np.unique(y[seen.all(1)], axis=0)) < seen.all(1).sum() / 8:
        return _joint_frequencies(y, seen)
    total, scores = np.zeros(len(y)), np.zeros(y.shape)
    for column, rows in enumerate(seen.T):
        values, codes, counts = np.unique(y[rows, column], return_inverse=True, return_counts=True)
        total[rows] += _margin(values, counts)[codes]
        scores[rows, column] = ndtri((counts.cumsum() - (counts - 1) / 2) / (rows.sum() + 1))[codes]
    if y.shape[1] == 1:
        return total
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


def _joint_frequencies(y: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """For outputs with few distinct rows, such as some binary ones, where a copula's density would not sum to one."""
    total = np.zeros(len(y))
    for column, rows in enumerate(seen.T):
        values, codes = np.unique(y[rows, column], return_inverse=True)
        total[rows] -= np.log(np.gradient(values))[codes] if len(values) > 1 else 0.0
    for pattern in np.unique(seen[seen.any(1)], axis=0):
        known, rows = seen[:, pattern].all(1), (seen == pattern).all(1)
        _, codes, counts = np.unique(y[np.ix_(known, pattern)], axis=0, return_inverse=True, return_counts=True)
        total[rows] += np.log(counts / known.sum())[codes.ravel()][rows[known]]
    return total


def _margin(values: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The log density at each of the sorted, distinct `values`. For counts it is a log probability."""
    if len(values) < 2:
        return np.zeros(len(values))
    rows, whole = counts.sum(), bool((values == values.round()).all())
    step = np.diff(values).min()
    # Each form is a log density and its number of parameters.
    forms = list(_mixtures(values, counts, 0.6 * step))
    if values[0] > 0 and step < values[0] / 2:
        logs = np.log(values)
        forms += [(density - logs, size) for density, size in _mixtures(logs, counts, 0.6 * step / values[0])]
    if whole and values[0] >= 0:
        forms.append((_negative_binomial(values, counts), 2))
    if len(values) < rows / 4:
        forms.append((np.log(counts / rows / np.gradient(values)), len(values) - 1))
    return max(forms, key=lambda form: counts @ form[0] - form[1] * np.log(rows) / 2)[0]


def _mixtures(values: np.ndarray, counts: np.ndarray, narrowest: float) -> Iterator[tuple[np.ndarray, int]]:
    """Normal mixtures of more and more components, for as long as they gain. None is narrow enough to pick out ties."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.mixture import GaussianMixture

    rows, centre = counts.sum(), np.average(values, weights=counts)
    scale = np.sqrt(np.average(np.square(values - centre), weights=counts))
    points, floor = ((values - centre) / scale)[:, None], max(narrowest / scale, 0.02)
    spread = max(floor, 1.0)
    best = -np.square(points[:, 0] / spread) / 2 - np.log(2 * np.pi * spread**2) / 2
    yield best - np.log(scale), 2
    size = min(rows, _MOST_ROWS)
    sample = points[np.searchsorted(counts.cumsum(), (np.arange(size) + 0.5) * rows / size)]
    for components in range(2, min(_MOST_COMPONENTS, len(np.unique(sample)), rows // 10) + 1):
        means = np.quantile(sample, (np.arange(components) + 0.5) / components, axis=0)
        mixture = GaussianMixture(
            components,
            covariance_type="spherical",
            tol=1e-4,
            reg_covar=floor**2,
            init_params="random_from_data",
            weights_init=np.full(components, 1 / components),
            means_init=means,
            precisions_init=np.arange(1.0, components + 1),
            random_state=0,
        )
        with TURN, warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)  # only the fit matters, not the components
            density = mixture.fit(sample).score_samples(points)
        yield density - np.log(scale), 3 * components - 1
        if counts @ (density - best) < 3:
            return
        best = density


def _negative_binomial(values: np.ndarray, counts: np.ndarray) -> np.ndarray:
    from scipy.special import gammaln

    mean = np.average(values, weights=counts)
    shape = mean**2 / max(np.average(np.square(values - mean), weights=counts) - mean, 1e-4 * mean)
    ways = gammaln(values + shape) - gammaln(shape) - gammaln(values + 1)
    return ways - shape * np.log1p(mean / shape) - values * np.log1p(shape / mean)
