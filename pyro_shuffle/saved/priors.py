"""Stock priors as the names of their classes and their public arguments. Nothing else is ever built from a file."""

from __future__ import annotations

import inspect
from functools import cache
from typing import Any

import numpy as np
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution, Transform, constraints
from torch.distributions.transforms import _InverseTransform

_HOMES = {  # where a class has two names, the first is written
    "torch": torch.distributions,
    "torch.constraints": constraints,
    "pyro": dist,
    "pyro.transforms": dist.transforms,
    "pyro.constraints": dist.constraints,
}
_ATTRIBUTES = {
    "base_distribution": "base_dist",
    "mask": "_mask",
    "cache_size": "_cache_size",
    "support": "_support",
    "event_dim": "_event_dim",
}
_ALTERNATIVES = ("probs", "logits", "covariance_matrix", "precision_matrix", "scale_tril")


class NotStock(Exception):
    """Raised for what only the user's own code can rebuild."""


@cache
def _stock() -> dict[str, Any]:
    """The classes of distributions, transforms and constraints, and the constraints that take no arguments."""
    found = {"pyro.ExpandedDistribution": dist.torch_distribution.ExpandedDistribution}
    for home, module in _HOMES.items():
        for name in module.__all__:
            value = getattr(module, name)
            kind = value if isinstance(value, type) else type(value)
            stock = issubclass(kind, Distribution | Transform | constraints.Constraint)
            if stock and not issubclass(kind, torch.nn.Module) and kind.__module__.startswith(("torch.", "pyro.")):
                found[f"{home}.{name}"] = value
    return found


def prior_entry(prior: Any) -> Any:
    """A distribution or a fixed value. The entry is tried out, since arguments are read off by name."""
    entry = _entry(prior)
    if isinstance(prior, Distribution):
        try:
            rebuilt = prior_from(entry)
            same = rebuilt.batch_shape == prior.batch_shape and rebuilt.event_shape == prior.event_shape
            with torch.random.fork_rng([]):
                value = prior.sample()
            found, expected = rebuilt.log_prob(value.cpu()).double(), prior.log_prob(value).double().cpu()
            same = same and torch.allclose(found, expected, 1e-3, 1e-3, equal_nan=True)
        except NotImplementedError:  # it cannot be sampled
            same = True
        except (TypeError, ValueError, RuntimeError, AssertionError, AttributeError):
            same = False
        if not same:
            raise NotStock
    return entry


def _entry(value: Any) -> Any:
    if value is None or isinstance(value, str | int | float | np.generic):
        return value
    if isinstance(value, Tensor):
        return {"tensor": value.detach().cpu().numpy()}
    if isinstance(value, list | tuple):
        return {"size": list(value)} if isinstance(value, torch.Size) else [_entry(item) for item in value]
    if isinstance(value, _InverseTransform):
        return {"inverse": _entry(value.inv)}
    for name, stock in _stock().items():
        if stock is value and not isinstance(value, type):
            return {"constraint": name}
        if stock is type(value):
            return {"class": name, "arguments": _arguments(value)}
    if callable(value) or isinstance(value, Distribution) or np.asarray(value).dtype.kind not in "biuf":
        raise NotStock
    return np.asarray(value)


def _arguments(value: Any) -> dict[str, Any]:
    parameters = inspect.signature(type(value)).parameters
    names = [name for name in parameters if name != "validate_args"]
    if len(either := [name for name in _ALTERNATIVES if name in names]) > 1:
        # The one that was given is set first; the others appear when they are asked for.
        given = next((name for name in vars(value) if name in either), either[-1])
        names = [name for name in names if name not in either or name == given]
    arguments = {}
    for name in names:
        places = [f"_unbroadcasted_{name}", _ATTRIBUTES.get(name, name), name]
        if places := [place for place in places if hasattr(value, place)]:
            arguments[name] = _entry(getattr(value, places[0]))
        elif parameters[name].default is inspect.Parameter.empty:
            raise NotStock
    return arguments


def prior_from(entry: Any) -> Any:
    if isinstance(entry, list):
        return [prior_from(item) for item in entry]
    if not isinstance(entry, dict):
        return entry
    if "tensor" in entry:
        return torch.tensor(entry["tensor"], device="cpu")
    if "size" in entry:
        return torch.Size(entry["size"])
    if "inverse" in entry:
        return prior_from(entry["inverse"]).inv
    if (name := entry.get("constraint") or entry["class"]) not in _stock():
        raise ValueError(f"it names {name!r}, which is no distribution, transform or constraint of torch or Pyro here")
    if "constraint" in entry:
        return _stock()[name]
    with torch.device("cpu"):
        return _stock()[name](**{key: prior_from(value) for key, value in entry["arguments"].items()})
