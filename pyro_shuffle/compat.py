"""The private names of torch and Pyro that this package uses. A new release of either is most likely to break these.

The hooks that they document for subclasses, such as a handler's `_pyro_sample`, stay with those subclasses.
"""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Generator, Tensor
from torch.distributions import Distribution
from torch.distributions.constraints import Constraint
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only, tree_unflatten

__all__ = [
    "IS_ALL_TRUE",
    "UNSAFE_VIEW",
    "DispatchMode",
    "abandon_pool",
    "active_handlers",
    "all_arguments",
    "base_of_view",
    "copy_validation",
    "default_store",
    "is_batched",
    "is_deterministic",
    "is_masked_out",
    "largest_in_batch",
    "set_batch_shape",
    "shares_memory",
    "standard_gamma",
    "stop_validating",
    "stored_constraint",
    "transform_depth",
    "tree_flatten",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
    "tree_unflatten",
    "validates",
    "without_autograd",
    "writes_in_place",
    "written_arguments",
]

UNSAFE_VIEW = torch.ops.aten._unsafe_view
"""The reshape that torch uses inside a matrix product."""

IS_ALL_TRUE = torch._is_all_true
"""The test by which torch's distributions check their arguments."""

_IS_ALIAS = torch._C._is_alias_of  # type: ignore[attr-defined]


class DispatchMode(TorchDispatchMode):
    """Inside one, each of torch's operations passes through its `__torch_dispatch__`."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the default imports the compiler, which takes seconds


def is_batched(tensor: Tensor) -> bool:
    """Whether `tensor` stands for a batch under `torch.vmap`, so that its value cannot be read."""
    return torch._C._functorch.is_batchedtensor(tensor)


def largest_in_batch(count: Tensor) -> int:
    """The value of a count, or its largest if it stands for a batch under `torch.vmap`."""
    return int(torch.func.debug_unwrap(count).max())


def base_of_view(tensor: Tensor) -> Tensor | None:
    """The tensor of which this one is a view, if it is one."""
    return tensor._base


def shares_memory(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors, which may stand for batches, lie in the same storage."""
    if is_batched(first):
        return shares_memory(torch._C._functorch.get_unwrapped(first), second)
    return shares_memory(second, first) if is_batched(second) else _IS_ALIAS(first, second)


def transform_depth() -> int | None:
    """How many calls of `torch.vmap` and its kin the running code is inside."""
    return torch._C._functorch.maybe_current_level()


def writes_in_place(operation: Any) -> bool:
    """Whether an operation of `torch.ops.aten` changes one of its arguments."""
    return operation._schema.is_mutable


def all_arguments(operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """Every argument of an operation of `torch.ops.aten`, in order, with the defaults filled in."""
    return [*args, *(kwargs.get(each.name, each.default_value) for each in operation._schema.arguments[len(args) :])]


def written_arguments(operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that an operation of `torch.ops` changes."""
    pairs = zip(operation._schema.arguments, all_arguments(operation, args, kwargs), strict=True)
    return [value for each, value in pairs if each.alias_info is not None and each.alias_info.is_write]


def abandon_pool(device: torch.device, pool: Any) -> None:
    """Stop allocating from the pool of a CUDA graph whose capture never ended. It raises if the capture did end."""
    torch._C._cuda_endAllocateToPool(device.index, pool)
    torch._C._cuda_releasePool(device.index, pool)


def without_autograd() -> AbstractContextManager[Any]:
    """Skip even the bookkeeping that `torch.no_grad` keeps, which is much of a small operation's time."""
    return torch._C._AutoDispatchBelowADInplaceOrView()


def standard_gamma(concentration: Tensor, generator: Generator | None) -> Tensor:
    """Gamma draws of rate 1. `torch.distributions.Gamma` takes no generator."""
    return torch._standard_gamma(concentration, generator)


def set_batch_shape(distribution: Distribution, shape: tuple[int, ...]) -> None:
    distribution._batch_shape = torch.Size(shape)


def copy_validation(source: Distribution, copy: Distribution) -> None:
    """Make `copy` check its values if `source` does, without checking its arguments again."""
    copy._validate_args = source._validate_args


def validates(distribution: Distribution) -> bool:
    """Whether it checks its values, whatever the global setting."""
    return vars(distribution).get("_validate_args") is True


def stop_validating(distribution: Distribution) -> None:
    distribution._validate_args = False


def is_masked_out(distribution: Distribution) -> bool:
    """Whether it comes from `.mask(False)`, and so has a flat density."""
    return getattr(distribution, "_mask", None) is False


def active_handlers(runtime: Any) -> list[Any]:
    """The handlers that are in force, from the module `pyro.poutine.runtime`."""
    return list(runtime._PYRO_STACK)


def default_store() -> Any:
    """The key-value store of the process group that is running."""
    return torch.distributed.distributed_c10d._get_default_store()


def stored_constraint(store: Any, name: str) -> Constraint | None:
    """The constraint that Pyro's parameter `store` holds for a parameter."""
    return store._constraints.get(name)


def is_deterministic(site: Any) -> bool:
    """Whether a message, or a node of a trace, comes from `pyro.deterministic`."""
    return bool(site["infer"].get("_deterministic"))
