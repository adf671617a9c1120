"""Each output's likeliest inputs, under the user's labels."""

from __future__ import annotations

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyro_shuffle.data import Data
from pyro_shuffle.matching.counts import top_by_output


def match_table(data: Data, pairs: tuple[Tensor, Tensor, Tensor], top: int) -> pd.DataFrame:
    """The `top` likeliest inputs of each observed output, under the user's labels."""
    outputs, inputs, probabilities = (part.cpu() for part in pairs)
    observed = torch.from_numpy(observed_rows(data))
    # All filler inputs mean the same thing: no partner.
    span = len(data) + 1
    codes, inverse = (outputs * span + inputs.clamp(max=data._num_inputs)).unique(return_inverse=True)
    probabilities = probabilities.new_zeros(len(codes)).index_add(0, inverse, probabilities)
    keep = top_by_output(codes // span, probabilities, top)
    keep = keep[observed[codes[keep] // span] & (probabilities[keep] > 0)]
    output_rows, input_rows = np.divmod(codes[keep].numpy(), span)
    names, codes = data._group_names, data._groups.of_output
    if data._mismatch is not None and data._mismatch.blocks is not None and data._block_names is not None:
        names, codes = data._block_names, data._mismatch.blocks
    return pd.DataFrame(
        {
            "group": names[codes.cpu().numpy()[output_rows]],
            "output": labelled(output_rows, data._y_labels.rows, data._num_outputs),
            "input": labelled(input_rows, data._x_labels.rows, data._num_inputs),
            "probability": probabilities[keep].clamp(max=1).numpy(),
        }
    )


def observed_rows(data: Data) -> np.ndarray:
    """Whether each output has any cell that is not missing."""
    assert data._y is not None
    return ~data._y.isnan().reshape(len(data), -1).all(1).cpu().numpy()


def labelled(rows: np.ndarray, labels: pd.Index | None, count: int) -> pd.Series:
    """The labels of `rows`, or their positions. A row from `count` up is a filler, and has a missing label."""
    names = pd.Series(np.arange(count) if labels is None else labels.to_flat_index())
    if (rows >= count).any() and names.dtype.kind in "iu":
        names = names.astype("Int64")
    return names.reindex(rows).reset_index(drop=True)
