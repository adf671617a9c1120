"""R-hat and effective sample size on ranks, as in Vehtari and colleagues (2021)."""

import numpy as np

_BATCH = 100_000  # draws of all the quantities that are judged at once, so that they stay in the processor's cache


def rhat_and_ess(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Split R-hat and bulk ESS of `draws` (chain, draw, M). Both are NaN for a constant, or under 4 draws."""
    from scipy.special import ndtri

    half = draws.shape[1] // 2
    size = draws.shape[2]
    if half < 2 or not size:
        return np.full(size, np.nan), np.full(size, np.nan)
    total = 2 * half * len(draws)
    scores = ndtri((np.arange(2, 2 * total + 1) / 2 - 0.375) / (total + 0.25))  # of the ranks 1, 1.5, 2 and so on
    found = []
    for part in np.array_split(draws, min(-(-total * size // _BATCH), size), 2):
        split = np.concatenate([part[:, :half], part[:, -half:]]).transpose(2, 0, 1).astype(float, order="C")
        with np.errstate(divide="ignore", invalid="ignore"):
            found.append(_rhat_and_ess(split, scores))
    rhat, ess = np.concatenate(found, 1)
    return rhat, ess


def _rhat_and_ess(split: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """(2, M), for half chains (M, chain, draw)."""
    size, chains, half = split.shape
    total = chains * half
    bulk, ordered = _by_rank(split, scores)
    within, pooled = _variances(bulk)
    medians = ordered[:, total // 2 - 1 : total // 2 + 1].mean(1)
    folded_within, folded_pooled = _variances(_by_rank(np.abs(split - medians[:, None, None]), scores)[0])
    rhat = np.sqrt(np.fmax(pooled / within, folded_pooled / folded_within))

    spectrum = np.fft.rfft(bulk - bulk.mean(2, keepdims=True), 2 * half)
    power = (np.square(spectrum.real) + np.square(spectrum.imag)).mean(1)
    covariance = np.fft.irfft(power)[:, :half] / half
    correlation = 1 - (within[:, None] - covariance) / pooled[:, None]
    correlation[:, 0] = 1
    # Geyer's estimator: sums of adjacent lags are positive and fall, and the rest is noise.
    pairs = np.minimum.accumulate(correlation[:, : half // 2 * 2].reshape(size, -1, 2).sum(2), 1).clip(min=0)
    ess = total / np.maximum(2 * pairs.sum(1) - 1, 1 / np.log10(total))
    varies = ordered[:, 0] < ordered[:, -1]  # False with a NaN too, which sorts last
    return np.where(varies, [rhat, ess], np.nan)


def _by_rank(values: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The score of each of `values` (M, chain, draw), in which ties share their mean rank; and the sorted values."""
    flat = values.reshape(len(values), -1)
    total = flat.shape[1]
    places = (flat.argsort(1) + total * np.arange(len(flat))[:, None]).ravel()
    ordered = flat.ravel()[places].reshape(flat.shape)
    is_first = np.ones(flat.shape, bool)
    is_first[:, 1:] = ordered[:, 1:] != ordered[:, :-1]
    ranked = np.empty(flat.size)
    if is_first.all():
        ranked[places] = np.tile(scores[::2], len(flat))
    else:
        starts = np.flatnonzero(is_first)
        lengths = np.diff(starts, append=flat.size)
        ranked[places] = np.repeat(scores[2 * (starts % total) + lengths - 1], lengths)
    return ranked.reshape(values.shape), ordered


def _variances(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Within the chains, and pooled."""
    draws = values.shape[2]
    within = values.var(2, ddof=1).mean(1)
    return within, within * (draws - 1) / draws + values.mean(2).var(1, ddof=1)
