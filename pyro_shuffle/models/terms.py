"""What a formula adds to the built-in regression: a prior for each term, and the lack of an intercept."""

from __future__ import annotations

import difflib
import re
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from torch import Tensor
from torch.distributions import Distribution

from pyro_shuffle.data import Data
from pyro_shuffle.data.rows import Rows
from pyro_shuffle.data.scaling import Moments
from pyro_shuffle.errors import DataError
from pyro_shuffle.models.likelihoods import Likelihood
from pyro_shuffle.models.priors import Coordinates, Sites, check_shape, describe, moved_to

TERM = re.compile(r"coef\[(.+)\]", re.DOTALL)
"""The form of a prior's name that stands for one term, or one column of x."""

_OTHERS = "coef[...]"  # the site of the columns that no prior names


def check_outcome(rows: Rows, likelihood: Likelihood) -> None:
    """Surv(time, event) is one output, which other built-in likelihoods would take for two. So is cbind(k, n - k).

    Where the likelihood's own sites set the level, a formula cannot remove it.
    """
    design = rows.names.design
    if design is not None and not design.matrix.intercept and not likelihood.has_intercept:
        raise DataError(
            f"The formula {design.formula!r} has no intercept, but likelihood={likelihood.name!r} always sets a level "
            "of its own. Leave out the formula's '0 +' or '- 1'."
        )
    if design is not None and design.is_survival and likelihood.name is not None and likelihood.outputs != "censored":
        raise DataError(
            f"The left side of the formula {design.formula!r} needs likelihood='weibull' or 'cox'. For several "
            "outputs, write y1 + y2 ~ ..."
        )
    holds_trials = likelihood.outputs == "trials" and likelihood.trials is None
    if design is not None and design.is_binomial and likelihood.name is not None and not holds_trials:
        raise DataError(
            f"The left side of the formula {design.formula!r} gives successes and their trials, so it needs "
            "likelihood='binomial' with no other trials. For several outputs, write y1 + y2 ~ ..."
        )
    if design is not None and holds_trials and not design.is_binomial and len(design.targets) == 2:
        first, second = design.targets
        raise DataError(
            f"The formula {design.formula!r} does not say whether {second} counts failures, as in statsmodels, or "
            f"trials. Write cbind({first}, {second}) for failures, or {first} | trials({second})."
        )


def has_intercept(rows: Rows) -> bool:
    return rows.names.design is None or rows.names.design.matrix.intercept


def require_plain_formula(rows: Rows, model: str) -> None:
    """For a model that would ignore the parts of a formula that are not columns of x."""
    design = rows.names.design
    if design is not None and (design.is_survival or design.is_binomial):
        raise DataError(f"{model} takes plain outputs, and not those of {design.formula!r}. Use ps.ShuffledRegression.")
    if design is not None and (design.extras or not design.matrix.intercept):
        raise DataError(
            f"{model} takes a formula with an intercept and ordinary terms only, and not {design.formula!r}. Leave "
            "out its offsets and group effects, or use ps.ShuffledRegression."
        )


def term_columns(rows: Rows) -> dict[str, list[int]]:
    """The columns of x that each term makes. A feature is a term too."""
    encoding = rows.names.encoding
    if rows.names.design is not None:
        terms = rows.names.design.matrix.terms
    elif encoding is not None:
        terms = [str(column.name) for column in encoding.features for _ in column.headings]
    else:
        terms = _headings(rows)
    found: dict[str, list[int]] = {}
    for place, term in enumerate(terms):
        found.setdefault(term, []).append(place)
    return found


def _headings(rows: Rows) -> list[str]:
    columns = rows.names.x.columns
    return [str(name) for name in (range(rows.x.shape[1]) if columns is None else columns)]


def named_columns(priors: Mapping[str, Any], rows: Rows) -> dict[str, list[int]]:
    """The columns of x that each prior of the form coef[...] is for. Spaces in a name do not matter."""
    wanted = {name: found[1] for name in priors if (found := TERM.fullmatch(name))}
    if not wanted:
        return {}
    known = {heading: [place] for place, heading in enumerate(_headings(rows))} | term_columns(rows)
    squeezed = {_squeezed(term): columns for term, columns in known.items()}
    named: dict[str, list[int]] = {}
    for name, term in wanted.items():
        columns = known.get(term) or squeezed.get(_squeezed(term))
        if columns is None:
            near = difflib.get_close_matches(term, known, 1)
            hint = f" Did you mean 'coef[{near[0]}]'?" if near else ""
            raise ValueError(f"priors names {name!r}, but the terms are {list(term_columns(rows))}.{hint}")
        if other := [other for other in named if set(named[other]) & set(columns)]:
            raise ValueError(f"priors names both {other[0]!r} and {name!r}, which share a column. Keep one.")
        named[name] = columns
    return named


