"""The likelihood of outputs that have been dealt out by a matching."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from pyro.distributions import Independent, constraints
from torch import Tensor
from torch.distributions import Distribution

from pyro_shuffle.data.rows import Rows
from pyro_shuffle.distributions.grouped import GroupedDistribution
from pyro_shuffle.distributions.mismatch import Mismatched, of_true_pairs
from pyro_shuffle.distributions.phantoms import PhantomOutputs
from pyro_shuffle.ops.groups import invert


def over_rows(fn: Distribution, rows: Rows) -> Distribution:
    """`fn` with its last batch dimension over the input rows and one output as its event."""
    if not isinstance(fn, Distribution):
        raise TypeError(f"shuffled takes a distribution over the outputs, not {type(fn).__name__}.")
    count, shape = len(rows), (*fn.batch_shape, *fn.event_shape)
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


def cells(fn: Distribution) -> Any:
    """The distribution of single cells, if those of a row are independent; else `fn`."""
    while isinstance(fn, torch.distributions.Independent):
        fn = fn.base_dist
    return fn


def pair_log_prob(fn: Distribution, rows: Rows, table: Tensor, values: Tensor | None = None) -> Tensor:
    """`log f(y[table[..., k]] | x_k)` for each input row k of `rows`, shaped like `table`.

    A missing output scores 0, and an output given to a filler input scores its background density.
    `values` stands in for the data's outputs.
    """
    if isinstance(fn, Mismatched):
        return torch.logaddexp(*_right_and_wrong(fn, rows, table, values))
    has_phantoms, fn = isinstance(fn, PhantomOutputs), of_true_pairs(fn)
    outputs, base = rows.outputs, cells(fn)
    if values is None:
        assert outputs is not None
        values = rows.cast(outputs.values)[table]
    log_prob = base.log_prob(values)
    if constraints.is_dependent(type(base).support) and not constraints.is_dependent(base.support):
        # The support varies by row, and log_prob outside it can be finite.
        log_prob = torch.where(base.support.check(values), log_prob, -torch.inf)
    if outputs is not None and outputs.observed is not None:
        if base.event_shape and outputs.partial:
            raise ValueError(
                f"Some rows of y are missing in part, which {type(base).__name__} cannot score. Use a "
                "distribution with independent cells, or mark those rows missing as a whole."
            )
        observed = outputs.observed[:, 0] if base.event_shape else outputs.observed
        log_prob = torch.where(observed[table], log_prob, 0.0)
    if len(base.event_shape) < len(fn.event_shape):
        log_prob = log_prob.sum(-1)
    if outputs is not None and outputs.background is not None and rows.real is not None and not has_phantoms:
        log_prob = torch.where(rows.real, log_prob, rows.cast(outputs.background)[table])
    return log_prob


def right_probability(fn: Distribution, rows: Rows, table: Tensor) -> Tensor:
    """The probability that each pair of `table` is a true one, given its output."""
    if isinstance(fn, PhantomOutputs):
        return fn.right.to(rows.dtype).expand(table.shape)
    if not isinstance(fn, Mismatched):
        return torch.ones_like(table, dtype=rows.dtype)
    return torch.sub(*_right_and_wrong(fn, rows, table, None)).sigmoid()


def _right_and_wrong(fn: Mismatched, rows: Rows, table: Tensor, values: Tensor | None) -> tuple[Tensor, Tensor]:
    return fn.weigh(pair_log_prob(fn.fn, rows, table, values), fn.background(table))


class ShuffledOutputs(GroupedDistribution):
    """The outputs, (..., N) or (..., N, q) in their own order, given `fn` and each input's output."""

    def __init__(self, fn: Distribution, matching: Tensor, rows: Rows) -> None:
        self.fn, self.matching, self._rows = fn, matching.long(), rows
        lead = np.broadcast_shapes(fn.batch_shape[:-1], matching.shape[:-1])
        super().__init__(rows.groups, lead, fn.event_shape)

    @constraints.dependent_property
    def support(self) -> constraints.Constraint:
        return self.fn.support

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        draws = self.fn.expand(self._rows_shape(())).sample(torch.Size(sample_shape))
        return self._reorder(draws, invert(self.matching))

    def log_prob(self, value: Tensor) -> Tensor:
        values = self._reorder(value, self.matching % self._groups.rows)
        return self._per_group(self._groups.sum(pair_log_prob(self.fn, self._rows, self.matching, values)))

    def _reorder(self, values: Tensor, index: Tensor) -> Tensor:
        values, index = torch.broadcast_tensors(values, index[..., None] if self.event_shape else index)
        return values.gather(-1 - len(self.event_shape), index)
