"""Survey weights on the scale on which they enter a likelihood."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from pyro_shuffle.data.rows import Rows


def effective_weights(rows: Rows) -> Tensor | None:
    """(N,) the weights, scaled so that they add up to Kish's effective number of rows, (Σw)² / Σw². A filler's is 0.

    A posterior under these is about as wide as the design makes it, so priors have their due pull and no more.
    """
    if rows.weights is None:
        return None
    weights = rows.weights if rows.real is None else rows.weights * rows.real
    return weights * (weights.sum() / weights.square().sum())


def reweighted(rows: Rows, factor: float = 1.0) -> Rows:
    """The same whole rows, with `factor` times their effective weights, if they have any."""
    weights = effective_weights(rows)
    if weights is None or rows.names.weights is None:
        return rows
    return replace(rows, extras={**rows.extras, rows.names.weights: factor * weights})


def self_weighting(rows: Rows, matching: Tensor, chances: Tensor) -> Rows:
    """Pairs of `matching`, each kept with a chance in proportion to its weight, so that they need no weights.

    `chances` (N,) are uniform draws.
    """
    weights = effective_weights(rows)
    assert weights is not None
    inputs = torch.nonzero(chances * weights.max() < weights)[:, 0]
    return rows.unweighted().paired_by(matching).shard(inputs, matching[inputs])
