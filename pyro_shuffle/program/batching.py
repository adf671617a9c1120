"""`torch.vmap` for code that was not written with it in mind.

Models and distributions fill buffers in place, index by masks, and raise on a bad value. `vmap` and a recorded graph
allow none of that, so each such operation is swapped, as it is called, for one that gives the same numbers.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pyro_shuffle.compat import IS_ALL_TRUE, base_of_view, is_batched, shares_memory, transform_depth, tree_map_only

_NEW = {"new", "new_empty", "new_full", "new_ones", "new_zeros"}
_LIKE = {"empty_like", "full_like", "ones_like", "zeros_like"}
_RANDOM_FILLS = {"bernoulli_", "cauchy_", "exponential_", "geometric_", "log_normal_", "normal_", "uniform_"}
_OPERATORS = {f"__i{name}__": f"__{name}__" for name in ("add", "sub", "mul", "truediv", "pow", "and", "or", "xor")}
_MAY_SHARE_MEMORY = {"__get__", "__getitem__", "contiguous", "diagonal", "double", "flatten", "float", "narrow"}
_MAY_SHARE_MEMORY |= {"permute", "reshape", "select", "squeeze", "t", "to", "transpose", "unsqueeze", "view"}
_MAY_SHARE_MEMORY |= {"expand", "movedim", "ravel", "swapaxes", "unflatten"}


def batched(function: Callable[..., Any], in_dims: Any = 0, randomness: str = "error") -> Callable[..., Any]:
    """`torch.vmap(function)`, whose first argument has the batch.

    Where `function` would raise for one member of the batch, because a Cholesky factor does not exist or a
    distribution's arguments are invalid, that member's results are NaN.
    """

    def rewritten(*arguments: Tensor) -> Any:
        with _Rewriter(arguments[0]) as rewriter:
            results = function(*arguments)
        return tree_map_only(Tensor, rewriter.result, results)

    return torch.vmap(rewritten, in_dims, randomness=randomness)


def changes_its_argument(name: str) -> bool:
    """Whether torch's function of this name works in place."""
    return name == "__setitem__" or name in _OPERATORS or (name.endswith("_") and not name.endswith("__"))


