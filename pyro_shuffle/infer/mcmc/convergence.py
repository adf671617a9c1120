"""R-hat and effective sample size on ranks, as in Vehtari and colleagues (2021)."""

import numpy as np
import pandas as pd


def rhat_and_ess(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Split R-hat and bulk ESS of `draws` (chain, draw, M). Both are NaN for a constant, or under 4 draws."""
    from scipy.special import ndtri

    half = draws.shape[1] // 2
    size = draws.shape[2]
    if half < 2 or not size:
        return np.full(size, np.nan), np.full(size, np.nan)
    split = np.concatenate([draws[:, :half], draws[:, -half:]]).astype(float)
    total = len(split) * half

    def scores(values: np.ndarray) -> np.ndarray:
        ranks = pd.DataFrame(values.reshape(total, size)).rank().to_numpy()  # scipy.stats is slow to import
        return ndtri((ranks - 0.375) / (total + 0.25)).reshape(split.shape)

    def variances(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        within = values.var(1, ddof=1).mean(0)
        return within, within * (half - 1) / half + values.mean(1).var(0, ddof=1)

    with np.errstate(divide="ignore", invalid="ignore"):
        bulk = scores(split)
        within, pooled = variances(bulk)
        folded_within, folded_pooled = variances(scores(np.abs(split - np.median(split, (0, 1)))))
        rhat = np.sqrt(np.fmax(pooled / within, folded_pooled / folded_within))

        spectrum = np.fft.rfft(bulk - bulk.mean(1, keepdims=True), 2 * half, axis=1)
        covariance = np.fft.irfft(np.abs(spectrum) ** 2, axis=1)[:, :half].mean(0) / half
        correlation = 1 - (within - covariance) / pooled
        correlation[0] = 1
        # Geyer's estimator: sums of adjacent lags are positive and fall, and the rest is noise.
        pairs = np.minimum.accumulate(correlation[: half // 2 * 2].reshape(-1, 2, size).sum(1)).clip(min=0)
        ess = total / np.maximum(2 * pairs.sum(0) - 1, 1 / np.log10(total))
    constant = np.ptp(split, axis=(0, 1)) == 0
    return np.where(constant, np.nan, rhat), np.where(constant, np.nan, ess)
