"""What the ranks of a job found by MCMC, put together."""

from __future__ import annotations

from typing import Any

import pandas as pd
import torch
from torch.utils._pytree import tree_map

from pyro_shuffle.infer.estimate import Estimate
from pyro_shuffle.infer.mcmc.record import divergences


def joined(parts: list[Estimate], rows: int) -> Estimate:
    """The chains of several ranks as one estimate."""
    first, sizes = parts[0], [len(part.points) for part in parts]

    def chained(field: str) -> Any:
        return tree_map(lambda *values: torch.cat(values), *(getattr(part, field) for part in parts))

    history = pd.concat([part.history for part in parts])
    history.index = pd.MultiIndex.from_product(
        [range(sum(sizes)), range(first.points.shape[1])], names=history.index.names
    )
    if "divergent" in history:  # which a rank lacks if only the others fell back to HMC
        history["divergent"] = history["divergent"].eq(True)
    outputs, inputs, frequencies = chained("pairs")
    shares = frequencies.new_tensor(sizes) / sum(sizes)
    frequencies *= shares.repeat_interleave(inputs.new_tensor([len(part.pairs[0]) for part in parts if part.pairs]))
    codes, inverse = (outputs * (rows + 1) + inputs).unique(return_inverse=True)
    pairs = (
        codes // (rows + 1),
        codes % (rows + 1),
        frequencies.new_zeros(len(codes)).index_add(0, inverse, frequencies),
    )
    imputed = None if first.imputed is None else shares.to(first.imputed) @ chained("imputed").view(len(parts), -1)
    notes = dict.fromkeys(note for part in parts for note in part.plan.notes)
    first.plan.notes = [*notes, f"the chains were spread over {len(parts)} rank(s); the updates shown are the first's"]
    fields = {field: chained(field) for field in ("points", "predictors", "states", "traces", "derived")}
    return first._replace(history=history, findings=divergences(history), pairs=pairs, imputed=imputed, **fields)
