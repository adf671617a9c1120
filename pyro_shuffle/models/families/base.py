"""What every likelihood offers the built-in regression."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, TypeVar

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution

from pyro_shuffle.data import Data, convert
from pyro_shuffle.data.rows import Rows
from pyro_shuffle.data.scaling import Moments, Scaling
from pyro_shuffle.errors import DataError
from pyro_shuffle.models.priors import Coordinates, Sites, check_priors, check_share, describe
from pyro_shuffle.tables.encoding import Column
from pyro_shuffle.tables.notes import listed

_RATIOS = {"identity": None, "log": "ratio of means", "logit": "odds ratio"}
_LEARNED: weakref.WeakKeyDictionary[Scaling, dict[Any, Any]] = weakref.WeakKeyDictionary()

Learned = TypeVar("Learned")


class Predictor(NamedTuple):
    """A regressor's output."""

    eta: Tensor  # (N,) or (N, q)
    centre: Tensor  # its linear part at the inputs' mean, which a site that stands in for the intercept must offset


class Likelihood:
    """A user's own likelihood.

    Args:
        fn: `fn(eta, **parameters)` gives the distribution of y. `eta` is the regressor's output, offset
            included, with shape (N,) or (N, q).
        priors: a prior for each parameter, by name, in any form that `ShuffledRegression` takes. Each
            becomes a site, with one value for each column of y.
        link: "identity", "log" or "logit": how `eta` relates to the mean of y. It only places and scales
            the regressor's default priors; `fn` applies the inverse link itself.

    Attributes:
        outputs: what y holds: "numbers" whose order means the same at every input, "censored" times with their events,
            "categories" with no order, or successes in varying numbers of "trials".
        ratio: what the exponential of a coefficient is called, or None if it means nothing.
        has_intercept: whether the regressor adds an intercept. If not, the likelihood's own sites set the level.

    Example:
        >>> laplace = ps.Likelihood(lambda eta, scale: dist.Laplace(eta, scale), {"scale": dist.HalfNormal(5.0)})
        >>> ps.ShuffledRegression(likelihood=laplace)
    """

    name: str | None = None  # of a built-in one
    link: str
    text: str
    ratio: str | None
    outputs: Literal["numbers", "censored", "categories", "trials"] = "numbers"
    has_intercept = True
    trials: int | str | None = None

    def __init__(
        self, fn: Callable[..., Distribution], priors: Mapping[str, Any] | None = None, link: str = "identity"
    ) -> None:
        if not callable(fn):
            raise TypeError("Likelihood takes a function from the regressor's output to a distribution.")
        if link not in _RATIOS:
            raise ValueError(f"link is {link!r}. Choose from {tuple(_RATIOS)}.")
        self.fn = fn
        self.link = link
        self.ratio = _RATIOS[link]
        self.priors = check_priors(priors, list(priors or ()))
        self.text = f"{getattr(fn, '__name__', type(fn).__name__)}({', '.join(['eta', *self.priors])})"

    def __repr__(self) -> str:
        return f"Likelihood({self.text})"

    def describe(self) -> dict[str, str]:
        """Each site's prior."""
        return {name: describe(prior) for name, prior in self.priors.items()}

    def describe_centre(self) -> str:
        """The mean of `eta_moments`, in words."""
        return "mean(y)" if self.link == "identity" else f"{self.link}(mean(y))"

    def check_priors(self, priors: Mapping[str, Any]) -> None:
        """Raise if a replacement for one of its priors cannot serve."""

    def check_targets(self, rows: Rows) -> None:
        """Raise if the fitted outputs do not suit it. `fit` also checks them against the distribution's support."""

    def eta_moments(self, rows: Rows) -> Moments:
        """Where `eta` lies, and how far it may be expected to vary. Their shape is that of one row's `eta`."""
        y = rows.scaling.y
        if self.link == "identity":
            return y
        floor = 0.5 / rows.num_outputs  # for outputs that are all 0, or all 1
        if self.link == "log":
            return unit_moments(torch.where(y.mean > 0, y.mean, floor).log())
        return unit_moments(y.mean.clamp(floor, 1 - floor).logit())

    def distribution(self, sites: Sites, predictor: Predictor, data: Data) -> Distribution:
        """Sample its sites, and give the distribution of each row's output."""
        shape = tuple(data.rows.scaling.y.mean.shape)
        return self.fn(predictor.eta, **{name: sites(name, shape, None) for name in self.priors})


