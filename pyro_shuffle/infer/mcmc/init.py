"""Starting values that a user gives: by site name, or by one of Pyro's strategies."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyro_shuffle.infer.engine import Engine
from pyro_shuffle.program.isolation import forked_streams
from pyro_shuffle.program.target import Run, Target

Init = Mapping[str, Any] | Callable[..., Any]


def check_init_kind(init: Any) -> None:
    if init is not None and not isinstance(init, Mapping) and (isinstance(init, type) or not callable(init)):
        raise TypeError(
            f"init is a {type(init).__name__}. Give values by site name, as in init={{'sigma': 1.0}} or "
            "init={'sigma': [one, for, each, chain]}, or a strategy such as pyro.infer.autoguide.init_to_median."
        )


def check_init(init: Init, target: Target, engine: Engine, chains: int, borrowed: Collection[str] = ()) -> None:
    """Raise if `init` cannot start these chains. The `borrowed` sites are drawn elsewhere, so it must not name them."""
    if not engine.takes_init:
        raise ValueError(
            "init cannot start ps.NCFR or a linking model, whose samplers build their own first state. Leave it out."
        )
    for name in _named(init):
        if name in borrowed and name in target.sites:
            raise ValueError(f"init names {name!r}, which is drawn with the pairs and has its own start. Leave it out.")
    with forked_streams(target.rows.x.device):
        with_init(init, target, target.first_point(0.0).repeat(chains, 1))


def init_note(init: Init | None) -> list[str]:
    """For the plan."""
    if init is None:
        return []
    if isinstance(init, Mapping):
        return [f"the chains started from the given values of {', '.join(init) or 'no site'}"]
    strategy = init.func if isinstance(init, partial) else init
    return [f"the chains started from {getattr(strategy, '__name__', 'the given strategy')}"]


def with_init(init: Init, target: Target, points: Tensor) -> Tensor:
    """The chains' `points`, with the values that `init` gives. A site's support may rest on the sites before it."""
    for name in _named(init):
        if name not in target.sites:
            near = difflib.get_close_matches(str(name), list(target.sites), 1)
            hint = f" Did you mean {near[0]!r}?" if near else ""
            raise ValueError(f"init names {name!r}, but the model's latent sites are {list(target.sites)}.{hint}")
    some = target.sample()[0]
    points = points.clone()
    for name in target.sites:
        if isinstance(init, Mapping) and name not in init:
            continue
        for chain, point in enumerate(points):
            run = some.run(point)
            if isinstance(init, Mapping):
                value = _for_each_chain(name, init[name], run.values[name], len(points))[chain]
            elif (given := _from_strategy(init, name, target, run)) is not None:
                value = _for_each_chain(name, given, run.values[name], len(points))[chain]
            else:
                continue
            point[target.indices([name])] = _unconstrained(name, value.to(point), run).flatten()
    return points


def _named(init: Init) -> Collection[str]:
    """The names in a mapping, or in `init_to_value`."""
    if isinstance(init, Mapping):
        return init
    return init.keywords.get("values", ()) if isinstance(init, partial) else ()


def _from_strategy(strategy: Callable[..., Any], name: str, target: Target, run: Run) -> Any:
    """None if it has nothing to say of the site."""
    if name not in run.fns:  # a module's parameter, which has no distribution
        return strategy({"name": name}) if name in _named(strategy) else None
    site = {"type": "sample", "name": name, "fn": run.fns[name], "value": None, "is_observed": False, "infer": {}}
    try:
        return strategy(site | {"args": (), "kwargs": {}})
    except NotImplementedError:
        if target.sites[name].discrete is None:
            raise
        return None  # most strategies work on an unconstrained scale, which a discrete site lacks


def _for_each_chain(name: str, given: Any, like: Tensor, chains: int) -> Tensor:
    """(chains, *like.shape)."""
    try:
        value = given.detach().double() if isinstance(given, Tensor) else torch.tensor(np.array(given, dtype=float))
    except (TypeError, ValueError) as error:
        raise TypeError(f"init[{name!r}] is {given!r}. Give a number, or an array of numbers.") from error
    whole = (chains, *like.shape)
    if value.shape not in ((), like.shape, whole):
        raise ValueError(
            f"init[{name!r}] has shape {tuple(value.shape)}. Give one number, the site's shape {tuple(like.shape)}, or "
            f"{whole} for a value for each of the {chains} chain(s)."
        )
    return value.expand(whole)


def _unconstrained(name: str, value: Tensor, run: Run) -> Tensor:
    shown = np.array2string(value.cpu().numpy(), threshold=8, separator=", ")
    if not value.isfinite().all():
        raise ValueError(f"init gives {name!r} the value {shown}. Give finite numbers.")
    if name not in run.fns:
        return value
    support: Any = run.fns[name].support
    if not support.check(value).all():
        raise ValueError(f"init gives {name!r} the value {shown}, outside the support of its prior, {support}.")
    if name not in run.inverses:
        return value
    while hasattr(support, "base_constraint"):
        support = support.base_constraint
    edges = [getattr(support, edge) for edge in ("lower_bound", "upper_bound") if hasattr(support, edge)]
    raw = run.inverses[name](value)
    if any((value == edge).any() for edge in edges) or not raw.isfinite().all():
        raise ValueError(f"init gives {name!r} the value {shown}, on the edge of its support. Move it inside.")
    return raw
