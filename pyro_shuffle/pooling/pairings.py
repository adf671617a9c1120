"""Pairings from a linking model's chains, and the user's model on data whose pairs are known.

A *pairing* is a table (N,) of each input's output. Unlike a matching, it may give an input none, by the number N.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Generator, Tensor
from torch.distributions import Distribution

from pyro_shuffle.data.rows import Outputs, Rows
from pyro_shuffle.distributions.mismatch import of_true_pairs
from pyro_shuffle.distributions.ranked import RankedOutputs
from pyro_shuffle.distributions.ranked_survival import RankedSurvival
from pyro_shuffle.distributions.zeros import ExtraZeros
from pyro_shuffle.infer.estimate import Chains
from pyro_shuffle.models.group_effects import groups_of
from pyro_shuffle.ops.noise import uniform
from pyro_shuffle.pooling.wrong_links import SIMULATIONS, Dealer
from pyro_shuffle.posterior.values import evenly
from pyro_shuffle.program.density import State
from pyro_shuffle.program.points import over_points
from pyro_shuffle.program.target import Target
from pyro_shuffle.tables.formulas.design import GroupEffect

_FEWEST_BLOCKS = 10  # of a linked table, or levels, for them to be the clusters
_SMALL_LEVEL = 30  # rows, on average


class Tables(Protocol):
    """M pairings as a chain's state holds them. A tensor (M, N) is such."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: Any, /) -> Tensor: ...


class Pairings(NamedTuple):
    """M draws of each of the linking model's chains. Every tensor has the shape (M, chains, ...)."""

    states: State  # the linking model's
    tables: Tensor


def states_by_draw(linking: Chains, most: int | None = None) -> State:
    """(M, chains, ...): the states that the chains kept, or at `most` so many of each chain's."""
    states = State(*(part.unflatten(0, (-1, len(linking.points))) for part in linking.states))
    if most is None or len(states.point) <= most:
        return states
    return State(*(evenly(part, most) for part in states))


def drawn_pairings(linking: Chains, count: int, generator: Generator) -> Pairings:
    """Up to `count` from each chain. Each pair that may be false is drawn to be so or not, and if so is undone."""
    target = linking.target
    rows = target.rows
    states = states_by_draw(linking, count)
    tables = states.matching
    if rows.real is not None:
        tables = tables.masked_fill(~rows.real, len(rows))
    if rows.mismatch is None:
        return Pairings(states, tables)
    assert rows.y is not None
    dealer = Dealer(_on_a_line(_true_pairs(linking), rows.y)) if deals_wrong_links(linking) else None

    def judged(point: Tensor, matching: Tensor, table: Tensor) -> dict[str, Tensor]:
        run = target.run(point)
        found = {"table": table, "right": run.pairs.right(matching)}
        if dealer is not None:
            fn = of_true_pairs(run.fn)
            found["simulated"] = _on_a_line(fn, fn.sample(torch.Size([SIMULATIONS])))
        return found

    undone = (tables.clone() if rows.real is None else tables).flatten(0, 1)  # written over, to save memory
    done = 0
    points, matchings = (part.flatten(0, 1) for part in states)
    for part in over_points(judged, points, len(rows), matchings, undone):
        is_false = uniform(part["right"], generator) >= part["right"]
        if dealer is None:
            new = part["table"].masked_fill(is_false, len(rows))
        else:
            deal = partial(dealer.deal, generator=generator)
            new = torch.stack(list(map(deal, part["table"], is_false, part["simulated"])))
        undone[done : done + len(new)] = new
        done += len(new)
    return Pairings(states, undone.view_as(tables))


def deals_wrong_links(linking: Chains) -> bool:
    """Whether the rows of wrong links get new outputs. Only a flexible linking model is trusted to suggest them."""
    flexible = RankedOutputs | RankedSurvival | ExtraZeros
    rows = linking.target.rows
    return (rows.is_linked or rows.candidates is not None) and isinstance(_true_pairs(linking), flexible)


def _true_pairs(linking: Chains) -> Distribution:
    return of_true_pairs(linking.target.run(linking.states.point[0]).fn)


def _on_a_line(fn: Distribution, outputs: Tensor) -> Tensor:
    """One number for each of `fn`'s `outputs`, in whose order they are dealt."""
    return fn.levels.on_a_line(outputs) if isinstance(fn, RankedSurvival) else outputs


def paired_target(target: Target, rows: Rows, matching: Tensor, complete: bool = False) -> Target:
    """The model with no site for false pairs, on `rows` in groups of one. It scores any pairing as a paired table.

    If the pairings are `complete`, each giving every input an output, faster kernels may serve.
    """
    assert rows.outputs is not None
    outputs = Outputs(rows.outputs.values, rows.outputs.observed, None, rows.outputs.partial)
    if not complete and (rows.real is not None or rows.mismatch is not None):
        observed = torch.ones_like(outputs.values, dtype=torch.bool) if outputs.observed is None else outputs.observed
        outputs = outputs._replace(
            values=torch.cat([outputs.values, outputs.values[:1]]),
            observed=torch.cat([observed, torch.zeros_like(observed[:1])]),
        )
    paired = replace(rows.paired_by(matching), outputs=outputs, real=None, mismatch=None)
    return Target.unchecked(target.program, paired, target.per_row, target.over_rows)


def clusters(rows: Rows) -> Tensor:
    """(N,) codes of the sets of inputs whose scores may be related: small levels, if those hold whole blocks."""
    blocks = _blocks(rows)
    real = rows.num_inputs
    for group in with_small_levels(rows):
        own = rows.extras[group.level_extra][:real]
        of_block = torch.zeros_like(blocks).scatter_reduce(0, blocks[:real], own, "amax")
        if torch.equal(of_block[blocks[:real]], own):
            return of_block[blocks]
    return blocks


def with_small_levels(rows: Rows) -> list[GroupEffect]:
    """The group effects that follow their rows' noise, and so hide a part of each row's score. The finest is first."""
    fewest = max(_FEWEST_BLOCKS, rows.num_inputs / _SMALL_LEVEL)
    small = [group for group in groups_of(rows) if len(group.levels) >= fewest]
    return sorted(small, key=lambda group: -len(group.levels))


def _blocks(rows: Rows) -> Tensor:
    """(N,) codes of the sets of inputs whose outputs may be alike: the groups, or a linked table's blocks."""
    if rows.candidates is not None:  # a pairing of theirs has only the real inputs, and each stands alone
        return torch.arange(rows.num_inputs, device=rows.x.device)
    if rows.mismatch is not None and rows.mismatch.blocks is not None:
        blocks, codes = rows.mismatch.blocks.unique(return_inverse=True)
        if len(blocks) >= _FEWEST_BLOCKS:
            return codes
    return rows.groups.of_input
