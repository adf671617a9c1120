"""What the ranks of a job found by MCMC, put together."""

from __future__ import annotations

from dataclasses import fields, replace
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from pyro_shuffle.compat import tree_map
from pyro_shuffle.infer.estimate import Chains
from pyro_shuffle.infer.mcmc.record import divergences
from pyro_shuffle.matching.counts import PairProbabilities
from pyro_shuffle.ops.sums import index_add
from pyro_shuffle.runtime.ranks import Ranks


def joined(own: Chains, ranks: Ranks, count: int) -> Chains:
    """The `count` chains of all the ranks as one estimate. `own` holds this rank's."""
    sent = {field.name: getattr(own, field.name) for field in fields(own) if field.name != "target"}
    parts = [Chains(target=own.target, **received) for received in ranks.gather(sent)[:count]]
    first = parts[0]
    sizes = [len(part.points) for part in parts]
    shares = first.pairs.probabilities.new_tensor(sizes) / sum(sizes)

    def chained(field: str) -> Any:
        return tree_map(lambda *values: torch.cat(values), *(getattr(part, field) for part in parts))

    def side_by_side(*states: Tensor) -> Tensor:
        by_draw = [value.unflatten(0, (-1, size)) for value, size in zip(states, sizes, strict=True)]
        return torch.cat(by_draw, 1).flatten(0, 1)

    history = pd.concat([part.history for part in parts])
    draws = range(first.points.shape[1])
    history.index = pd.MultiIndex.from_product([range(sum(sizes)), draws], names=history.index.names)
    if "divergent" in history:  # which a rank lacks if only the others chose HMC
        history["divergent"] = history["divergent"].eq(True)
    imputed = None if first.imputed is None else shares.to(first.imputed) @ chained("imputed").view(len(parts), -1)
    notes = dict.fromkeys(note for part in parts for note in part.plan.notes)
    first.plan.notes = [*notes, f"the chains were spread over {len(parts)} rank(s); the updates shown are the first's"]
    return replace(
        first,
        history=history,
        findings=divergences(history),
        pairs=_averaged([part.pairs for part in parts], shares, len(own.target.rows)),
        imputed=imputed,
        states=tree_map(side_by_side, *(part.states for part in parts)),
        **{field: chained(field) for field in ("points", "predictors", "traces", "derived")},
    )


def _averaged(tables: list[PairProbabilities], shares: Tensor, rows: int) -> PairProbabilities:
    codes = torch.cat([table.outputs * (rows + 1) + table.inputs for table in tables])
    weighted = torch.cat([share * table.probabilities for share, table in zip(shares, tables, strict=True)])
    codes, inverse = codes.unique(return_inverse=True)
    probabilities = index_add(weighted.new_zeros(len(codes)), 0, inverse, weighted)
    return PairProbabilities(codes // (rows + 1), codes % (rows + 1), probabilities)
