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
from torch.distributions import Distribution, MixtureSameFamily, TransformedDistribution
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
    """`fn.log_prob(value)`, but -inf beyond any unenforced bounds."""
    if not has_unenforced_bounds(fn, is_data):
        return fn.log_prob(value)
    base = cells(fn)
    if not isinstance(base, MixtureSameFamily):
        return torch.where(_by_event(fn, _outside(base, value)), -torch.inf, fn.log_prob(value))
    each = bounded_log_prob(base.component_distribution, value.unsqueeze(-1 - len(base.event_shape)), is_data=True)
    log_prob = (each + base.mixture_distribution.logits.log_softmax(-1)).logsumexp(-1)
    independent_dims = len(fn.event_shape) - len(base.event_shape)
    return log_prob.flatten(-independent_dims).sum(-1) if independent_dims else log_prob


def has_unenforced_bounds(fn: Distribution, is_data: bool = False) -> bool:
    """Whether it has bounds that nothing else keeps its value within.

    Those are the bounds that a `TransformedDistribution` inherits and does not declare. If the value `is_data`, they
    are also the bounds that follow a parameter, as a Pareto's does. A mixture's components may each have either.
    """
    base = cells(fn)
    if isinstance(base, MixtureSameFamily):
        return has_unenforced_bounds(base.component_distribution, is_data=True)
    return hides_bounds(base) or (is_data and _has_moving_bounds(base))


def hides_bounds(fn: Distribution) -> bool:
    """Whether it transforms a bounded distribution, and declares only the last transform's range as its support."""
    if not isinstance(fn, TransformedDistribution) or type(fn).support is not TransformedDistribution.support:
        return False
    base = cells(fn.base_dist)
    return hides_bounds(base) or bool(_ends(base))


def _has_moving_bounds(fn: Distribution) -> bool:
    # A masked value may be anything.
    return not isinstance(fn, MaskedDistribution) and any(isinstance(end, Tensor) for end in _ends(fn).values())


def _outside(fn: Any, value: Tensor) -> Tensor:
    """Which entries of `value` lie beyond the bounds."""
    if not hides_bounds(fn):
        tests = [value < end if side == "lower_bound" else value > end for side, end in _ends(fn).items()]
        return reduce(torch.logical_or, tests)
    for transform in reversed(fn.transforms):
        value = transform.inv(value)
    outside = _by_event(fn.base_dist, _outside(cells(fn.base_dist), value))
    return outside[(..., *(None,) * len(fn.event_shape))]


def _by_event(fn: Distribution, entries: Tensor) -> Tensor:
    return entries.flatten(-len(fn.event_shape)).any(-1) if fn.event_shape else entries


def _ends(fn: Any) -> dict[str, Any]:
    try:
        support = base_of(fn.support)
    except NotImplementedError:
        return {}
    return {side: getattr(support, side) for side in ("lower_bound", "upper_bound") if hasattr(support, side)}
