"""Whom the outputs of wrong links belong to. The fit itself only asks whether each link is right.

At a posterior draw, the links that are wrong deal their outputs out among themselves, within blocks. An output can also
belong to nobody in the table, at a rate that is sampled on the way.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Generator, Tensor

from pyro_shuffle.distributions.mismatch import Mismatched
from pyro_shuffle.distributions.outputs import pair_log_prob
from pyro_shuffle.infer.engine import Engine
from pyro_shuffle.matching.counts import PairProbabilities
from pyro_shuffle.ops.groups import Groups
from pyro_shuffle.ops.noise import uniform
from pyro_shuffle.program.target import Target

MOST_WRONG = 512  # in a block whose owners are named
_DRAWS, _ENTRIES = 200, 30_000_000


def log_ratios(target: Target, point: Tensor, inputs: Tensor, table: Tensor, generator: Generator) -> Tensor:
    """The log of how much likelier output `table[j, k]` is at `inputs[k]` than under the background."""
    part = target.run_rows(point, inputs)
    assert isinstance(part.fn, Mismatched)  # or no link would be wrong
    return pair_log_prob(part.fn.fn, part.rows, table) - part.fn.background(table)


def draw_owners(target: Target, engine: Engine, points: Tensor, generator: Generator) -> Tensor:
    """(E, N): each output's input under each of `points`. N is nobody, and -1 somebody in too large a block."""
    rows, links = target.rows, target.rows.mismatch
    assert links is not None and links.blocks is not None
    random = np.random.default_rng(int(torch.randint(2**62, (), generator=generator, device=points.device)))
    everyone, share, drawn = torch.arange(len(rows), device=points.device), 0.5, []
    score = engine.owner_scores(target)
    for point in points:
        run = target.run(point)
        wrong = uniform(point, generator, len(rows)) >= run.right(everyone)
        drawn.append(everyone.masked_fill(wrong, -1))
        sizes = torch.bincount(links.blocks, wrong.double())
        some = everyone[wrong & (sizes[links.blocks] <= MOST_WRONG)]
        if not len(some):
            continue
        codes = links.blocks[some].unique(return_inverse=True)[1].cpu()
        groups = Groups.build(codes, codes, torch.arange(len(codes), device="cpu"))
        table = some[groups.all_pairs()]
        logs = score(point, some, table, generator)
        ratios = logs.masked_fill(table == some, -torch.inf).double().clamp(max=500).exp().cpu().numpy()
        holders, owned, share = _deal(ratios, groups, share, random)
        drawn[-1][some[groups.outputs]] = some[holders].masked_fill(~torch.from_numpy(owned).to(some.device), len(rows))
    return torch.stack(drawn)


def _deal(
    ratios: np.ndarray, groups: Groups, share: float, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, float]:
    """The input at each position, whether it is the true owner, and a new `share` of outputs that have one."""
    from pyro_shuffle.ops._swaps_numba import swap_table

    holders, rounds = groups.inputs.numpy()[None].copy(), 2 * groups.largest + 4
    for _ in range(4):
        bits = random.bit_generator.random_raw((*holders.shape, rounds))
        swap_table(np.log(1 - share + share * ratios)[None], holders, groups.starts.numpy(), groups.sizes.numpy(), bits)
        odds = share * ratios[groups.ranks.numpy(), holders[0]] / (1 - share)
        owned = random.random(len(odds)) * (1 + odds) < odds
        share = min(random.beta(1 + owned.sum(), 1 + (~owned).sum()), 1 - 1e-9)
    return holders[0], owned, share


def with_owners(
    target: Target, engine: Engine, points: Tensor, pairs: PairProbabilities, generator: Generator
) -> PairProbabilities:
    """`pairs`, with each link's chance of being wrong shared among the owners that it is drawn to have."""
    (outputs, inputs, probabilities), rows = pairs, len(target.rows)
    own = outputs == inputs
    doubt = probabilities.new_zeros(rows).index_add(0, outputs[~own], probabilities[~own])
    count = int(min(max(_ENTRIES / max(float(doubt.sum()) * min(float(doubt.sum()), MOST_WRONG), rows), 10), _DRAWS))
    places = torch.linspace(0, len(points) - 1, count, device=points.device).long()
    owners, steps = draw_owners(target, engine, points[places], generator), torch.arange(rows, device=points.device)
    wrong = owners != steps
    codes, counts = (steps * (rows + 1) + owners)[wrong & (owners >= 0)].unique(return_counts=True)
    named = codes // (rows + 1)
    found = named, codes % (rows + 1), doubt[named] * counts / wrong.sum(0)[named]
    outputs, inputs, probabilities = (torch.cat([old[own], new]) for old, new in zip(pairs, found, strict=True))
    return PairProbabilities(outputs, inputs, probabilities)
