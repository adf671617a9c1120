"""Factors are known only up to order, sign and scale, and dense ones up to rotation. Align draws before averaging.

No single draw is the reference, since each has rare factors that the others lack. The reference is a `Consensus`: the
mean of each cluster of similar factors, over the draws of all the chains.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

NEARLY_ALL = 0.9  # the share of rows from which a factor's switches no longer fix its rotation
_MOST = 0.75  # the share from which it can stand in for such a factor, in a draw that has too few
_SAME = 0.5  # the cosine between two factors' loadings from which they can be matched
_SEEDS = 1500  # factors, about, among which the clusters are first sought
_SEED_DRAWS = 150  # the most that those come from
_ROUNDS = 5  # of matching the draws to the consensus, and taking their mean as the next
_VARIMAX_STEPS = 500
_TINY = 1e-24  # a variance


class Slots(NamedTuple):
    """Draws of the factors as the sampler holds them, on standardised outputs."""

    loadings: np.ndarray  # (draws, slots, q)
    usage: np.ndarray  # (draws, slots): the share of rows that use each, which is 0 for an empty slot
    covariance: np.ndarray  # (draws, slots, slots): that of the factors' values over the rows


class Maps(NamedTuple):
    """Matrices (draws, K, slots) from a draw's slots to the K aligned factors. Those that it lacks have rows of 0."""

    loadings: np.ndarray
    values: np.ndarray  # for the factors' values, and so for their slopes
    shares: np.ndarray  # how much of each factor comes from each slot, which weighs their rates

    @property
    def found(self) -> np.ndarray:
        """(draws, K): whether each draw has each factor."""
        return self.shares.sum(2) > 0


class Consensus(NamedTuple):
    """K factors whose values have variance 1 over the rows.

    Those that nearly every row uses are `rotated`, if there are several. They are then uncorrelated, and lie along
    the principal axes of their loadings.
    """

    loadings: np.ndarray  # (K, q)
    rotated: np.ndarray  # (K,)

    @classmethod
    def of(cls, draws: Slots, count: int, rotate: bool = True) -> Consensus:
        """The `count` factors that most draws have, in no order. Each one's largest loading is positive.

        Without `rotate`, something other than the switches is taken to fix the rotation.
        """
        dense = min(int(np.quantile((draws.usage >= NEARLY_ALL).sum(1), 0.5, method="lower")), count)
        if dense == 1 or not rotate:
            dense = 0
        loadings, _, in_block = _whitened(draws, dense)
        block = _principal(loadings * in_block[..., None], dense)
        others = _clusters(loadings * ~in_block[..., None], count - dense)
        centres = np.concatenate([block, others])
        rotated = np.arange(len(centres)) < dense
        for _ in range(_ROUNDS):
            choices = _choices(cls(centres, rotated), loadings, in_block)
            times_found = choices.any(2).sum(0)
            centres = (choices @ loadings).sum(0) / times_found.clip(min=1)[:, None]
            centres[:dense] = _principal(centres[None, :dense], dense)

        kept = np.argsort(-np.where(rotated, np.inf, times_found), kind="stable")[:count]
        kept = kept[times_found[kept] > 0]
        return cls(_signed(centres[kept]), rotated[kept])

    def by_varimax(self) -> Consensus:
        """With the rotated factors turned so that each has a few large loadings, and the rest near 0."""
        loadings = self.loadings.copy()
        if self.rotated.any():
            loadings[self.rotated] = _signed(_varimax(loadings[self.rotated]))
        return Consensus(loadings, self.rotated)

    def take(self, order: np.ndarray) -> Consensus:
        return Consensus(self.loadings[order], self.rotated[order])

    def maps(self, draws: Slots) -> Maps:
        """What turns each of these draws into the factors of the consensus."""
        loadings, root, in_block = _whitened(draws, int(self.rotated.sum()))
        choices = _choices(self, loadings, in_block)
        shares = np.square(choices)
        shares /= shares.sum(2, keepdims=True).clip(min=_TINY)
        return Maps(choices @ root.swapaxes(1, 2), choices @ np.linalg.inv(root), shares)


def _choices(consensus: Consensus, loadings: np.ndarray, in_block: np.ndarray) -> np.ndarray:
    """(draws, K, slots): a rotation of the slots `in_block`, and a signed choice among the others."""
    centres, rotated = consensus
    choices = np.zeros((len(loadings), len(centres), loadings.shape[1]))
    choices[:, ~rotated] = match(centres[~rotated], loadings * ~in_block[..., None])
    if rotated.any():
        for choice, own, members in zip(choices, loadings, in_block, strict=True):
            choice[np.ix_(rotated, members)] = _rotation(centres[rotated], own[members])
    return choices


