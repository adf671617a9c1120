"""Tensors and distributions that a model made before the fit, and so outside `isolated`.

They are in float32, as torch's default is, while most fits are in float64. A distribution that was expanded out there
also keeps checking its values, which cannot be compiled.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch.distributions import Distribution, Transform
from torch.distributions.constraints import Constraint
from torch.overrides import TorchFunctionMode

from pyro_shuffle.compat import stop_validating, tree_map_only, validates
from pyro_shuffle.data import Data
from pyro_shuffle.models.priors import moved_to
from pyro_shuffle.program.batching import changes_its_argument, tensors_among


class WithOwnConstants:
    """The same model, whose constants are brought to the data's precision and device as it uses them."""

    def __init__(self, model: Callable[[Data], Any]) -> None:
        self.model = model
        self.is_needed = False  # whether any run so far has met such a constant

    def __call__(self, data: Data) -> Any:
        with _Promote(data.rows.x.dtype) as operations, _Adopt(data.rows.x) as sites:
            value = self.model(data)
        self.is_needed |= operations.has_acted or sites.has_acted
        return value


class _Promote(TorchFunctionMode):
    """In a float64 fit, an operation that mixes float32 with float64 is done in float64."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._is_on = dtype == torch.float64
        self.has_acted = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = tensors_among(args, kwargs) if self._is_on else []
        if len(tensors) > 1 and {torch.float32, torch.float64} <= {tensor.dtype for tensor in tensors}:
            name = getattr(func, "__name__", "")
            if name not in ("to", "type_as") and not changes_its_argument(name):
                self.has_acted = True
                args, kwargs = tree_map_only(Tensor, _promoted, (args, kwargs))
        return func(*args, **kwargs)


def _promoted(tensor: Tensor) -> Tensor:
    return tensor.double() if tensor.dtype == torch.float32 else tensor


class _Adopt(Messenger):
    """Gives a site a copy of a ready-made distribution, which suits the data and checks nothing."""

    def __init__(self, like: Tensor) -> None:
        super().__init__()
        self._like = like
        self.has_acted = False

    def _pyro_sample(self, msg: dict[str, Any]) -> None:
        msg["fn"] = self._adopted(msg["fn"])
        if msg["is_observed"] and self._is_foreign(msg["value"]):
            self.has_acted = True
            msg["value"] = moved_to(msg["value"], self._like)

    def _pyro_shuffled(self, msg: dict[str, Any]) -> None:
        name, scores, data = msg["args"]
        msg["args"] = name, replace(scores, fn=self._adopted(scores.fn)), data

    def _adopted(self, fn: Any) -> Any:
        if not any(map(self._is_foreign, _parts(fn))):
            return fn
        self.has_acted = True
        fn = moved_to(fn, self._like)
        for part in _parts(fn):
            if isinstance(part, Distribution):
                stop_validating(part)
        return fn

    def _is_foreign(self, part: Any) -> bool:
        if isinstance(part, Tensor):
            is_coarse = part.dtype == torch.float32 and self._like.dtype == torch.float64
            return is_coarse or part.device != self._like.device
        return isinstance(part, Distribution) and validates(part)


def _parts(fn: Any) -> list[Any]:
    """A distribution, and all that it is made of."""
    found: dict[int, Any] = {}
    waiting = [fn]
    while waiting:
        part = waiting.pop()
        if id(part) in found:
            continue
        found[id(part)] = part
        if isinstance(part, Distribution | Transform | Constraint):
            waiting += vars(part).values()
        elif type(part) in (list, tuple):
            waiting += part
    return list(found.values())
