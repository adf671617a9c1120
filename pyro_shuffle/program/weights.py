"""Checks that `fit` can honour a model's prior weights on pairs."""

from __future__ import annotations

import torch
from torch import Tensor

from pyro_shuffle.ops.batches import spread_rows
from pyro_shuffle.program.target import Target

_CHECKED_PAIRS = 20_000_000  # if there are more, those checked are spread evenly over each group


def check_weights(target: Target, point: Tensor) -> None:
    if any(site.factor_model for site in target.sites.values()):
        raise ValueError("NCFR's own moves take every matching to be equally likely. Leave out log_weight.")
    some, inputs = target.sample()
    _require_fixed(some, point, target.rows.groups.any_matching[inputs])
    _require_finite(some, point, inputs)


def _require_fixed(target: Target, point: Tensor, matching: Tensor) -> None:
    """If the weights moved with a site, so would their sum over all matchings, which the density leaves out.

    `vmap` follows what is computed from the point, so it sees a dependence that trial values might miss.
    """

    def log_weights(at: Tensor) -> Tensor:
        return target.run(at).pairs.log_prior_weight(matching)

    points = torch.stack([point, point])
    try:
        torch.vmap(log_weights)(points)
    except RuntimeError as error:
        raise ValueError(
            "fit must check that log_weight depends on no site, and cannot, since the model branches on a site, writes "
            "in place or draws random numbers. Use torch.where in place of `if`, and `a = a + b` in place of `a += b`."
        ) from error
    try:
        torch.vmap(log_weights, out_dims=None)(points)
    except ValueError as error:
        raise ValueError(
            "log_weight depends on a site or a parameter of the model. The prior's normaliser, a sum over all "
            "matchings, would then depend on it too, and fit leaves that sum out. Fix the weights, or run Pyro's NUTS "
            "on ps.marginalize(model), which takes the sum in groups of up to 20."
        ) from error


def _require_finite(target: Target, point: Tensor, inputs: Tensor) -> None:
    """Forbidden pairs can cut a group's matchings into sets between which no swap leads."""
    groups = target.rows.groups
    scores = target.run(point).pairs
    starts = groups.starts[groups.of_input[inputs]]
    sizes = groups.sizes[groups.of_input[inputs]]
    ranks = torch.arange(groups.largest, device=inputs.device)
    if groups.largest * len(inputs) > _CHECKED_PAIRS:
        ranks = spread_rows(_CHECKED_PAIRS // len(inputs), groups.largest, inputs.device)
    for rank in ranks:
        outputs = groups.outputs[starts + rank % sizes]
        log_weights = scores.log_prior_weight(outputs)
        if not log_weights.isfinite().all():
            place = int((~log_weights.isfinite()).nonzero()[0])
            raise ValueError(
                f"log_weight is {float(log_weights[place])} for row {int(inputs[place])} of x and row "
                f"{int(outputs[place])} of y, but must be finite. Rule pairs out by finer groups."
            )
