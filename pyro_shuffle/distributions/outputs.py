"""The shape of the distribution that a model gives its outputs."""

from __future__ import annotations

from typing import Any

import torch
from pyro.distributions import Independent
from torch.distributions import Distribution

from pyro_shuffle.data.rows import Rows


def cells(fn: Distribution) -> Any:
    """The distribution of single cells, if those of a row are independent; else `fn`."""
    while isinstance(fn, torch.distributions.Independent):
        fn = fn.base_dist
    return fn


def over_rows(fn: Distribution, rows: Rows) -> Distribution:
    """`fn` with its last batch dimension over the input rows and one output as its event."""
    if not isinstance(fn, Distribution):
        raise TypeError(f"shuffled takes a distribution over the outputs, not {type(fn).__name__}.")
    count = len(rows)
    shape = (*fn.batch_shape, *fn.event_shape)
    if rows.y is not None:
        event = tuple(rows.y.shape[1:])
    elif not fn.event_shape and len(shape) == 2 and shape[0] == count != shape[1]:
        event = shape[1:]
    else:
        event = tuple(fn.event_shape)
    if event and not fn.event_shape and shape[-1:] == event:
        fn = Independent(fn, 1)
    if fn.event_shape != event or fn.batch_shape[-1:] not in ((), (1,), (count,)) or fn.batch_shape == (count, 1):
        raise ValueError(
            f"The distribution passed to shuffled has shape {shape}, but one output for each input row has "
            f"shape {(count, *event)}. Compute its parameters from data.x and data.extras, row by row, and "
            "squeeze any last dimension of size 1."
        )
    return fn if fn.batch_shape[-1:] == (count,) else fn.expand((*fn.batch_shape[:-1], count))
