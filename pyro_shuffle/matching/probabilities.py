"""The posterior over matchings at one value of the sites: each pair's probability, and whole draws."""

from __future__ import annotations

import torch
from torch import Generator, Tensor

from pyro_shuffle.distributions.scores import PairScores
from pyro_shuffle.matching import limits
from pyro_shuffle.matching.counts import PairCounts, PairProbabilities
from pyro_shuffle.matching.exact import Matrices
from pyro_shuffle.matching.swaps import swapped

DRAWS = 1000
"""How many matchings are counted in groups that are too large to sum over."""

_ROUNDS_BETWEEN_COUNTS = 8
_ROUNDS = 10  # of swaps in one call
_CALLS_BETWEEN_DRAWS = 10
_CALLS_TO_SETTLE = 100


def pair_probabilities(scores: PairScores, matching: Tensor, generator: Generator) -> PairProbabilities:
    """Exact in small groups. In the others they are counted over swaps that start at `matching`."""
    groups = scores.groups
    parts = []
    if min(groups.blocks) <= limits.ONCE:
        parts += _exact_probabilities(scores)
    if groups.largest > limits.ONCE:
        counted = _counted_probabilities(scores, matching, generator)
        in_large_group = groups.sizes[groups.of_output[counted.outputs]] > limits.ONCE
        parts.append(PairProbabilities(*(column[in_large_group] for column in counted)))
    return PairProbabilities(*(torch.cat(column) for column in zip(*parts, strict=True)))


def _exact_probabilities(scores: PairScores) -> list[PairProbabilities]:
    groups = scores.groups
    sizes = [size for size in groups.blocks if size <= limits.ONCE]
    table = groups.all_pairs(max(sizes))
    marginals = Matrices.cut(groups, scores(table).double(), sizes).marginals()[0]
    right = None if scores.rows.mismatch is None else scores.right(table)
    parts = []
    for size in sizes:
        block = groups.blocks[size]
        probabilities = block.logits(marginals)
        if right is not None:
            no_partner = (probabilities * (1 - block.logits(right))).sum(1).flatten()
            outputs = block.outputs.flatten()
            parts.append(PairProbabilities(outputs, torch.full_like(outputs, groups.rows), no_partner))
            probabilities = probabilities * block.logits(right)
        columns = torch.broadcast_tensors(block.outputs[:, None], block.inputs[..., None], probabilities)
        parts.append(PairProbabilities(*(column.flatten() for column in columns)))
    return parts


def _counted_probabilities(scores: PairScores, matching: Tensor, generator: Generator) -> PairProbabilities:
    counts = PairCounts(scores.groups)
    for _ in range(DRAWS // 4):  # warm-up
        matching = swapped(scores, matching, _ROUNDS_BETWEEN_COUNTS, generator)
    for _ in range(DRAWS):
        matching = swapped(scores, matching, _ROUNDS_BETWEEN_COUNTS, generator)
        right = None if scores.rows.mismatch is None else scores.right(matching[None])
        counts.add(matching[None], right)
    return counts.pairs()


def draw_matchings(scores: PairScores, count: int, start: Tensor, settle: bool, generator: Generator) -> Tensor:
    """(count, N) draws: exact in small groups, and otherwise by swaps from the matching `start`.

    With `settle`, that is not itself a posterior draw, so the swaps first run for longer.
    """
    if scores.groups.largest <= limits.REPEATEDLY:
        return Matrices.of(scores).draw(generator, (count,))
    matching = start
    drawn: list[Tensor] = []
    for _ in range(count):
        for _ in range(_CALLS_TO_SETTLE if settle and not drawn else _CALLS_BETWEEN_DRAWS):
            matching = swapped(scores, matching, _ROUNDS, generator)
        drawn.append(matching)
    return torch.stack(drawn)