def cosines(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """(..., m, n), between the rows of `first` (..., m, q) and those of `second` (..., n, q). A row of 0 gives 0."""

    def unit(vectors: np.ndarray) -> np.ndarray:
        return vectors / np.sqrt(np.square(vectors).sum(-1, keepdims=True).clip(min=_TINY))

    return unit(first) @ unit(second).swapaxes(-1, -2)


def match(reference: np.ndarray, loadings: np.ndarray) -> np.ndarray:
    """Signed one-to-one choices (draws, K, slots). A factor with nothing like it in a draw gets none."""
    from scipy.optimize import linear_sum_assignment

    likenesses = _likeness(reference, loadings)
    choices = np.zeros_like(likenesses)
    for choice, likeness in zip(choices, likenesses, strict=True):
        pairs = linear_sum_assignment(np.abs(likeness), maximize=True)
        choice[pairs] = np.sign(likeness[pairs])
    return choices


def _likeness(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """As `cosines`, but 0 below `_SAME`, and rising so steeply that one close match outweighs two loose ones.

    It is lower for loadings of unlike length, which tells apart two factors that share a direction.
    """
    cosine = cosines(first, second)
    first_size = np.linalg.norm(first, axis=-1)[..., None]
    second_size = np.linalg.norm(second, axis=-1)[..., None, :]
    alike_in_size = 2 * first_size * second_size / (first_size**2 + second_size**2).clip(min=_TINY)
    return np.sign(cosine) * np.square((np.abs(cosine) - _SAME).clip(min=0) / (1 - _SAME)) * alike_in_size


def _whitened(draws: Slots, dense: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The loadings once every factor has variance 1, the root of the covariance that gives them, and the block.

    The block (draws, slots) holds the factors that are to be rotated: about `dense` in each draw. They are also made
    uncorrelated, since only then do two draws of one model differ by a rotation.
    """
    used = draws.usage > 0
    in_block = np.zeros_like(used)
    if dense:
        ranks = np.argsort(-draws.usage, 1).argsort(1)
        in_block = (draws.usage >= NEARLY_ALL) | ((ranks < dense) & (draws.usage >= _MOST))
    identity = np.eye(used.shape[1])
    variances = np.where(used, draws.covariance.diagonal(0, 1, 2).clip(min=_TINY), 1.0)
    between = draws.covariance * (in_block[:, None] & in_block[..., None]) * (1 - identity)
    root = np.linalg.cholesky(between + variances[..., None] * identity * (1 + 1e-12))
    return root.swapaxes(1, 2) @ (draws.loadings * used[..., None]), root, in_block


def _clusters(loadings: np.ndarray, count: int) -> np.ndarray:
    """Up to twice `count` first centres, from factors of some of the draws.

    Each is the factor that best stands for the variance which those before it left. It takes away its match in
    each draw.
    """
    step = math.ceil(len(loadings) / min(_SEEDS / max(count, 1), _SEED_DRAWS))
    some = loadings[::step]
    sizes = np.square(some).sum(2)
    candidates = some[sizes > 0]
    places = np.flatnonzero(sizes > 0)
    likeness = np.abs(_likeness(candidates, some))  # (draws, candidates, slots)
    free = sizes > 0
    draws = np.arange(len(some))
    chosen: list[int] = []
    while len(chosen) < 2 * count and free.any():
        worth = (likeness * (np.sqrt(sizes) * free)[:, None]).max(2).sum(0)
        best = int(np.argmax(np.where(free.flat[places], worth, -1)))
        chosen.append(best)
        left = likeness[:, best] * free
        free[draws, left.argmax(1)] &= left.max(1) == 0
        free.flat[places[best]] = False
    return candidates[chosen]


def _principal(loadings: np.ndarray, count: int) -> np.ndarray:
    """The first `count` principal axes of all the draws' loadings, each at its own length."""
    flat = loadings.reshape(-1, loadings.shape[2])
    _, lengths, directions = np.linalg.svd(flat / math.sqrt(len(loadings)), full_matrices=False)
    axes = (lengths[:, None] * directions)[:count]
    return np.pad(axes, ((0, count - len(axes)), (0, 0)))


def _varimax(loadings: np.ndarray) -> np.ndarray:
    """The rotation of `loadings` (K, q) whose squares vary most within the factors, by Kaiser's criterion."""
    rotated = loadings
    for _ in range(_VARIMAX_STEPS):
        gradient = rotated**3 - rotated * np.square(rotated).mean(1, keepdims=True)
        rotated = _rotation(gradient, loadings) @ loadings
    return rotated


def _signed(loadings: np.ndarray) -> np.ndarray:
    largest = np.take_along_axis(loadings, np.abs(loadings).argmax(1)[:, None], 1)
    return np.where(largest < 0, -loadings, loadings)


def _rotation(reference: np.ndarray, loadings: np.ndarray) -> np.ndarray:
    """The orthogonal map that takes `loadings` nearest to the reference. If they are too few, some rows are 0."""
    left, _, right = np.linalg.svd(reference @ loadings.T, full_matrices=False)
    rotation = left @ right
    return rotation * (np.square(rotation).sum(1, keepdims=True) > 0.5)
