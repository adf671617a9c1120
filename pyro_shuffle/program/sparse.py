"""Matrix products of a recorded graph in which one side is a constant that is nearly all zeros, as indicators are."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, cast

import torch
from torch import Tensor, fx

aten = torch.ops.aten

_SMALLEST = 100_000  # entries
_DENSEST = 0.04  # share of them that are not 0


def sparse_product(node: fx.Node, constants: Mapping[fx.Node, Any]) -> Callable[[Tensor, Tensor], Tensor] | None:
    """A quicker stand-in for the node's operation, if it is such a product."""
    if node.target not in (aten.mm.default, aten.mv.default):
        return None
    left, right = (constants.get(argument) for argument in cast(tuple[fx.Node, fx.Node], node.args))
    if not (_is_sparse(left) or _is_sparse(right)):
        return None
    from scipy.sparse import csr_array  # slow to import

    if left is not None and _is_sparse(left):
        matrix = csr_array(left.numpy())
        return lambda _, other: torch.from_numpy(matrix @ other.numpy(force=True))
    assert right is not None
    transposed = csr_array(right.numpy().T)
    return lambda other, _: torch.from_numpy(transposed @ other.numpy(force=True).T).T.contiguous()


def _is_sparse(matrix: Tensor | None) -> bool:
    if matrix is None or not matrix.is_cpu or matrix.dtype not in (torch.float32, torch.float64):
        return False
    size = matrix.numel()
    return matrix.dim() == 2 and size >= _SMALLEST and int(matrix.count_nonzero()) <= _DENSEST * size
