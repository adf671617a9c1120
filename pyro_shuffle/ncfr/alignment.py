"""Factors are known only up to order, sign and scale, and dense ones up to rotation. Align draws before averaging."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch

from pyro_shuffle.ops.buffet import gate_gain

_SAME = 0.5  # the cosine between two factors' loadings from which they can be matched
_CLOSE = 0.9  # that from which they count towards stability
_REFERENCES = 8  # draws that are tried as the first reference
_JUDGES = 50  # draws that choose among them
_ROUNDS = 3  # of matching the draws to the reference, and taking their mean as the next
_ROWS = 1000  # over which gates are averaged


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
    draws = _standardised(posterior, x_covariance_root, y_unit, inputs)
    loadings = draws.loadings
    counts = posterior["num_factors"].ravel()
    count = int(np.quantile(counts, 0.5, method="lower"))
    if not count:
        none = np.zeros((0, draws.slopes.shape[2]))
        return Loadings(np.zeros((len(y_unit), 0)), none, np.zeros(0), np.zeros(0), none)

    if "usage" in posterior:
        reference = _most_typical(draws, np.flatnonzero(counts == count), count)
        assign = match
    else:
        reference = _principal(loadings)
        assign = _rotate
    for _ in range(_ROUNDS):
        maps = assign(reference, loadings)  # (draws, K, slots)
        times_found = (np.abs(maps).sum(2) > 0).sum(0).clip(min=1)[:, None]
        reference = (maps @ loadings).sum(0) / times_found

    signs = np.sign(np.take_along_axis(reference, np.abs(reference).argmax(1)[:, None], 1))
    response = signs * reference * y_unit
    slopes = signs * (maps @ draws.slopes).sum(0) / times_found
    gate = np.zeros_like(slopes, draws.slopes.dtype)
    if draws.gates is not None:
        gate = (np.abs(maps) @ draws.gates).sum(0) / times_found
    rates = (np.square(maps) @ draws.usage[..., None]).mean(0)[:, 0]
    stability = (np.einsum("kq,dkq->dk", _unit(reference), _unit(maps @ loadings)) > _CLOSE).mean(0)
    order = np.argsort(-rates * np.square(reference).sum(1))
    return Loadings(response[order].T, slopes[order], rates[order], stability[order], gate[order])


class _Draws(NamedTuple):
    """The draws of all chains, for the slots that any of them uses."""

    loadings: np.ndarray  # (draws, slots, q), on standardised outputs; 0 in an empty slot
    slopes: np.ndarray  # (draws, slots, d)
    usage: np.ndarray  # (draws, slots)
    gates: np.ndarray | None  # (draws, slots, d)


def _standardised(
    posterior: Mapping[str, np.ndarray], x_covariance_root: np.ndarray, y_unit: np.ndarray, inputs: np.ndarray | None
) -> _Draws:
    """Each draw's factors, scaled to have standard deviation 1 where they are on."""
    chains, length, slots = posterior["loadings"].shape[:3]
    draws = chains * length
    usage = posterior["usage"].reshape(draws, slots) if "usage" in posterior else np.ones((draws, slots))
    kept = np.flatnonzero(usage.any(0))

    def by_slot(name: str) -> np.ndarray:
        return posterior[name].reshape(draws, *posterior[name].shape[2:])[:, kept]

    usage = usage[:, kept]
    loadings = by_slot("loadings")
    slopes = by_slot("slopes")
    noise = np.broadcast_to(posterior["factor_variance"].reshape(draws, -1), (draws, slots))[:, kept]
    gates = by_slot("gate_slopes") if "gate_slopes" in posterior else None
    if gates is not None and inputs is not None:
        variance = by_slot("gate_variance") if "gate_variance" in posterior else np.zeros(usage.shape)
        usage = _mean_rates(usage, variance, gates, _at_most(_ROWS, inputs))

    spread = slopes @ x_covariance_root
    if "usage" in posterior:
        scale = np.sqrt(np.square(spread).sum(2) + noise)[..., None]
        return _Draws(loadings * scale / y_unit * (usage > 0)[..., None], slopes / scale, usage, gates)
    # Two draws of one dense model differ by a rotation only once their factors are uncorrelated.
    root = np.linalg.cholesky(spread @ spread.swapaxes(1, 2) + noise[..., None] * np.eye(slots))
    return _Draws(root.swapaxes(1, 2) @ loadings / y_unit, np.linalg.solve(root, slopes), usage, gates)


def _most_typical(draws: _Draws, candidates: np.ndarray, count: int) -> np.ndarray:
    """The loadings of the draw among `candidates`, which have `count` factors, that is most like the others."""
    options = [draws.loadings[i][np.argsort(-draws.usage[i])[:count]] for i in _at_most(_REFERENCES, candidates)]
    judges = _at_most(_JUDGES, draws.loadings)
    return max(options, key=lambda option: np.abs(_cosines(option, judges)).max(2).sum())


def _at_most(count: int, values: np.ndarray) -> np.ndarray:
    return values[:: math.ceil(len(values) / count)]


def _mean_rates(usage: np.ndarray, variance: np.ndarray, gates: np.ndarray, inputs: np.ndarray) -> np.ndarray:
    from scipy.special import expit, logit

    levels = logit(usage) * gate_gain(torch.from_numpy(variance * inputs.shape[1])).numpy()
    return np.stack([expit(inputs @ one.T + level).mean(0) for one, level in zip(gates, levels, strict=True)])


def _unit(vectors: np.ndarray) -> np.ndarray:
    tiny = 1e-300 if vectors.dtype == np.float64 else 1e-30
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(min=tiny)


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
    """The principal axes of all the draws' loadings, one for each slot."""
    flat = loadings.reshape(-1, loadings.shape[2])
    values, vectors = np.linalg.eigh(flat.T @ flat / len(loadings))
    axes = (vectors * np.sqrt(values.clip(min=0))).T[::-1][: loadings.shape[1]]
    return np.pad(axes, ((0, loadings.shape[1] - len(axes)), (0, 0)))


def _rotate(reference: np.ndarray, loadings: np.ndarray) -> np.ndarray:
    """Each draw's nearest orthogonal map onto the reference."""
    left, _, right = np.linalg.svd(reference @ loadings.swapaxes(1, 2))
    return left @ right