class Family(Likelihood):
    """A built-in likelihood. A subclass sets the attributes, and overrides at least `distribution`."""

    name: str
    defaults: Mapping[str, str] = {}  # each site's default prior, in words

    def __init__(self) -> None:
        self.priors = {}

    def describe(self) -> dict[str, str]:
        return {name: f"~ {text}" for name, text in self.defaults.items()}

    def check_priors(self, priors: Mapping[str, Any]) -> None:
        check_share(priors, "zero_share")

    def check_targets(self, rows: Rows) -> None:
        refuse_words(rows)


def learned(rows: Rows, function: Callable[[Rows], Learned]) -> Learned:
    """`function(rows)`, worked out once for each fitted data set. It must read only what no view of rows changes."""
    known = _LEARNED.setdefault(rows.scaling, {})
    if function not in known:
        known[function] = function(rows)
    return known[function]


def observed_outputs(rows: Rows) -> Tensor | None:
    """The fitted outputs that have no missing cell, in float64."""
    y = rows.scaling.fitted_y
    return None if y is None else y[~y.isnan().reshape(len(y), -1).any(1)].double()


def unit_moments(mean: Tensor) -> Moments:
    return Moments(mean, torch.ones_like(mean))


def by_column(sites: Sites, name: str, prior: Distribution, size: Tensor) -> Tensor:
    """Sample a site that has a value for each column of y, and about that `size`."""
    return sites(name, tuple(size.shape), prior, Coordinates(scale=size, labels=("y",) * size.dim()))


def constant(data: Data, value: float) -> Tensor:
    """That value for each column of y."""
    return data.x.new_full(data.rows.scaling.y.sd.shape, value)


def concentration(sites: Sites, data: Data, typical: float) -> Tensor:
    size = constant(data, typical)
    return by_column(sites, "concentration", dist.LogNormal(size.log(), 2.0), size)


def zero_share(sites: Sites, data: Data) -> Tensor:
    one = constant(data, 1.0)
    return by_column(sites, "zero_share", dist.Beta(one, one), one)


def target_columns(rows: Rows) -> list[Column]:
    """Each column of y as it was read. One that a formula computes, such as `state == 'dead'`, holds numbers."""
    read = {column.name: column for column in rows.names.encoding.targets} if rows.names.encoding else {}
    names = rows.names.y.columns
    if names is None:
        return list(read.values()) or [Column("y")]
    return [read.get(name, Column(name)) for name in names]


def refuse_words(rows: Rows, most: int = 0) -> None:
    """Raise if a target holds words, and more than `most` different ones."""
    for column in target_columns(rows):
        if column.levels and len(column.levels) > most:
            choice = "'bernoulli'" if len(column.levels) <= 2 else "'ordinal' or likelihood='categorical'"
            needed = f"{most} categories" if most else "numbers"
            raise DataError(
                f"The target {column.name!r} holds the words {listed(column.levels, 6)}, but the likelihood needs "
                f"{needed}. Pass likelihood={choice}, or recode the column."
            )


def refuse_values(rows: Rows, is_bad: Tensor, advice: str) -> None:
    """Raise for the first of the fitted outputs' observed cells that `is_bad` marks."""
    y = rows.scaling.fitted_y
    assert y is not None
    is_bad = is_bad & ~y.isnan()
    if is_bad.any():
        convert.refuse(is_bad, "y", rows.names.y, f"the impossible value {float(y[is_bad][0]):g}", advice)


def require_two_columns(rows: Rows, name: str, columns: str, other_way: str = "") -> None:
    """For a likelihood that scores the two columns of an output together."""
    y = rows.scaling.fitted_y
    assert y is not None
    if y.shape[1:] != (2,):
        raise DataError(
            f"likelihood={name!r} needs two columns of y, but y has shape {(rows.num_outputs, *y.shape[1:])}. Pass "
            f"target=[{columns}], or an array (N, 2){other_way}."
        )
    is_half = y.isnan() & ~y.isnan().all(1, keepdim=True)
    advice = "Fill it in, or mark both of the row's values as missing."
    convert.refuse(is_half, "y", rows.names.y, "a missing value beside a known one", advice)
