"""Whole linked data sets: joint one-to-one matchings."""

from __future__ import annotations

import numpy as np
import pandas as pd
import torch
from torch import Generator, Tensor

from pyro_shuffle.data.rows import Rows
from pyro_shuffle.infer.engine import Engine
from pyro_shuffle.matching.counts import PairProbabilities
from pyro_shuffle.matching.probabilities import draw_matchings
from pyro_shuffle.ops.groups import invert
from pyro_shuffle.ops.noise import uniform
from pyro_shuffle.posterior.matches import labelled, observed_rows
from pyro_shuffle.posterior.owners import draw_owners
from pyro_shuffle.program.density import State
from pyro_shuffle.program.links import drawn_links
from pyro_shuffle.program.target import Target


def best_linkage(rows: Rows, pairs: PairProbabilities, matching: Tensor) -> Tensor:
    """Each output's input, or N for none, with the most of them right in expectation.

    If every pair is true, the answer is a whole matching, and `matching` makes sure that there is one.
    """
    outputs, inputs, probabilities = (part.cpu().numpy() for part in pairs)
    count = len(matching)
    if rows.candidates is not None:
        return torch.from_numpy(_best_links(rows, outputs, inputs, probabilities))
    known = invert(matching).cpu().numpy()
    # Any filler input is the right one for an output with no partner, and a missing output makes no link.
    filler = inputs >= rows.num_inputs
    if rows.mismatch is None:
        unmatched = np.bincount(outputs[filler], probabilities[filler], count)
        probabilities = np.where(filler, unmatched[outputs], probabilities)
    else:  # each output has a column of its own for no partner
        inputs = np.where(filler, count + outputs, inputs)
        known = count + np.arange(count)
    weights = np.concatenate([probabilities * observed_rows(rows)[outputs], np.zeros(count)])
    chosen = _assigned(np.r_[outputs, np.arange(count)], np.r_[inputs, known], weights)
    return torch.from_numpy(chosen).long().clamp(max=count)


def _assigned(down: np.ndarray, across: np.ndarray, gains: np.ndarray) -> np.ndarray:
    """Each row's own column, for the greatest sum in the sparse table that has `gains` at those places."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import min_weight_full_bipartite_matching

    graph = coo_array((gains, (down.astype(np.int32), across.astype(np.int32)))).tocsr()
    graph.data = np.round(2e6 - 1e6 * graph.data)  # whole positive costs, on which the solver always ends
    return min_weight_full_bipartite_matching(graph)[1]


def _best_links(rows: Rows, outputs: np.ndarray, inputs: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """The same for a linker's pairs. The solver is slow on many rows, so it gets only those in real doubt."""
    is_link = inputs < rows.num_inputs
    gains = probabilities - np.bincount(outputs, probabilities * ~is_link)[outputs]
    kept = np.flatnonzero(is_link & (gains > 0) & observed_rows(rows)[outputs])
    kept = kept[np.argsort(-gains[kept], kind="stable")]
    outputs, inputs, gains = outputs[kept], inputs[kept], gains[kept]
    holders = np.full(len(rows), len(rows))
    # A link that gains more than the best rivals of both its records together is in the best linkage.
    rivals = np.zeros(len(gains))
    for side in (outputs, inputs):
        is_best = ~pd.Series(side).duplicated().to_numpy()
        second = np.zeros(len(rows))
        np.maximum.at(second, side[~is_best], gains[~is_best])
        rivals += np.where(is_best, second[side], np.inf)
    is_sure = gains > rivals
    holders[outputs[is_sure]] = inputs[is_sure]

    is_open = ~np.isin(outputs, outputs[is_sure]) & ~np.isin(inputs, inputs[is_sure])
    if is_open.any():
        (down, of_output), (across, of_input) = (
            np.unique(side[is_open], return_inverse=True) for side in (outputs, inputs)
        )
        own = np.arange(len(down))  # each output has a column of its own for no partner
        chosen = _assigned(np.r_[of_output, own], np.r_[of_input, len(across) + own], np.r_[gains[is_open], 0 * own])
        holders[down] = np.append(across, len(rows))[chosen.clip(max=len(across))]
    return holders


def draw_linkages(
    target: Target, engine: Engine, states: State, count: int, fresh: bool, generator: Generator
) -> Tensor:
    """(count, N) posterior draws of each output's input, or N for none."""
    order = torch.randperm(len(states.point), generator=generator, device=states.point.device)[:count].tolist()
    copies = [len(range(place, count, len(order))) for place in range(len(order))]
    if target.rows.is_linked:
        return draw_owners(target, engine, states.point[np.repeat(order, copies)], generator)
    # Stored matchings serve as they are if there are enough, and they are not to be `fresh`.
    redraw = target.rows.groups.largest > 1 and (fresh or count > len(order))
    may_be_false = target.rows.mismatch is not None
    if not (redraw or may_be_false):
        return invert(states.matching[np.repeat(order, copies)])
    quick = engine.quick_matchings(target, State(*(part[:1] for part in states))) if redraw and not fresh else None
    drawn = []
    for index, size in zip(order, copies, strict=True):
        if quick is None or may_be_false:
            scores = target.run(states.point[index]).pairs
        stored = states.matching[index]
        if redraw and target.rows.candidates is not None:
            matchings = drawn_links(target, states.point[index], stored, size, generator)
        elif quick is not None:
            matchings = quick(State(*(part[index, None] for part in states)), size, generator)
        else:
            matchings = draw_matchings(scores, size, stored, fresh, generator) if redraw else stored.expand(size, -1)
        holders = invert(matchings)
        if may_be_false:
            right = scores.right(matchings).gather(1, holders)
            holders = holders.masked_fill(uniform(right, generator) >= right, len(target.rows))
        drawn.append(holders)
    return torch.cat(drawn)


def linkage_table(rows: Rows, holders: Tensor) -> pd.DataFrame:
    """Each observed output's input in each of `holders` (n, N), under the user's labels."""
    outputs = np.flatnonzero(observed_rows(rows))
    inputs = holders.cpu().numpy()[:, outputs] % (len(rows) + 1)
    return pd.DataFrame(
        {
            "draw": np.repeat(np.arange(len(inputs)), len(outputs)),
            "output": labelled(np.tile(outputs, len(inputs)), rows.names.y.rows, rows.num_outputs),
            "input": labelled(inputs.ravel(), rows.names.x.rows, rows.num_inputs),
        }
    )
