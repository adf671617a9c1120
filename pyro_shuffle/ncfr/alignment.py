"""Factors are known only up to order, sign and scale, and dense ones up to rotation. Align draws before averaging."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch

from pyro_shuffle.ops.buffet import gate_gain

_SAME, _CLOSE = 0.5, 0.9  # cosines between two factors' loadings
_REFERENCES, _ROWS = 8, 1000


class Loadings(NamedTuple):
    """The posterior means of K factors, with the one that explains most first.

    Each factor is scaled to have standard deviation 1 where it is on, and signed so that its largest loading on a
    standardised output is positive. Dense factors are uncorrelated.
    """

    response: np.ndarray  # (q, K): each factor's effect on each output, in that output's units
    input: np.ndarray  # (K, d): each factor's slope on each input, in that input's units
    usage: np.ndarray  # (K,): the share of rows that use each
    stability: np.ndarray  # (K,): the share of draws that have a factor within a cosine of 0.9 of each
    gate: np.ndarray  # (K, d): each input's effect on the log odds of using each factor; 0 for constant gates


def align(
    posterior: Mapping[str, np.ndarray],
    x_covariance_root: np.ndarray,
    y_unit: np.ndarray,
    inputs: np.ndarray | None = None,
) -> Loadings:
    """K is the posterior median of their number. `slopes @ x_covariance_root` has the spread of `slopes @ x`.

    Gates need the centred `inputs`, over which their rates are averaged.
    """
    loadings, slopes = (posterior[name].reshape(-1, *posterior[name].shape[2:]) for name in ("loadings", "slopes"))
    draws, slots = loadings.shape[:2]
    usage = posterior["usage"].reshape(draws, slots) if "usage" in posterior else np.ones((draws, slots))
    kept = np.flatnonzero(usage.any(0))
    noise = np.broadcast_to(posterior["factor_variance"].reshape(draws, -1), usage.shape)[:, kept]
    gates = posterior["gate_slopes"].reshape(slopes.shape)[:, kept] if "gate_slopes" in posterior else None
    loadings, slopes, usage = loadings[:, kept], slopes[:, kept], usage[:, kept]
    if gates is not None and inputs is not None:
        variance = posterior.get("gate_variance", np.zeros((draws, slots))).reshape(draws, slots)[:, kept]
        usage = _mean_rates(usage, variance, gates, inputs[:: -(-len(inputs) // _ROWS)])
    spread = slopes @ x_covariance_root
    if "usage" in posterior:
        scale = np.sqrt(np.square(spread).sum(2) + noise)[..., None]
        loadings, slopes = loadings * scale / y_unit * (usage > 0)[..., None], slopes / scale
    else:  # two draws of one dense model differ by a rotation only once their factors are uncorrelated
        root = np.linalg.cholesky(spread @ spread.swapaxes(1, 2) + noise[..., None] * np.eye(slots))
        loadings, slopes = root.swapaxes(1, 2) @ loadings / y_unit, np.linalg.solve(root, slopes)
    counts = posterior["num_factors"].ravel()
    count = int(np.quantile(counts, 0.5, method="lower"))
    if not count:
        none = np.zeros((0, slopes.shape[2]))
        return Loadings(np.zeros((len(y_unit), 0)), none, np.zeros(0), np.zeros(0), none)

    if "usage" in posterior:
        typical = np.flatnonzero(counts == count)
        options = [loadings[i][np.argsort(-usage[i])[:count]] for i in typical[:: -(-len(typical) // _REFERENCES)]]
        sample = loadings[:: -(-draws // 50)]
        reference = max(options, key=lambda one: np.abs(_cosines(one, sample)).max(2).sum())
        assign = match
    else:
        reference, assign = _principal(loadings), _rotate
    for _ in range(3):
        maps = assign(reference, loadings)  # (draws, K, slots)
        found = np.abs(maps).sum(2) > 0
        reference = (maps @ loadings).sum(0) / found.sum(0).clip(min=1)[:, None]
    slopes, times = (maps @ slopes).sum(0), found.sum(0).clip(min=1)[:, None]
    gate = np.zeros_like(slopes) if gates is None else (np.abs(maps) @ gates).sum(0) / times
    rates = (np.square(maps) @ usage[..., None]).mean(0)[:, 0]
    stability = (np.einsum("kq,dkq->dk", _unit(reference), _unit(maps @ loadings)) > _CLOSE).mean(0)
    order = np.argsort(-rates * np.square(reference).sum(1))
    signs = np.sign(np.take_along_axis(reference, np.abs(reference).argmax(1)[:, None], 1))
    response, slopes = signs * reference * y_unit, signs * slopes / times
    return Loadings(response[order].T, slopes[order], rates[order], stability[order], gate[order])


def _mean_rates(usage: np.ndarray, variance: np.ndarray, gates: np.ndarray, inputs: np.ndarray) -> np.ndarray:
    from scipy.special import expit, logit

    levels = logit(usage) * gate_gain(torch.from_numpy(variance * inputs.shape[1])).numpy()
    return np.stack([expit(inputs @ one.T + level).mean(0) for one, level in zip(gates, levels, strict=True)])


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(min=1e-300 if vectors.itemsize > 4 else 1e-30)


def _cosines(reference: np.ndarray, loadings: np.ndarray) -> np.ndarray:
    return _unit(reference) @ _unit(loadings).swapaxes(1, 2)


def match(reference: np.ndarray, loadings: np.ndarray) -> np.ndarray:
    """Signed one-to-one choices. A factor with nothing like it in a draw gets none."""
    from scipy.optimize import linear_sum_assignment

    cosines = _cosines(reference, loadings)
    maps = np.zeros_like(cosines)
    for choice, cosine in zip(maps, cosines, strict=True):
        pairs = linear_sum_assignment(np.square(cosine), maximize=True)
        choice[pairs] = np.sign(cosine[pairs]) * (np.abs(cosine[pairs]) > _SAME)
    return maps


def _principal(loadings: np.ndarray) -> np.ndarray:
    flat = loadings.reshape(-1, loadings.shape[2])
    values, vectors = np.linalg.eigh(flat.T @ flat / len(loadings))
    axes = (vectors * np.sqrt(values.clip(min=0))).T[::-1][: loadings.shape[1]]
    return np.pad(axes, ((0, loadings.shape[1] - len(axes)), (0, 0)))


def _rotate(reference: np.ndarray, loadings: np.ndarray) -> np.ndarray:
    """Each draw's nearest orthogonal map onto the reference."""
    left, _, right = np.linalg.svd(reference @ loadings.swapaxes(1, 2))
    return left @ right
