"""What makes two calls of `fit` the same call: for a checkpoint, and for the ranks of a job."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from functools import partial
from typing import Any, Protocol, runtime_checkable

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyro_shuffle.data import Data
from pyro_shuffle.data.rows import Rows
from pyro_shuffle.program.target import Target


@runtime_checkable
class _Kernel(Protocol):
    """A setting whose own attributes are settings."""

    def plan_steps(self) -> Any: ...


def identity(target: Target, linker: Target | None, method: Any, seed: int | None, checkpoint: bool) -> dict[str, Any]:
    """JSON values by the name of what they stand for. Call it inside `isolated`, and compare them with `difference`."""
    rows = target.rows
    return {
        "data": _plain(rows),
        "precision or device": f"{rows.x.dtype} on {rows.x.device.type}",
        "method": type(method).__name__,
        **{f"setting `{name}`": _plain(value) for name, value in vars(method).items()},
        "model": _model(target),
        "linking model": linker and _model(linker),
        "seed": seed,
        "use of a checkpoint": checkpoint,
    }


def difference(one: dict[str, Any], other: dict[str, Any]) -> str | None:
    """The name of the first thing that differs."""
    for name, value in one.items():
        if isinstance(value, dict) and other.get(name) and value["sites"] == other[name]["sites"]:
            tolerance = 1e-5 if "32" in one["precision or device"] else 1e-10  # another machine rounds differently
            if not np.allclose(value["densities"], other[name]["densities"], tolerance, tolerance):
                return name
        elif value != other.get(name):
            return name
    return None


def _model(target: Target) -> dict[str, list[Any]]:
    return {"sites": [f"{name}{list(site.shape)}" for name, site in target.sites.items()], "densities": _probe(target)}


def _probe(target: Target) -> list[float]:
    """Sums of the log densities at two fixed points, which do not depend on a module's first weights."""
    some, rows = target.sample()
    sums = []
    continuous = target.indices(target.continuous)
    for spread in (0.3, 1e-4):
        point = some.first_point(0.0)
        point[continuous] = spread * torch.arange(1, len(continuous) + 1).square().to(point).sin()
        run = some.run(point)
        for term in (run.log_prior, run.pairs(target.rows.groups.any_matching[rows])):
            sums.append(float(term.double().nan_to_num().asinh().abs().mean()))
    return sums


def _plain(value: Any) -> Any:
    if isinstance(value, Data):
        return _plain(value.rows)
    if isinstance(value, Rows):
        groups = value.groups
        extras = {str(name): extra for name, extra in value.extras.items()}
        parts: list[Any] = [value.x, value.y, groups.of_input, groups.of_output, *(value.mismatch or ())]
        if value.candidates is not None:
            parts += [value.candidates.inputs, value.candidates.outputs, value.candidates.log_odds]
        return _plain([*parts, *sorted(extras.items())])
    if isinstance(value, Tensor | np.ndarray):
        array = np.ascontiguousarray(value.detach().cpu() if isinstance(value, Tensor) else value)
        return f"{array.shape} {hashlib.sha256(array.reshape(-1).view(np.uint8).data).hexdigest()}"
    if isinstance(value, _Kernel):  # a list is left out, since the copy that runs may append to it
        settings = [(name, item) for name, item in vars(value).items() if not isinstance(item, list)]
        return _plain([type(value).__name__, *settings])
    if isinstance(value, Mapping):
        return _plain(sorted(value.items(), key=lambda item: str(item[0])))
    if isinstance(value, partial):
        return _plain([value.func, value.args, value.keywords])
    if isinstance(value, pd.Series | pd.DataFrame):
        return _plain(value.to_numpy())
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if value is None or isinstance(value, str | int | float | np.generic):
        return str(value)
    return getattr(value, "__name__", type(value).__name__)
