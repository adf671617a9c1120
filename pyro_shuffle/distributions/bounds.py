"""Log densities that are -inf outside a distribution's bounds.

Torch leaves that to its checks, which are off in a fit, and its formulas go on beyond the bounds: an Exponential's
log density is finite, and rises, below 0.
"""

from __future__ import annotations

from functools import reduce
from typing import Any

import torch
from pyro.distributions import MaskedDistribution
from torch import Tensor
from torch.distributions import Distribution, TransformedDistribution
from torch.distributions.constraints import Constraint, independent

from pyro_shuffle.distributions.outputs import cells


def base_of(support: Constraint) -> Any:
    while isinstance(support, independent):
        support = support.base_constraint
    return support


def has_tensor_bounds(support: Constraint) -> bool:
    parts = vars(support).values()
    return any(isinstance(p, Tensor) or (isinstance(p, Constraint) and has_tensor_bounds(p)) for p in parts)


def bounded_log_prob(fn: Distribution, value: Tensor, is_data: bool = False) -> Tensor:
    """`fn.log_prob(value)`, but -inf beyond the bounds that nothing else keeps `value` within.

    Those are the bounds that a `TransformedDistribution` inherits and does not declare. If the value `is_data`, they
    are also the bounds that follow a parameter, as a Pareto's does.
    """
    log_prob = fn.log_prob(value)
    base = cells(fn)
    is_at_risk = _hides_bounds(base) or (is_data and _has_moving_bounds(base))
    outside = _outside(base, value) if is_at_risk else None
    if outside is None:
        return log_prob
    if fn.event_shape:
        outside = outside.flatten(-len(fn.event_shape)).any(-1)
    return torch.where(outside, -torch.inf, log_prob)


def _hides_bounds(fn: Distribution) -> bool:
    """Its support is then that of its last transform, such as the whole line for a shift."""
    return isinstance(fn, TransformedDistribution) and type(fn).support is TransformedDistribution.support


def _has_moving_bounds(fn: Distribution) -> bool:
    if isinstance(fn, MaskedDistribution):  # whose masked values may be anything
        return False
    try:
        support = fn.support
    except NotImplementedError:
        return False
    return support is not None and has_tensor_bounds(support)


def _outside(fn: Any, value: Tensor) -> Tensor | None:
    """Which entries of `value` lie beyond the bounds. None if there are no bounds."""
    if _hides_bounds(fn):
        base = cells(fn.base_dist)
        if not _hides_bounds(base) and not _ends(base):
            return None
        inner = value
        for transform in reversed(fn.transforms):
            inner = transform.inv(inner)
        outside = _outside(base, inner)
        if outside is None or not fn.base_dist.event_shape:
            return outside
        return outside.flatten(-len(fn.base_dist.event_shape)).any(-1)[(..., *(None,) * len(fn.event_shape))]
    tests = [value < end if side == "lower_bound" else value > end for side, end in _ends(fn).items()]
    return reduce(torch.logical_or, tests) if tests else None


def _ends(fn: Distribution) -> dict[str, Any]:
    try:
        support = base_of(fn.support)
    except NotImplementedError:
        return {}
    return {side: getattr(support, side) for side in ("lower_bound", "upper_bound") if hasattr(support, side)}