def tensors_among(args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """The arguments that are tensors, and the tensors in those that are lists."""
    lists = (value if type(value) in (list, tuple) else (value,) for value in (*args, *kwargs.values()))
    return [part for parts in lists for part in parts if isinstance(part, Tensor)]


class _View(NamedTuple):
    tensor: Tensor
    source: Tensor
    take: Callable[[Tensor], Tensor]  # gives the same view of any tensor that is shaped like the source


class _Rewriter(TorchFunctionMode):
    """A *buffer* is a tensor that the function fills in part, or fills with a batch although it has none itself.

    The write is not made. The buffer's new contents are kept apart, and stand in wherever it or a view of it is read.
    """

    def __init__(self, anchor: Tensor) -> None:
        super().__init__()
        self._anchor = anchor  # any tensor that has the batch
        self._depth = transform_depth()
        self._contents: dict[int, tuple[Tensor, Tensor]] = {}  # each buffer and what it holds, by the buffer's id
        self._views: dict[int, _View] = {}  # by id, those of batched tensors, which torch does not keep track of
        self._checks: list[Tensor] = []  # where one is False, the function would have raised

    def result(self, tensor: Tensor) -> Tensor:
        """One of the function's results, as it is handed out."""
        tensor = self._read(tensor)
        if not self._checks or not tensor.is_floating_point():
            return tensor
        return tensor * torch.where(torch.stack(self._checks).all(), 1.0, torch.nan).to(tensor.dtype)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if transform_depth() != self._depth:  # the tensors of an inner `vmap` must not be kept beyond it
            args, kwargs = self._read_all((args, kwargs)) if self._contents else (args, kwargs)
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if args and isinstance(args[0], Tensor):
            first = args[0]
            if (name in _NEW or name in _LIKE) and is_batched(first):  # it may become a buffer
                blank = torch.empty(first.shape if name in _LIKE else (), dtype=first.dtype, device=first.device)
                return func(blank, *args[1:], **kwargs)
            if changes_its_argument(name) and self._becomes_buffer(name, args, kwargs):
                return self._write(name, first, *self._read_all((args[1:], kwargs)))
            if name in _MAY_SHARE_MEMORY and len(tensors_among(args, kwargs)) == 1:
                found = func(*args, **kwargs)
                if not isinstance(found, Tensor) or found is first:
                    return found
                if is_batched(first) and shares_memory(found, first):
                    self._views[id(found)] = _View(found, first, lambda other: func(other, *args[1:], **kwargs))
                if self._is_buffer(found) or not self._is_buffer(first):
                    return found
        if self._contents:
            args, kwargs = self._read_all((args, kwargs))
        if name == "__getitem__" and is_batched(args[0]):
            return func(args[0], _without_masks(args[1]))
        if name == "cumprod" and args and is_batched(args[0]) and kwargs.keys() <= {"dim"}:
            return _running_product(*args, **kwargs)
        if func is torch.linalg.cholesky and args and is_batched(args[0]):
            factor, failures = torch.linalg.cholesky_ex(*args, **kwargs)
            self._checks.append((failures == 0).all())
            return factor
        if func is IS_ALL_TRUE and is_batched(args[0]):
            self._checks.append(args[0].all())
            return True
        return func(*args, **kwargs)

    def _is_buffer(self, tensor: Tensor) -> bool:
        return bool(self._contents) and id(self._whole(tensor)) in self._contents

    def _becomes_buffer(self, name: str, args: Any, kwargs: dict[str, Any]) -> bool:
        if is_batched(args[0]):
            return name == "__setitem__" or id(args[0]) in self._views or self._is_buffer(args[0])
        if not self._whole(args[0]).is_contiguous():
            return False
        tensors = tensors_among(args, kwargs)
        return name in _RANDOM_FILLS or any(is_batched(tensor) or self._is_buffer(tensor) for tensor in tensors)

    def _read(self, tensor: Tensor) -> Tensor:
        if not self._is_buffer(tensor):
            return tensor
        whole, contents = self._contents[id(self._whole(tensor))]
        return contents if tensor is whole else contents.reshape(-1)[self._places(tensor)]

    def _read_all(self, values: Any) -> Any:
        return tree_map_only(Tensor, self._read, values, is_leaf=lambda value: isinstance(value, torch.Size))

    def _write(self, name: str, tensor: Tensor, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        if name != "__setitem__":
            self._store(tensor, None, self._after(name, self._read(tensor), args, kwargs))
            return tensor
        index, value = args
        value = torch.as_tensor(value, dtype=tensor.dtype, device=tensor.device)
        if _is_moving_mask(index) and value.numel() == 1:
            self._store(tensor, None, torch.where(_aligned(index, tensor), value.reshape(()), self._read(tensor)))
        else:
            self._store(tensor, self._places(tensor)[index], value)
        return None

    def _after(self, name: str, before: Tensor, args: Any, kwargs: dict[str, Any]) -> Tensor:
        """What the in-place method `name` would make of `before`."""
        plain = _OPERATORS.get(name, name[:-1])
        if name not in _RANDOM_FILLS and callable(getattr(before, plain, None)):
            after = getattr(before, plain)(*args, **kwargs)
        else:
            after = self._anchor.new_zeros(before.shape, dtype=before.dtype) + before
            getattr(after, name)(*args, **kwargs)
        if after.shape != before.shape:
            raise RuntimeError(f"{name} changes the shape of a tensor in place")
        return after.to(before.dtype)

    def _store(self, tensor: Tensor, places: Tensor | None, values: Tensor) -> None:
        """Put `values` at some `places` of the buffer that `tensor` is part of. With None, at all of its own."""
        whole = self._whole(tensor)
        if places is not None or tensor is not whole:
            places = self._places(tensor) if places is None else places
            values = values.reshape(values.shape[max(values.dim() - places.dim(), 0) :]).expand(places.shape)
            flat = self._read(whole).reshape(-1).scatter(0, places.reshape(-1), values.reshape(-1))
            values = flat.reshape(whole.shape)
        self._contents[id(whole)] = whole, values

    def _whole(self, tensor: Tensor) -> Tensor:
        """The tensor that this one is a view of, or else itself."""
        if id(tensor) in self._views:
            return self._whole(self._views[id(tensor)].source)
        base = None if is_batched(tensor) else base_of_view(tensor)
        return tensor if base is None else base

    def _places(self, tensor: Tensor) -> Tensor:
        """Where each entry lies in the flattened whole."""
        if id(tensor) in self._views:
            view = self._views[id(tensor)]
            return view.take(self._places(view.source).contiguous())
        whole = self._whole(tensor)
        places = torch.arange(whole.numel(), device=tensor.device)
        if tensor is whole:
            return places.view(whole.shape)
        return places.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset() - whole.storage_offset())


def _running_product(values: Tensor, dim: int) -> Tensor:
    """`cumprod`, by doubling. The gradient of torch's own writes in place, which takes seconds to record."""
    step = 1
    while values.dim() and step < values.shape[dim]:
        rest = values.shape[dim] - step
        products = values.narrow(dim, step, rest) * values.narrow(dim, 0, rest)
        values = torch.cat([values.narrow(dim, 0, step), products], dim)
        step *= 2
    return values


def _is_mask(index: Any) -> bool:
    return isinstance(index, Tensor) and index.dtype == torch.bool


def _is_moving_mask(index: Any) -> bool:
    return _is_mask(index) and is_batched(index)


def _aligned(mask: Tensor, tensor: Tensor) -> Tensor:
    """A mask that indexes the first dimensions of `tensor`, as one that broadcasts to it."""
    return mask.reshape((*mask.shape, *(1,) * (tensor.dim() - mask.dim())))


def _without_masks(index: Any) -> Any:
    """The same index, in which a mask that is the same for the whole batch has become the positions that it picks."""
    parts = index if isinstance(index, tuple) else (index,)
    is_fixed = [_is_mask(part) and part.dim() > 0 and not is_batched(part) for part in parts]
    if not any(is_fixed):
        return index
    pieces = (part.nonzero().unbind(1) if fixed else (part,) for part, fixed in zip(parts, is_fixed, strict=True))
    return tuple(part for piece in pieces for part in piece)
