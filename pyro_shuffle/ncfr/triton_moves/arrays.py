"""What the kernels are given. All tensors are contiguous, and float64 unless they say otherwise."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from pyro_shuffle.ncfr.parameters import Parameters
from pyro_shuffle.ncfr.reader import Reader

TILE = tl.constexpr(512)
"""The rows that one program takes, in a kernel that runs over all of them."""


def kernel(warps: int = 4, varying: Sequence[str] = ()) -> Callable[[Callable[..., None]], Any]:
    """`triton.jit` for a function that is launched. One build serves all values of the `varying` integers."""
    options = {"num_warps": lambda _: warps, "enable_fp_fusion": lambda _: True}  # some versions warn unless told
    return lambda function: triton.heuristics(options)(triton.jit(function, do_not_specialize=varying))


class Sizes(NamedTuple):
    """A size in capitals is a power of two that holds the one that it names, and is compiled in."""

    chains: int
    slots: int  # W, those in this sweep
    cap: int  # C, the model's
    rows: int
    inputs: int
    outputs: int
    rank: int
    tiles: int
    CAP: tl.constexpr
    INPUTS: tl.constexpr
    OUTPUTS: tl.constexpr
    RANK: tl.constexpr  # with room for the constant
    TILES: tl.constexpr

    @staticmethod
    def of(model: Reader, params: Parameters) -> Sizes:
        chains, slots, outputs = params.loadings.shape
        inputs = len(model.x_unit)
        rank = len(model.basis.eigenvalues)
        tiles = triton.cdiv(model.num_rows, TILE.value)
        blocks = [block(size) for size in (model.slots, inputs, outputs, rank + 1, tiles)]
        return Sizes(chains, slots, model.slots, model.num_rows, inputs, outputs, rank, tiles, *blocks)


def block(size: int) -> tl.constexpr:
    return tl.constexpr(triton.next_power_of_2(max(size, 2)))


class Fields(NamedTuple):
    """Those of `Parameters` that kernels read and write."""

    usage: Tensor
    loadings: Tensor
    slopes: Tensor
    factor_mean: Tensor
    factor_variance: Tensor
    loading_variance: Tensor
    gate_slopes: Tensor
    gate_variance: Tensor
    factors: Tensor
    sigma: Tensor
    slope_variance: Tensor
    gate_median: Tensor
    alpha: Tensor

    @staticmethod
    def of(params: Parameters) -> Fields:
        """They share the memory of `params`, whose fields are made contiguous for that."""
        for name in Fields._fields:
            setattr(params, name, getattr(params, name).contiguous())
        return Fields(*(getattr(params, name) for name in Fields._fields))
