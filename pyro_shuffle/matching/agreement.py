"""Pairs' probabilities that count only what independent chains reproduce.

A chain that is stuck near one matching counts its pairs as certain, so C such chains give each a probability of 1/C,
whatever the truth. But the true matching is itself like a draw from the posterior. How often one chain has a pair to
which the other chains give the frequency p therefore estimates how often such a pair is true.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from pyro_shuffle.matching.counts import PairProbabilities
from pyro_shuffle.ops.groups import Groups, invert

_DRAWS = 24  # of each chain that are compared
_CHAINS = 8
_ENTRIES = 2_000_000  # of those matchings together
_ERRORS = 5  # standard errors by which a chain must agree with itself more than with the others
_MATERIAL = 0.1  # of the right pairs, or of the wrong ones, that the pooled counts must then overstate or hide
_LEAST = 0.002  # the same, as a share of all the pairs
_SHARED = 0.25  # of the chains' mean disagreement, below which two of them are in the same mode
_LISTED = 16_000_000  # pairs, up to which those that no chain visited are listed too
_TIE_BREAK = 1e-3  # the weight that the counts keep, so that the likeliest input stays the likeliest


def are_stuck(matchings: Tensor, groups: Groups) -> bool:
    """Whether the chains, (draws, chains, N), keep to matchings of their own enough to distort the pooled counts.

    Two chains that agree far better than the rest have found one mode of a few. All the pairs then go with the mode, so
    they are no sample to calibrate by.
    """
    draws, chains, _ = matchings.shape
    if draws < 2 or chains < 2 or groups.largest == 1:
        return False
    held = _some(matchings)[..., groups.sizes[groups.of_input] > 1]
    early, late = held[: len(held) // 2], held[-(len(held) // 2) :]
    # (shift, chain, input): how often a chain has the pair that the chain so many places before it has later.
    same = torch.stack([(early == late.roll(shift, 1)).double().mean(0) for shift in range(held.shape[1])])
    by_chains = same[0].mean(1) - same[1:].mean(2)
    if by_chains.min() < _SHARED * by_chains.mean():
        return False
    between = same[1:].mean((0, 1))
    excess = same[0].mean(0) - between
    reproduced = float(between.mean())
    is_material = float(excess.mean()) / chains > max(_MATERIAL * min(reproduced, 1 - reproduced), _LEAST)
    return is_material and float(excess.mean()) > _ERRORS * float(excess.std()) / len(excess) ** 0.5


def reproduced(pairs: PairProbabilities, matchings: Tensor, groups: Groups, all_possible: bool) -> PairProbabilities:
    """`pairs`, calibrated by leaving out one of the chains of `matchings` (draws, chains, N) at a time.

    Groups of like sizes share one rising map from frequency to probability. Each output keeps its probability of having
    a partner. What its pairs lose goes to the inputs that no chain gave it, which are listed if `all_possible`.
    """
    rows = groups.rows
    outputs, inputs, frequencies = (part.cpu().numpy() for part in pairs)
    is_pair = inputs < rows
    sizes = groups.sizes[groups.of_output].cpu().numpy()
    partnered = np.bincount(outputs, frequencies * is_pair, rows)
    frequencies = np.where(is_pair, frequencies / partnered[outputs].clip(min=1e-300), frequencies)
    holders = invert(_some(matchings)).cpu().numpy()

    chances = frequencies.copy()
    classes = np.ceil(np.log2(sizes))
    for size_class in np.unique(classes[sizes > 1]):
        members = classes == size_class
        seen, true = _calibration(holders[..., members], int(sizes[members].sum()), rows)
        chosen = is_pair & members[outputs]
        chances[chosen] = (1 - _TIE_BREAK) * np.interp(frequencies[chosen], seen, true)
        chances[chosen] += _TIE_BREAK * frequencies[chosen]
    listed = np.bincount(outputs, chances * is_pair, rows)
    left_out = sizes - np.bincount(outputs, is_pair, rows)
    least = np.ones(rows)
    np.minimum.at(least, outputs[is_pair], chances[is_pair])
    unseen = ((1 - listed) / left_out.clip(min=1)).clip(0, (1 - _TIE_BREAK) * least)  # for each pair that no chain had
    scales = partnered / (listed + left_out * unseen).clip(min=1e-300)
    parts = [(outputs, inputs, np.where(is_pair, chances * scales[outputs], chances))]
    if all_possible and rows * groups.largest <= _LISTED:
        every = groups.all_pairs().cpu().numpy() * rows + np.arange(rows)
        new_outputs, new_inputs = np.divmod(np.setdiff1d(every, (outputs * rows + inputs)[is_pair]), rows)
        parts.append((new_outputs, new_inputs, (unseen * scales)[new_outputs]))
    columns = [np.concatenate(column) for column in zip(*parts, strict=True)]
    return PairProbabilities(*(torch.from_numpy(column[columns[2] > 0]).to(matchings.device) for column in columns))


def _some(matchings: Tensor) -> Tensor:
    matchings = matchings[:, :_CHAINS]
    count = min(len(matchings), _DRAWS, max(_ENTRIES // matchings[0].numel(), 2))
    return matchings[torch.linspace(0, len(matchings) - 1, count, device=matchings.device).long()]


def _calibration(holders: np.ndarray, pairs: int, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Frequencies from 0 in the other chains, and how often one chain has such pairs, by isotonic regression.

    `holders` (draws, chains, outputs) are the inputs of some outputs, which have so many possible `pairs` in all.
    """
    from sklearn.isotonic import isotonic_regression

    draws, chains, outputs = holders.shape
    codes, places = np.unique(np.arange(outputs) * rows + holders, return_inverse=True)
    places = places.reshape(holders.shape)
    counts = np.stack([np.bincount(places[:, chain].ravel(), minlength=len(codes)) for chain in range(chains)])
    in_others = (counts.sum(0) - counts).ravel()
    offered = np.bincount(in_others).astype(float)
    offered[0] += chains * (pairs - len(codes))
    taken = np.bincount(in_others, counts.ravel() / draws)
    levels = np.flatnonzero(offered)
    true = isotonic_regression(taken[levels] / offered[levels], sample_weight=offered[levels])
    return levels / (draws * (chains - 1)), true
