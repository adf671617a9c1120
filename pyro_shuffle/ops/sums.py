"""Sums into indexed places, with one result for one input.

On a GPU, torch's `index_add` and `scatter_add` add by atomics, in any order, so their rounding differs between runs
and a chain soon takes another path. An accumulating `index_put` sorts the places first. Whole numbers need neither.
"""

import torch
from torch import Tensor


def index_add(target: Tensor, dim: int, index: Tensor, values: Tensor, alpha: float = 1) -> Tensor:
    """`target.index_add(dim, index, values)`."""
    if target.is_cpu or not target.is_floating_point():
        return target.index_add(dim, index, values, alpha=alpha)
    values = values if alpha == 1 else alpha * values
    sums = target.movedim(dim, 0).index_put((index,), values.movedim(dim, 0), accumulate=True)
    return sums.movedim(0, dim).contiguous()


def scatter_add(target: Tensor, dim: int, index: Tensor, values: Tensor) -> Tensor:
    """`target.scatter_add(dim, index, values)`."""
    if target.is_cpu or not target.is_floating_point():
        return target.scatter_add(dim, index, values)
    places = list(torch.meshgrid([torch.arange(size, device=index.device) for size in index.shape], indexing="ij"))
    places[dim] = index
    return target.index_put(tuple(places), values[tuple(map(slice, index.shape))], accumulate=True)
