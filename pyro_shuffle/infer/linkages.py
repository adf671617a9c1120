"""Whole linked data sets: joint one-to-one matchings."""

from __future__ import annotations

import numpy as np
import pandas as pd
import torch
from torch import Generator, Tensor

from pyro_shuffle.data import Data
from pyro_shuffle.infer.density import State
from pyro_shuffle.infer.matches import labelled, observed_rows
from pyro_shuffle.infer.target import Target
from pyro_shuffle.ops.groups import invert
from pyro_shuffle.ops.permanent import sample_matchings
from pyro_shuffle.ops.swaps import pairings, swap, swap_noise

_EXACT_UP_TO = 12
_ROUNDS = 100


def best_linkage(data: Data, pairs: tuple[Tensor, Tensor, Tensor], matching: Tensor) -> Tensor:
    """The matching with the most correct links in expectation. `matching` makes sure that there is one."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import min_weight_full_bipartite_matching

    outputs, inputs, probabilities = (part.cpu().numpy() for part in pairs)
    rows, known = len(matching), matching.cpu().numpy()
    # Any filler input is the right one for an output with no partner, and a missing output makes no link.
    filler = inputs >= data._num_inputs
    unmatched = np.bincount(outputs[filler], probabilities[filler], rows)
    probabilities = np.where(filler, unmatched[outputs], probabilities) * observed_rows(data)[outputs]
    weights = np.concatenate([probabilities, np.zeros(rows)])
    graph = coo_array((weights, (np.r_[inputs, np.arange(rows)], np.r_[outputs, known])), (rows, rows)).tocsr()
    graph.data = np.round(2e6 - 1e6 * graph.data)  # whole positive costs, on which the solver always ends
    graph.indices, graph.indptr = graph.indices.astype(np.int32), graph.indptr.astype(np.int32)
    return torch.from_numpy(min_weight_full_bipartite_matching(graph)[1]).long()


def draw_linkages(target: Target, states: State, count: int, fresh: bool, generator: Generator) -> Tensor:
    """(count, N) posterior matchings. Stored ones are used as they are if there are enough and they are not `fresh`."""
    stored = len(states.point)
    if target.data._groups.largest == 1:
        return states.matching[:1].expand(count, -1)
    order = torch.randperm(stored, generator=generator, device=states.point.device)
    if count <= stored and not fresh:
        return states.matching[order[:count]]
    groups, drawn = target.data._groups, []
    for place, index in enumerate(order[:count].tolist()):
        run, matching = target.run(states.point[index]), states.matching[index]
        copies = len(range(place, count, stored))
        if groups.largest <= _EXACT_UP_TO:
            pairs, matchings = run.pairs(groups.all_pairs()), matching.repeat(copies, 1)
            for block in groups.blocks.values():
                draws = sample_matchings(block.logits(pairs), (copies,), generator)
                matchings[:, block.inputs] = block.outputs_at(draws)
            drawn.append(matchings)
            continue
        for copy in range(copies):
            for _ in range((10 if fresh and not copy else 1) * _ROUNDS // 10):
                pairing, uniforms = swap_noise(groups, 1, 10, states.point.dtype, generator)
                matching = swap(run.pairs, matching, pairings(groups, pairing), uniforms[0])
            drawn.append(matching[None])
    return torch.cat(drawn)


def linkage_table(data: Data, matchings: Tensor) -> pd.DataFrame:
    """Each observed output's input in each of `matchings` (n, N), under the user's labels."""
    outputs = np.flatnonzero(observed_rows(data))
    inputs = invert(matchings).cpu().numpy()[:, outputs]
    return pd.DataFrame(
        {
            "draw": np.repeat(np.arange(len(inputs)), len(outputs)),
            "output": labelled(np.tile(outputs, len(inputs)), data._y_labels.rows, data._num_outputs),
            "input": labelled(inputs.ravel(), data._x_labels.rows, data._num_inputs),
        }
    )
