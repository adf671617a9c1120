"""A numba type for ``WIDTH`` float64 values that stay in vector registers, with ``+ - * /`` and ``max``.

LLVM's own vectoriser keeps running sums in memory and has no vector exp. A vector type suits any processor,
since LLVM splits it into the registers that there are.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

WIDTH = 8
FUSE = ("contract",)  # allows fused multiply-adds, and keeps NaN and infinities

_FLOATS = ir.VectorType(ir.DoubleType(), WIDTH)
_INTEGERS = ir.VectorType(ir.IntType(64), WIDTH)
_ROWS = types.Array(types.float64, 2, "C")


class _Lanes(types.Type):
    pass


_LANES = _Lanes("Lanes")
register_model(_Lanes)(lambda manager, kind: models.PrimitiveModel(manager, kind, _FLOATS))


def empty(rows: int) -> np.ndarray:
    """An array (rows, WIDTH) for ``load`` and ``store``, in which no row straddles two cache lines."""
    memory = np.empty((rows + 1) * WIDTH)
    start = -memory.ctypes.data // 8 % WIDTH
    return memory[start : start + rows * WIDTH].reshape(rows, WIDTH)


def _define(function: Callable, build: Callable) -> None:
    type_callable(function)(lambda context: lambda x, y: _LANES if x == y == _LANES else None)
    lower_builtin(function, _Lanes, _Lanes)(lambda context, builder, signature, values: build(builder, *values))


_define(operator.add, lambda builder, x, y: builder.fadd(x, y, flags=FUSE))
_define(operator.sub, lambda builder, x, y: builder.fsub(x, y))
_define(operator.mul, lambda builder, x, y: builder.fmul(x, y, flags=FUSE))
_define(operator.truediv, lambda builder, x, y: builder.fdiv(x, y))
_define(max, lambda builder, x, y: builder.select(builder.fcmp_ordered(">", x, y), x, y))


def row_address(context: Any, builder: Any, rows: types.Array, array: Any, row: Any, vector: ir.VectorType) -> Any:
    """Where a row lies in an array of the type ``rows``, each of whose rows is one ``vector``."""
    data = context.make_array(rows)(context, builder, array).data
    return builder.gep(builder.bitcast(data, vector.as_pointer()), [row])


def define_load_and_store(lanes: types.Type, vector: ir.VectorType, rows: types.Array) -> tuple[Any, Any]:
    """``array[row]`` and ``array[row] = value`` for one type of lanes. The row must not be negative."""
    alignment = rows.dtype.bitwidth // 8

    @intrinsic
    def load(typing: Any, array: Any, row: Any) -> Any:
        def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            address = row_address(context, builder, rows, values[0], values[1], vector)
            return builder.load(address, align=alignment)

        return lanes(rows, types.int64), build

    @intrinsic
    def store(typing: Any, array: Any, row: Any, value: Any) -> Any:
        def build(context: Any, builder: Any, signature: Any, values: Any) -> None:
            address = row_address(context, builder, rows, values[0], values[1], vector)
            builder.store(values[2], address, align=alignment)

        return types.void(rows, types.int64, lanes), build

    return load, store


load, store = define_load_and_store(_LANES, _FLOATS, _ROWS)


@intrinsic
def full(typing: Any, value: Any) -> Any:
    """One number in every lane."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        lanes = _FLOATS(None)
        for lane in range(WIDTH):
            lanes = builder.insert_element(lanes, values[0], ir.IntType(32)(lane))
        return lanes

    return _LANES(types.float64), build


@intrinsic
def exp(typing: Any, x: Any) -> Any:
    """exp(x) for x <= 0, with a relative error under 1e-15. It is 0 below -708, and NaN stays NaN."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def multiply_add(a: Any, b: Any, c: Any) -> Any:
            return builder.fadd(builder.fmul(a, b, flags=FUSE), c, flags=FUSE)

        # x = n log(2) + r. Adding this number rounds to an integer, and leaves the exponent of 2^n in the low bits.
        rounder = _FLOATS(1.5 * 2**52 + 1023)
        rounded = multiply_add(values[0], _FLOATS(1 / math.log(2)), rounder)
        n = builder.fsub(rounded, rounder)
        r = values[0]
        for part in 0.6931471803691238, 1.9082149292705877e-10:  # of log(2); n times the first is exact
            r = multiply_add(n, _FLOATS(-part), r)
        series = _FLOATS(1 / math.factorial(12))
        for power in reversed(range(12)):
            series = multiply_add(series, r, _FLOATS(1 / math.factorial(power)))
        scale = builder.bitcast(builder.shl(builder.bitcast(rounded, _INTEGERS), _INTEGERS(52)), _FLOATS)
        tiny = builder.fcmp_ordered("<", values[0], _FLOATS(-708.0))
        return builder.select(tiny, _FLOATS(0.0), builder.fmul(series, scale))

    return _LANES(_LANES), build


@intrinsic
def count_bits(typing: Any, value: Any) -> Any:
    return types.int64(types.int64), lambda context, builder, signature, values: builder.ctpop(values[0])
