"""Each output's likeliest inputs, under the user's labels."""

from __future__ import annotations

import numpy as np
import pandas as pd
import torch

from pyro_shuffle.data.rows import Rows
from pyro_shuffle.matching.counts import PairProbabilities, top_by_output
from pyro_shuffle.ops.sums import index_add
from pyro_shuffle.tables import repeats


def match_table(rows: Rows, pairs: PairProbabilities, top: int) -> pd.DataFrame:
    """The `top` likeliest inputs of each observed output, under the user's labels."""
    outputs, inputs, probabilities = (part.cpu() for part in pairs)
    observed = torch.from_numpy(observed_rows(rows))
    if repeats.EXTRA in rows.extras:  # the first row of an input stands for all of them
        of_row = rows.extras[repeats.EXTRA][: rows.num_inputs].cpu()
        first = torch.searchsorted(of_row, of_row)
        inputs = torch.where(inputs < rows.num_inputs, first[inputs.clamp(max=rows.num_inputs - 1)], inputs)
    # All filler inputs mean the same thing: no partner.
    span = len(rows) + 1
    codes, inverse = (outputs * span + inputs.clamp(max=rows.num_inputs)).unique(return_inverse=True)
    probabilities = index_add(probabilities.new_zeros(len(codes)), 0, inverse, probabilities)
    keep = top_by_output(codes // span, probabilities, top)
    keep = keep[observed[codes[keep] // span] & (probabilities[keep] > 0)]
    output_rows, input_rows = np.divmod(codes[keep].numpy(), span)
    names = rows.names.groups
    group_codes = rows.groups.of_output
    if rows.mismatch is not None and rows.mismatch.blocks is not None and rows.names.blocks is not None:
        names = rows.names.blocks
        group_codes = rows.mismatch.blocks
    return pd.DataFrame(
        {
            "group": names[group_codes.cpu().numpy()[output_rows]],
            "output": labelled(output_rows, rows.names.y.rows, rows.num_outputs),
            "input": labelled(input_rows, rows.names.x.rows, rows.num_inputs),
            "probability": probabilities[keep].clamp(max=1).numpy(),
        }
    )


def observed_rows(rows: Rows) -> np.ndarray:
    """Whether each output has any cell that is not missing."""
    assert rows.y is not None
    return ~rows.y.isnan().reshape(len(rows), -1).all(1).cpu().numpy()


def labelled(rows: np.ndarray, labels: pd.Index | None, count: int) -> pd.Series:
    """The labels of `rows`, or their positions. A row from `count` up is a filler, and has a missing label."""
    names = pd.Series(np.arange(count) if labels is None else labels.to_flat_index())
    if (rows >= count).any() and names.dtype.kind in "iu":
        names = names.astype("Int64")
    return names.reindex(rows).reset_index(drop=True)
