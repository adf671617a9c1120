"""The chains' first matchings.

A chain soon fits its own matching so well that it keeps it. With too few groups for their means to start it near the
right one, message passing finds that first.
"""

from __future__ import annotations

import torch
from torch import Generator, Tensor

from pyro_shuffle.matching.starts import group_mean_matchings, well_grouped
from pyro_shuffle.ncfr.reader import Reader
from pyro_shuffle.ncfr.start import guess_noise, noise_edge
from pyro_shuffle.ops.assignment import best_matching
from pyro_shuffle.ops.noise import gumbel
from pyro_shuffle.ops.propagation import propagate
from pyro_shuffle.program.target import Target

_PAIRS = 4_000_000  # that are held, with every group padded to the largest
_OPERATIONS = 2e9  # in one iteration
_DIRECTIONS = 128  # of the inputs
_SIGNALS = 64
_INFORMATIVE = 2.0  # times as many right pairs as chance gives, from which the messages are taken to have found some


def first_matchings(target: Target, chains: int, generator: Generator) -> Tensor:
    """(chains, N), each a draw of its own."""
    rows = target.rows
    groups = rows.groups
    if groups.largest == 1 or well_grouped(rows) or groups.count * groups.largest**2 > _PAIRS:
        return group_mean_matchings(rows, chains, generator)
    model = Reader(target)
    x = _directions(model.x if rows.real is None else model.x * rows.real[:, None])
    signals = _signals(model.y.T)
    operations = groups.count * groups.largest * signals.shape[1] * x.shape[1] ** 2
    if signals.shape[1] < 2 or operations > _OPERATIONS:
        return group_mean_matchings(rows, chains, generator)

    steps = torch.arange(groups.largest, device=x.device)
    real = steps < groups.sizes[:, None]
    positions = (groups.starts[:, None] + steps) * real
    inputs = groups.inputs[positions]
    outputs = groups.outputs[positions]
    pairs = propagate(x[inputs] * real[..., None], signals[outputs] * real[..., None], real)
    # By chance, each group has one right pair.
    if not (pairs.isfinite().all() and pairs[real].square().sum() > _INFORMATIVE * groups.count):
        return group_mean_matchings(rows, chains, generator)

    matchings = []
    for _ in range(chains):  # the best matching under Gumbel noise is close to a draw
        drawn = outputs.gather(1, best_matching(pairs.log() + gumbel(pairs, generator)))
        matchings.append(groups.pair(inputs[real], drawn[real]))
    return torch.stack(matchings)


def _directions(x: Tensor) -> Tensor:
    """(N, d): the inputs along their leading principal axes."""
    left, lengths, _ = torch.linalg.svd(x, full_matrices=False)
    x = (left * lengths)[:, :_DIRECTIONS]
    return x / x.square().mean().sqrt().clamp(min=1e-12)


def _signals(y: Tensor) -> Tensor:
    """(N, K): the outputs' principal components that stand out from noise. The others would only mislead."""
    y = y - y.mean(0)
    y = y / y.square().mean(0).sqrt().clamp(min=1e-12)
    left, lengths, _ = torch.linalg.svd(y / guess_noise(y.T[None]), full_matrices=False)
    return left[:, lengths > noise_edge(*y.shape)][:, :_SIGNALS] * len(y) ** 0.5
