"""How likely each input is to be each output's partner."""

from __future__ import annotations

import torch
from torch import Tensor

from pyro_shuffle.matching.counts import PairCounts, PairProbabilities
from pyro_shuffle.ops.permanent import log_permanent_and_marginals
from pyro_shuffle.ops.swaps import pairings, swap, swap_noise
from pyro_shuffle.program.target import Run

EXACT_UP_TO = 16
DRAWS = 1000


def swapped(run: Run, matching: Tensor, rounds: int, generator: torch.Generator) -> Tensor:
    """One matching after some rounds of Metropolis swaps."""
    pairing, uniforms = swap_noise(run.rows.groups, 1, rounds, run.log_prior.dtype, generator)
    return swap(run.pairs, matching, pairings(run.rows.groups, pairing), uniforms[0])


def pairs_at(run: Run, matching: Tensor, generator: torch.Generator) -> PairProbabilities:
    """Outputs, inputs and their probabilities under one run: exact in small groups, by swaps in the others."""
    groups = run.rows.groups
    blocks = {size: block for size, block in groups.blocks.items() if size <= EXACT_UP_TO}
    parts, doubtful = [], run.rows.mismatch is not None
    if blocks:
        table = groups.all_pairs(max(blocks))
        pairs, right = run.pairs(table).double(), run.right(table) if doubtful else None
        for block in blocks.values():
            marginals = log_permanent_and_marginals(block.logits(pairs))[1]
            if right is not None:
                alone, marginals = (marginals * (1 - block.logits(right))).sum(1), marginals * block.logits(right)
                parts.append(
                    [block.outputs.flatten(), block.outputs.new_full((alone.numel(),), groups.rows), alone.flatten()]
                )
            found = torch.broadcast_tensors(block.outputs[:, None], block.inputs[..., None], marginals)
            parts.append([part.flatten() for part in found])
    if groups.largest > EXACT_UP_TO:
        counts = PairCounts(groups)
        for draw in range(-DRAWS // 4, DRAWS):
            matching = swapped(run, matching, 8, generator)
            if draw >= 0:
                counts.add(matching[None], run.right(matching[None]) if doubtful else None)
        sampled = counts.pairs()
        large = groups.sizes[groups.of_output[sampled[0]]] > EXACT_UP_TO
        parts.append([part[large] for part in sampled])
    outputs, inputs, probabilities = (torch.cat(column) for column in zip(*parts, strict=True))
    return PairProbabilities(outputs, inputs, probabilities)
