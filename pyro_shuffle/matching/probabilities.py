"""The posterior over matchings at one value of the sites: each pair's probability, and whole draws."""

from __future__ import annotations

import torch
from torch import Generator, Tensor

from pyro_shuffle.distributions.scores import PairScores
from pyro_shuffle.matching import limits
from pyro_shuffle.matching.counts import PairCounts, PairProbabilities, most_kept, top_by_output
from pyro_shuffle.matching.exact import Matrices
from pyro_shuffle.matching.swaps import swapped
from pyro_shuffle.matching.tied import Tied
from pyro_shuffle.ops.sums import index_add

DRAWS = 1000
"""How many matchings are counted in groups that are too large to sum over."""

_ROUNDS_BETWEEN_COUNTS = 8
_ROUNDS = 10  # of swaps in one call
_CALLS_BETWEEN_DRAWS = 10
_CALLS_TO_SETTLE = 100


def pair_probabilities(scores: PairScores, matching: Tensor, generator: Generator) -> PairProbabilities:
    """Exact in small groups, or with few distinct outputs. Otherwise they are counted over swaps from `matching`."""
    groups = scores.groups
    if limits.can_sum_ties(groups, limits.TIES_ONCE):
        return _tied_probabilities(scores)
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


def _tied_probabilities(scores: PairScores) -> PairProbabilities:
    """Equal outputs share an input's chance of having their value. Each keeps only its likeliest inputs."""
    groups = scores.groups
    table = groups.distinct_pairs()
    marginals = Tied(groups, scores(table).double()).marginals()[0]
    shared_by = torch.bincount(groups.ties)
    values = groups.ties[table].flatten()
    chances = marginals.flatten() / shared_by[values]
    right = scores.right(table).flatten()
    kept = top_by_output(values, chances * right, most_kept(groups.rows))
    kept = kept[chances[kept] > 0]

    copies = shared_by[values[kept]]
    entries = kept.repeat_interleave(copies)
    places = torch.arange(len(entries), device=kept.device) - (copies.cumsum(0) - copies).repeat_interleave(copies)
    outputs = groups.outputs[(shared_by.cumsum(0) - shared_by)[values[entries]] + places]
    found = PairProbabilities(outputs, entries % groups.rows, (chances * right)[entries])
    if scores.rows.mismatch is None:
        return found
    no_partner = index_add(chances.new_zeros(len(shared_by)), 0, values, chances * (1 - right))[groups.ties]
    alone = (groups.outputs, torch.full_like(groups.outputs, groups.rows), no_partner[groups.outputs])
    return PairProbabilities(*(torch.cat(column) for column in zip(found, alone, strict=True)))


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
    """(count, N) draws: exact in small groups or with few distinct outputs, and otherwise by swaps from `start`.

    With `settle`, that is not itself a posterior draw, so the swaps first run for longer.
    """
    if limits.can_sum_ties(scores.groups, limits.TIES_REPEATEDLY):
        return Tied.of(scores).draw(generator, (count,))
    if scores.groups.largest <= limits.REPEATEDLY:
        return Matrices.of(scores).draw(generator, (count,))
    matching = start
    drawn: list[Tensor] = []
    for _ in range(count):
        for _ in range(_CALLS_TO_SETTLE if settle and not drawn else _CALLS_BETWEEN_DRAWS):
            matching = swapped(scores, matching, _ROUNDS, generator)
        drawn.append(matching)
    return torch.stack(drawn)
