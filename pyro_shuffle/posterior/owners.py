"""Whom the outputs of wrong links belong to. The fit itself only asks whether each link is right.

At a posterior draw, the links that are wrong deal their outputs out among themselves, within blocks. An output can also
belong to nobody in the table, at a rate that is sampled on the way.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Generator, Tensor

from pyro_shuffle.infer.engine import Engine
from pyro_shuffle.matching.counts import PairProbabilities
from pyro_shuffle.matching.swaps import swap_on_table
from pyro_shuffle.ops.exchange import host_seed
from pyro_shuffle.ops.groups import Groups
from pyro_shuffle.ops.noise import uniform
from pyro_shuffle.ops.sums import index_add
from pyro_shuffle.program.points import over_points
from pyro_shuffle.program.target import Target

MOST_WRONG = 512  # in a block whose owners are named
_FEWEST_DRAWS = 10
_MOST_DRAWS = 200
_ENTRIES = 30_000_000  # pairs that are scored, over all the draws
_GIBBS_SWEEPS = 4
_UNNAMED = -1  # an owner in too large a block


def log_ratios(target: Target, point: Tensor, inputs: Tensor, table: Tensor, generator: Generator) -> Tensor:
    """The log of how much likelier output `table[j, k]` is at `inputs[k]` than under the background."""
    scores = target.run_rows(point, inputs).pairs
    return scores.if_true(table) - scores.background(table)


def draw_owners(target: Target, engine: Engine, points: Tensor, generator: Generator) -> Tensor:
    """(E, N): each output's input under each of `points`. N is nobody, and -1 somebody in too large a block."""
    rows = target.rows
    assert rows.mismatch is not None and rows.mismatch.blocks is not None
    blocks = rows.mismatch.blocks
    random = np.random.default_rng(host_seed(generator))
    everyone = torch.arange(len(rows), device=points.device)
    owner_scores = engine.owner_scores(target)
    share = 0.5  # of the wrong links' outputs that belong to somebody in the table
    batches = over_points(lambda point: {"": target.run(point).pairs.right(everyone)}, points, len(rows))
    drawn = []
    for point, right in zip(points, (right for batch in batches for right in batch[""]), strict=True):
        is_wrong = uniform(point, generator, len(rows)) >= right
        owners = everyone.masked_fill(is_wrong, _UNNAMED)
        drawn.append(owners)
        wrong_in_block = torch.bincount(blocks, is_wrong.double())[blocks]
        wrong = everyone[is_wrong & (wrong_in_block <= MOST_WRONG)]
        if not len(wrong):
            continue
        codes = blocks[wrong].unique(return_inverse=True)[1].cpu()
        groups = Groups.build(codes, codes, torch.arange(len(codes), device="cpu"))
        table = wrong[groups.all_pairs()]
        logs = owner_scores(point, wrong, table, generator)
        logs = logs.masked_fill(table == wrong, -torch.inf)  # a wrong link's output is not its own
        holders, is_owned, share = _deal(logs.double().clamp(max=500).exp().cpu().numpy(), groups, share, random)
        owners[wrong[groups.outputs]] = wrong[holders].masked_fill(~is_owned.to(wrong.device), len(rows))
    return torch.stack(drawn)


def _deal(
    ratios: np.ndarray, groups: Groups, share: float, random: np.random.Generator
) -> tuple[Tensor, Tensor, float]:
    """The input at each position, whether it is the true owner, and a new `share` of outputs that have one.

    A pair's weight is `1 - share + share * ratio`, and the share has a uniform prior.
    """
    holders = groups.inputs[None]
    rounds = 2 * groups.largest + 4
    for _ in range(_GIBBS_SWEEPS):
        table = torch.from_numpy(np.log(1 - share + share * ratios))
        holders = swap_on_table(groups, table[None], holders, rounds, random.bit_generator)
        odds = share * ratios[groups.ranks.numpy(), holders[0].numpy()] / (1 - share)
        is_owned = random.random(len(odds)) * (1 + odds) < odds
        share = min(random.beta(1 + is_owned.sum(), 1 + (~is_owned).sum()), 1 - 1e-9)
    return holders[0], torch.from_numpy(is_owned), share


def with_owners(
    target: Target, engine: Engine, points: Tensor, pairs: PairProbabilities, generator: Generator
) -> PairProbabilities:
    """`pairs`, with each link's chance of being wrong shared among the owners that it is drawn to have."""
    rows = len(target.rows)
    is_link = pairs.outputs == pairs.inputs
    doubt = index_add(pairs.probabilities.new_zeros(rows), 0, pairs.outputs[~is_link], pairs.probabilities[~is_link])
    wrong_links = float(doubt.sum())
    entries_in_a_draw = max(wrong_links * min(wrong_links, MOST_WRONG), rows)
    count = int(min(max(_ENTRIES / entries_in_a_draw, _FEWEST_DRAWS), _MOST_DRAWS))
    places = torch.linspace(0, len(points) - 1, count, device=points.device).long()
    owners = draw_owners(target, engine, points[places], generator)

    everyone = torch.arange(rows, device=points.device)
    is_wrong = owners != everyone
    span = rows + 1  # a pair's code is output * span + owner
    codes, counts = (everyone * span + owners)[is_wrong & (owners != _UNNAMED)].unique(return_counts=True)
    outputs = codes // span
    others = PairProbabilities(outputs, codes % span, doubt[outputs] * counts / is_wrong.sum(0)[outputs])
    return PairProbabilities(*(torch.cat([old[is_link], new]) for old, new in zip(pairs, others, strict=True)))
