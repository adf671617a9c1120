"""A numba type for `WIDTH` float32 values that stay in vector registers, as `_lanes` has for float64.

It has `+`, `-`, `*` and `/`, whose right side may be one number.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from pyro_shuffle.ops import _lanes
from pyro_shuffle.ops._lanes import FUSE

WIDTH = 2 * _lanes.WIDTH
HALF = _lanes.WIDTH

_FLOATS = ir.VectorType(ir.FloatType(), WIDTH)
_HALF_FLOATS = ir.VectorType(ir.FloatType(), HALF)
_ROWS = types.Array(types.float32, 2, "C")


class _SingleLanes(types.Type):
    pass


_LANES = _SingleLanes("SingleLanes")
register_model(_SingleLanes)(lambda manager, kind: models.PrimitiveModel(manager, kind, _FLOATS))


def empty(rows: int) -> np.ndarray:
    """An array (rows, WIDTH) for `load` and `store`, in which no row straddles two cache lines."""
    return _lanes.empty(rows).view(np.float32)


def _picked(builder: Any, lanes: Any, places: list[int]) -> Any:
    return builder.shuffle_vector(lanes, lanes, ir.VectorType(ir.IntType(32), len(places))(places))


def _repeated(builder: Any, number: Any) -> Any:
    return _picked(builder, builder.insert_element(_FLOATS(None), number, ir.IntType(32)(0)), [0] * WIDTH)


def _define(function: Callable, build: Callable) -> None:
    def build_with_number(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        number = context.cast(builder, values[1], signature.args[1], types.float32)
        return build(builder, values[0], _repeated(builder, number))

    def result(x: Any, y: Any) -> Any:
        return _LANES if x == _LANES and (y == _LANES or isinstance(y, types.Float)) else None

    type_callable(function)(lambda context: result)
    lower_builtin(function, _SingleLanes, _SingleLanes)(lambda _, builder, __, values: build(builder, *values))
    lower_builtin(function, _SingleLanes, types.Float)(build_with_number)


for _plus, _minus in (operator.add, operator.sub), (operator.iadd, operator.isub):
    _define(_plus, lambda builder, x, y: builder.fadd(x, y, flags=FUSE))
    _define(_minus, lambda builder, x, y: builder.fsub(x, y, flags=FUSE))
_define(operator.mul, lambda builder, x, y: builder.fmul(x, y, flags=FUSE))
_define(operator.truediv, lambda builder, x, y: builder.fdiv(x, y))
_define(max, lambda builder, x, y: builder.select(builder.fcmp_ordered(">", x, y), x, y))
_define(min, lambda builder, x, y: builder.select(builder.fcmp_ordered("<", x, y), x, y))


load, store = _lanes.define_load_and_store(_LANES, _FLOATS, _ROWS)


@intrinsic
def zeros(typing: Any) -> Any:
    return _LANES(), lambda context, builder, signature, values: _FLOATS(0.0)


@intrinsic
def add_product(typing: Any, sums: Any, row: Any, x: Any, y: Any) -> Any:
    """Add both halves of `x * y` to a row of `sums` (rows, HALF). That takes half the stores of a whole row."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address = _lanes.row_address(context, builder, _ROWS, values[0], values[1], _HALF_FLOATS)
        total = builder.load(address, align=4)
        for start in (0, HALF):
            halves = [_picked(builder, value, list(range(start, start + HALF))) for value in values[2:]]
            total = builder.fadd(total, builder.fmul(*halves, flags=FUSE), flags=FUSE)
        builder.store(total, address, align=4)

    return types.void(_ROWS, types.int64, _LANES, _LANES), build
