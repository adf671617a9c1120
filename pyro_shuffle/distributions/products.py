"""Likelihoods in which an output meets an input only through one product: exponential families with one dispersion.

In these, `log f(y | input) = (y - centre) * slope[input] + level[input] + h(y)`. A swap then needs two numbers for each
input and no table, and an output's likeliest input rises with the slope.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import pyro.distributions
from torch import Tensor, distributions
from torch.distributions import Distribution
from torch.nn.functional import softplus

STEEPEST = 1e100
"""Slopes and levels are cut off here, so that their products stay finite."""


class Product(NamedTuple):
    """A true pair's log-likelihood, as `(y - centre) * slopes + levels`, less a term in y alone. All are float64."""

    slopes: Tensor  # (N,) by input
    levels: Tensor  # (N,) by input
    centre: Tensor  # a scalar


class _Family(NamedTuple):
    product: Callable[[Any, Tensor], Product]  # from the distribution and the outputs' mean
    shared: str | None  # the parameter that all rows must share


# By `log_prob`, so that a subclass which scores outputs in another way is not taken for its parent.
_FAMILIES: dict[Any, _Family] = {}


def register(kind: type[Distribution], product: Callable[[Any, Tensor], Product], shared: str | None = None) -> None:
    """Give fast swaps to the distributions that have the `log_prob` of `kind`."""
    _FAMILIES[kind.log_prob] = _Family(product, shared)


def product_of(fn: Distribution, mean: Tensor) -> Product | None:
    """That of a distribution over one output for each row, if it has one. `mean` is that of the outputs."""
    family = _FAMILIES.get(type(fn).log_prob)
    if family is None or fn.event_shape:
        return None
    # A parameter that was broadcast over the rows is the same for all of them, whatever its value.
    if family.shared is not None and getattr(fn, family.shared).stride(-1) != 0:
        return None
    slopes, levels, centre = family.product(fn, mean.double())
    return Product(slopes.clamp(-STEEPEST, STEEPEST), levels.clamp(-STEEPEST, STEEPEST), centre)


def _normal(fn: Any, mean: Tensor) -> Product:
    """Outputs are centred, since the products of large ones would cancel."""
    away = fn.loc.double() - mean
    slopes = away / fn.scale[..., :1].double().square()
    return Product(slopes, slopes * away / -2, mean)


def _poisson(fn: Any, mean: Tensor) -> Product:
    rate = fn.rate.double()
    return Product(rate.log(), -rate, 0 * mean)


def _bernoulli(fn: Any, mean: Tensor) -> Product:
    logits = fn.logits.double()
    return Product(logits, -softplus(logits, threshold=40), 0 * mean)


def _negative_binomial(fn: Any, mean: Tensor) -> Product:
    logits, log_failure, centre = _bernoulli(fn, mean)
    return Product(logits + log_failure, fn.total_count * log_failure, centre)


def _gamma(fn: Any, mean: Tensor) -> Product:
    rate = fn.rate.double()
    return Product(-rate, fn.concentration * rate.log(), 0 * mean)


register(distributions.Normal, _normal, shared="scale")
register(distributions.Poisson, _poisson)
register(pyro.distributions.Poisson, _poisson)  # Pyro overrides torch's log_prob
register(distributions.Bernoulli, _bernoulli)
register(distributions.NegativeBinomial, _negative_binomial, shared="total_count")
register(distributions.Gamma, _gamma, shared="concentration")