def _squeezed(term: str) -> str:
    return "".join(term.split()).replace("**", "^")


class TermSites(Sites):
    """Samples `coef` term by term, with default priors that suit a formula's columns.

    Normal priors on terms leave `coef` one Normal site. With any other, each named term is a site of its own, and
    `coef` gathers their values.
    """

    def __init__(self, priors: Mapping[str, Any], data: Data, eta: Moments) -> None:
        super().__init__({**priors, _OTHERS: priors["coef"]} if "coef" in priors else priors, data)
        self._eta = eta
        self._design = data.rows.names.design
        self._named = named_columns(priors, data.rows)

    def __call__(
        self, name: str, shape: tuple[int, ...], default: Distribution | None, coordinates: Coordinates | None = None
    ) -> Tensor:
        if name == "intercept" and self._design is not None and not self._design.matrix.intercept:
            if name in self._priors:
                raise ValueError(f"priors names 'intercept', but the formula {self._design.formula!r} has none.")
            return self._like.new_zeros(shape)
        if name != "coef" or (self._design is None and not self._named):
            return super().__call__(name, shape, default, coordinates)
        assert isinstance(default, dist.Normal) and coordinates is not None
        if not shape[0]:
            return self._like.new_zeros(shape)
        scale = default.scale.expand(shape) * self._widening(len(shape))
        if not self._named:
            return super().__call__(name, shape, dist.Normal(0.0, scale), coordinates)
        if all(type(self._priors[key]) in _NORMALS for key in (*self._named, name) if key in self._priors):
            return Sites({}, self._data)(name, shape, self._one_normal(scale), coordinates)
        return self._by_term(scale, coordinates)

    def _widening(self, dimensions: int) -> Tensor | float:
        """From a default prior that is scaled to sd(x), to one that is scaled to the design's spreads."""
        if self._design is None:
            return 1.0
        like = self._like
        factor = self._data.rows.scaling.x.sd.to(like) / like.new_tensor(self._design.matrix.spreads)
        factor = factor.reshape(-1, *(1,) * (dimensions - 1))
        if self._design.matrix.intercept:
            return factor
        return factor * torch.hypot(self._eta.mean, self._eta.sd) / self._eta.sd  # the terms must reach the mean too

    def _one_normal(self, default_scale: Tensor) -> Distribution:
        loc = torch.zeros_like(default_scale)
        scale = default_scale
        every = {"coef": list(range(len(scale)))} if "coef" in self._priors else {}
        for name, columns in (every | self._named).items():
            prior = moved_to(self._priors[name], scale)
            shape = (len(columns), *scale.shape[1:])
            check_shape(name, tuple(prior.batch_shape), shape)
            index = torch.tensor(columns, device=scale.device)
            loc = loc.index_copy(0, index, prior.loc.expand(shape))
            scale = scale.index_copy(0, index, prior.scale.expand(shape))
        return dist.Normal(loc, scale)

    def _by_term(self, default_scale: Tensor, coordinates: Coordinates) -> Tensor:
        taken = {column for columns in self._named.values() for column in columns}
        others = [column for column in range(len(default_scale)) if column not in taken]
        sites = self._named | ({_OTHERS: others} if others else {})
        units = torch.as_tensor(coordinates.scale)
        dim = -default_scale.dim()
        parts = []
        for name, columns in sites.items():
            prior = self._priors.get(name)
            is_fixed = not (prior is None or callable(prior) or isinstance(prior, Distribution))
            scale = default_scale[columns]
            own = Coordinates(scale=units[columns], helper=True)
            with poutine.block() if is_fixed else nullcontext():
                parts.append(super().__call__(name, tuple(scale.shape), dist.Normal(0.0, scale), own))
        lead = np.broadcast_shapes(*(part.shape[:dim] for part in parts))
        gathered = torch.cat([part.expand(*lead, *part.shape[dim:]) for part in parts], dim)
        order = torch.tensor([column for columns in sites.values() for column in columns], device=gathered.device)
        return pyro.deterministic("coef", gathered.index_select(dim, order.argsort()), event_dim=-dim)


_NORMALS = (dist.Normal, torch.distributions.Normal)


def term_priors(priors: Mapping[str, Any], default: str, rows: Rows) -> dict[str, str]:
    """Each term's prior in words, by the name under which it can be replaced."""
    named = named_columns(priors, rows)
    taken = {column for columns in named.values() for column in columns}
    if "coef" in priors:
        default = describe(priors["coef"])
    left = [term for term, columns in term_columns(rows).items() if not taken.issuperset(columns)]
    return {f"coef[{term}]": default for term in left} | {name: describe(priors[name]) for name in named}
