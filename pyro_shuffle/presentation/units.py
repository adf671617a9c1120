"""Recast ArviZ's groups in the units that its leave-one-out functions need. Each function changes `groups` in place."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from pyro_shuffle.posterior.names import entry
from pyro_shuffle.presentation.datasets import dataset

STATISTICS: dict[str, Callable[..., Any]] = {
    "mean": np.nanmean,
    "median": np.nanmedian,
    "sd": partial(np.nanstd, ddof=1),
    "min": np.nanmin,
    "max": np.nanmax,
}


def summarise_groups(groups: dict[str, Any], name: str, statistic: str, codes: np.ndarray, labels: np.ndarray) -> int:
    """Put one `statistic` of each group's outputs in their place, and say how many groups have none.

    LOO-PIT compares an observation with its predictions when it is left out. Only a whole group can be left out, and
    its outputs are in no order, so what can be compared is a statistic of them. `codes` gives each output's group.
    """
    is_missing = np.isnan(groups["observed_data"][name].to_numpy())
    is_usable = np.ones(len(labels), bool)
    for kind in groups.keys() & {"observed_data", "posterior_predictive", "prior_predictive"}:
        outputs = groups[kind][name].transpose("output", ...)
        missing = is_missing.reshape(len(codes), *(1,) * (outputs.ndim - is_missing.ndim), *is_missing.shape[1:])
        values = _by_group(np.where(missing, np.nan, outputs), codes, len(labels), STATISTICS[statistic])
        is_usable &= ~np.isnan(values).reshape(len(labels), -1).any(1)
        # An output with no input has no prediction, so its group's statistic would be one of fewer outputs.
        is_usable[codes[(np.isnan(outputs.to_numpy()) & ~missing).reshape(len(codes), -1).any(1)]] = False
        order = ["group" if dim == "output" else dim for dim in groups[kind][name].dims]
        rest = {dim: outputs[dim].to_numpy() for dim in outputs.dims[1:]}
        summary = dataset({name: (values, {"group": labels} | rest)})[name].transpose(*order)
        groups[kind] = groups[kind].drop_dims("output").assign({name: summary}).assign_attrs(statistic=statistic)
    for kind in groups.keys() & {"observed_data", "posterior_predictive", "prior_predictive", "log_likelihood"}:
        groups[kind] = groups[kind].isel(group=is_usable)
    return int((~is_usable).sum())


def _by_group(values: np.ndarray, codes: np.ndarray, count: int, statistic: Callable[..., np.ndarray]) -> np.ndarray:
    """From (outputs, ...) to (groups, ...)."""
    found = np.full((count, *values.shape[1:]), np.nan)
    sizes = np.bincount(codes, minlength=count)
    order = np.argsort(codes, kind="stable")
    starts = np.cumsum(sizes) - sizes
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # of groups with too few outputs, which get NaN
        for size in np.unique(sizes[sizes > 0]):
            (some,) = np.nonzero(sizes == size)
            found[some] = statistic(values[order[starts[some, None] + np.arange(size)]], axis=1)
    return found


def join_likelihoods(groups: dict[str, Any]) -> None:
    """Make the terms of all the observed sites one variable, since ArviZ's `loo` and `compare` take only one."""
    apart = groups["log_likelihood"]
    draws = {dim: apart[dim].to_numpy() for dim in ("chain", "draw")}
    terms = [value.to_numpy().reshape(*value.shape[:2], -1) for value in apart.data_vars.values()]
    labels = [
        entry(name, place)
        for name, value in apart.data_vars.items()
        for place in itertools.product(*(value[dim].to_numpy() for dim in value.dims[2:]))
    ]
    values = np.concatenate(terms, 2)
    joined = dataset({"all": (values, draws | {"observation": labels})})
    joined = joined.isel(observation=values.any((0, 1)))  # a term that is always 0 is masked out, or missing
    groups["log_likelihood"] = joined.assign_attrs(apart.attrs)
