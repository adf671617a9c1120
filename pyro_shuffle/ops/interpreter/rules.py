"""Torch's operations in terms of the interpreter's instructions.

A rule takes the assembler and then every argument of the operation in `torch.ops.aten`, in order, with slots for
tensors. Its result is cast and broadcast afterwards. It raises `Unsupported` to leave the operation to torch.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import torch

from pyro_shuffle.ops.interpreter import loop
from pyro_shuffle.ops.interpreter.assembler import (
    Assembler,
    Index,
    Operand,
    Slot,
    Unsupported,
    broadcast,
    constant,
    empty,
)

aten = torch.ops.aten
Dims = Sequence[int] | int | None

_MOST_PRODUCTS = 200_000  # in a matrix product; beyond, BLAS is quicker unless the matrices are thin
_LARGEST_MATRIX = 20  # rows, for linear algebra, which takes a few instructions a row
_MOST_CALLS = 500  # of a function that takes one number at a time; torch's take vectors


def _require(condition: object) -> None:
    if not condition:
        raise Unsupported


# Element by element


def _elementwise(name: str, code: Assembler, *operands: Operand) -> Slot:
    _require(len(operands) == loop.OPERANDS[name])
    if name in loop.FUNCTIONS:
        slot = broadcast([code.slot(operand) for operand in operands])[0]
        _require(math.prod(slot.shape) <= _MOST_CALLS)
    return code.map(name, *operands)


def _compare(name: str, code: Assembler, x: Slot, y: Operand) -> Slot:
    """Torch rounds both sides to their common dtype, so that in float32 0.1 equals 0.1."""
    if x.dtype != torch.float64 or not x.shape:
        examples = [torch.empty([1][: len(v.shape)], dtype=v.dtype) if isinstance(v, Slot) else v for v in (x, y)]
        if torch.result_type(*examples) == torch.float32:  # type: ignore[arg-type]
            return code.map(name, code.cast(x, torch.float32), code.cast(y, torch.float32))
    return code.map(name, x, y)


def _bitwise(name: str, code: Assembler, *operands: Operand) -> Slot:
    _require(all(isinstance(operand, Slot) and operand.dtype == torch.bool for operand in operands))
    return code.map(name, *operands)


def _scaled(code: Assembler, x: Operand, factor: float) -> Operand:
    return x if factor == 1 else code.map("mul", x, factor)


def _divide(code: Assembler, x: Operand, y: Operand, rounding: str | None = None) -> Slot:
    if rounding is None:
        return code.map("div", x, y)
    _require(all(code.slot(operand).dtype == torch.int64 for operand in (x, y)))  # or the quotient may round up
    return code.map(rounding, code.map("div", x, y))


def _remainder(code: Assembler, x: Operand, y: Operand) -> Slot:
    if any(code.slot(operand).dtype != torch.int64 for operand in (x, y)):
        return _elementwise("remainder", code, x, y)
    return code.map("addcmul", x, _divide(code, x, y, "floor"), y, -1.0)


def _power(code: Assembler, x: Operand, y: Operand) -> Slot:
    if isinstance(y, Slot) or y not in (0, 1, 2, 3, 0.5, -0.5, -1, -2):
        _require(any(code.slot(operand).dtype.is_floating_point for operand in (x, y)))
        return _elementwise("pow", code, x, y)
    if abs(y) == 0.5:
        return code.map("sqrt" if y > 0 else "rsqrt", x)
    product = code.slot(reduce(partial(code.map, "mul"), [x] * int(abs(y)) or [1.0]))
    return code.map("reciprocal", product) if y < 0 else product


def _clamp(code: Assembler, x: Slot, low: Operand | None, high: Operand | None) -> Slot:
    x = x if low is None else code.map("maximum", x, low)
    return x if high is None else code.map("minimum", x, high)


def _nan_to_num(code: Assembler, x: Slot, nan: float | None, top: float | None, bottom: float | None) -> Slot:
    _require(x.dtype.is_floating_point)
    most = torch.finfo(x.dtype).max
    return code.map("nan_to_num", x, nan or 0.0, most if top is None else top, -most if bottom is None else bottom)


def _logit(code: Assembler, x: Slot, margin: float | None) -> Slot:
    _require(margin is None)
    return code.map("log", code.map("div", x, code.map("sub", 1.0, x)))


def _logit_backward(code: Assembler, grad: Slot, x: Slot, margin: float | None) -> Slot:
    _require(margin is None)
    return code.map("over_variance", grad, x)


def _log_sigmoid(code: Assembler, x: Slot) -> list[Slot]:
    tail = code.map("exp", code.map("neg", code.map("abs", x)))
    return [code.map("sub", code.map("minimum", x, 0.0), code.map("log1p", tail)), tail]


# Sums and products


def _dims(x: Slot, dims: Dims) -> list[int]:
    """No dimensions mean all of them."""
    _require(x.shape)
    return [dim % len(x.shape) for dim in ([dims] if isinstance(dims, int) else dims or range(len(x.shape)))]


def _sum(code: Assembler, x: Slot, dims: Dims = None, keep: bool = False, dtype: torch.dtype | None = None) -> Slot:
    dims = _dims(x, dims)
    return code.reduce("total", dims, code.cast(x, dtype or x.dtype)).without(() if keep else dims)


def _mean(code: Assembler, x: Slot, dims: Dims = None, keep: bool = False, dtype: torch.dtype | None = None) -> Slot:
    return code.map("div", _sum(code, x, dims, keep, dtype), math.prod(x.shape[dim] for dim in _dims(x, dims)))


def _extreme(sign: float, code: Assembler, x: Slot, dims: Dims = None, keep: bool = False) -> Slot:
    dims = _dims(x, dims)
    return code.slot(_scaled(code, code.reduce("largest", dims, x, sign), sign)).without(() if keep else dims)


def _best(sign: float, code: Assembler, x: Slot, dim: int | None, keep: bool) -> list[Slot]:
    """The extreme and its first position. A NaN counts as the extreme."""
    _require(dim is not None)
    (dim,) = _dims(x, dim)
    top = _extreme(sign, code, x, dim, True)
    positions = constant(np.arange(x.shape[dim]).reshape(-1, *[1] * (len(x.shape) - 1 - dim)), torch.int64)
    is_top = code.map("logical_or", code.map("eq", x, top), code.map("isnan", x))
    first = _extreme(-1, code, code.map("where", is_top, positions, math.inf), dim, keep)
    return [top.without(() if keep else [dim]), first]


def _norm(code: Assembler, x: Slot, order: float, dims: Dims, keep: bool, _dtype: torch.dtype | None) -> Slot:
    _require(order == 2)
    dims = _dims(x, dims)
    return code.map("sqrt", code.reduce("total", dims, x, x)).without(() if keep else dims)


def _truth(sign: float, code: Assembler, x: Slot, dims: Dims = None, keep: bool = False) -> Slot:
    _require(dims != [])  # which here means none
    return _extreme(sign, code, code.cast(x, torch.bool), dims, keep)


def _logsumexp(code: Assembler, x: Slot, dims: Dims, keep: bool) -> Slot:
    top = _extreme(1, code, x, dims, True)
    top = code.map("where", code.map("isinf", top), 0.0, top)
    total = _sum(code, code.map("exp", code.map("sub", x, top)), dims, True)
    return code.map("add", code.map("log", total), top).without(() if keep else _dims(x, dims))


def _softmax(in_logs: bool, code: Assembler, x: Slot, dim: int, _widen: bool) -> Slot:
    shifted = code.map("sub", x, _extreme(1, code, x, dim, True))
    weights = code.map("exp", shifted)
    total = _sum(code, weights, dim, True)
    return code.map("sub", shifted, code.map("log", total)) if in_logs else code.map("div", weights, total)


def _softmax_backward(code: Assembler, grad: Slot, y: Slot, dim: int, _dtype: torch.dtype) -> Slot:
    return code.map("mul", y, code.map("sub", grad, code.reduce("total", _dims(y, dim), grad, y)))


def _log_softmax_backward(code: Assembler, grad: Slot, y: Slot, dim: int, _dtype: torch.dtype) -> Slot:
    return code.map("addcmul", grad, code.map("exp", y), _sum(code, grad, dim, True), -1.0)


def _scan(name: str, code: Assembler, x: Slot, dim: int, dtype: torch.dtype | None) -> Slot:
    return code.scan(name, code.cast(x, dtype or x.dtype), *_dims(x, dim))


def _matmul(code: Assembler, x: Slot, y: Slot) -> Slot:
    if len(y.shape) == 1:
        dim = len(x.shape) - 1
    else:
        x, y = broadcast([x.unsqueeze(-1), y.unsqueeze(-3)])
        dim = len(x.shape) - 2
    products = math.prod(x.shape)
    crossing = products // x.shape[dim] + sum(each.buffer.size for each in (x, y) if each.buffer.contents is None)
    _require(products <= max(_MOST_PRODUCTS, 8 * crossing))  # BLAS would have to pay for copies to the arena and back
    return code.reduce("total", [dim], x, y).without([dim])


def _add_matmul(code: Assembler, start: Slot, x: Slot, y: Slot, beta: float, alpha: float) -> Slot:
    _require(beta == 1 and alpha != 0)
    return code.map("add", start, _scaled(code, _matmul(code, x, y), alpha))


def _solve_triangular(code: Assembler, matrix: Slot, x: Slot, upper: bool, left: bool, has_unit_diagonal: bool) -> Slot:
    """By substitution, a row of the solution at a time."""
    if not left:
        return _solve_triangular(
            code, matrix.transposed(), x.transposed(), not upper, True, has_unit_diagonal
        ).transposed()
    side = matrix.shape[-1]
    _require(side <= _LARGEST_MATRIX)
    result = empty((*np.broadcast_shapes(matrix.shape[:-2], x.shape[:-2]), *x.shape[-2:]))
    _require(side * result.buffer.size <= _MOST_PRODUCTS)
    for done, k in enumerate(reversed(range(side)) if upper else range(side)):
        weights = matrix.narrow(-2, k, 1)
        row = x.narrow(-2, k, 1)
        if done:
            known = (k + 1 if upper else 0, done)
            row = code.map("sub", row, _matmul(code, weights.narrow(-1, *known), result.narrow(-2, *known)))
        if not has_unit_diagonal:
            row = code.map("div", row, weights.narrow(-1, k, 1))
        code.copy(result.narrow(-2, k, 1), row)
    return result


def _cholesky(code: Assembler, matrix: Slot, upper: bool, _checks: bool) -> list[Slot]:
    """A column at a time. If a matrix is not positive definite the run stops, so torch's error code is always 0."""
    side = matrix.shape[-1]
    _require(side <= _LARGEST_MATRIX and not upper)
    result = code.filled(matrix.shape, 0.0)
    for k in range(side):
        column = matrix.narrow(-2, k, side - k).narrow(-1, k, 1)
        if k:
            known = result.narrow(-2, k, side - k).narrow(-1, 0, k)
            column = code.map("sub", column, code.reduce("total", _dims(known, -1), known, known.narrow(-2, 0, 1)))
        column = code.map("div", column, code.map("sqrt", column.narrow(-2, 0, 1)))
        code.copy(result.narrow(-2, k, side - k).narrow(-1, k, 1), column)
    code.check(code.map("mul", result, 0.0).buffer)  # a pivot that is not positive has left a NaN
    return [result, constant(np.array(0), torch.int32)]


# Moving elements


def _cat(code: Assembler, parts: list[Slot], dim: int) -> Slot:
    shape = list(parts[0].shape)
    shape[dim] = sum(part.shape[dim] for part in parts)
    result = empty(shape)
    start = 0
    for part in parts:
        code.copy(result.narrow(dim, start, part.shape[dim]), part)
        start += part.shape[dim]
    return result


def _into_view(view: Any, code: Assembler, x: Slot, part: Slot, *where: Any) -> Slot:
    """A copy of `x`, with `part` in one of its views."""
    result = code.filled(x.shape, x)
    code.copy(code.view(result, view, *where), code.cast(part, x.dtype))
    return result


def _view_backward(view: Any, code: Assembler, grad: Slot, shape: Sequence[int], *where: Any) -> Slot:
    return _into_view(view, code, code.slot(0.0).expand(shape), grad, *where)


def _pad(code: Assembler, x: Slot, widths: list[int], value: float) -> Slot:
    for dim, (before, after) in enumerate(zip(widths[::2], widths[1::2], strict=True), 1):
        x = x.narrow(-dim, max(-before, 0), x.shape[-dim] + min(before, 0) + min(after, 0))  # a negative width cuts
        sides = [code.slot(value).expand(x.narrow(-dim, 0, max(width, 0)).shape) for width in (before, after)]
        x = _cat(code, [sides[0], x, sides[1]], -dim)
    return x


def _flip(code: Assembler, x: Slot, dims: list[int]) -> Slot:
    for dim in _dims(x, dims) if dims else ():
        strides = [-stride if k == dim else stride for k, stride in enumerate(x.strides)]
        x = x.strided(x.shape, strides, (x.shape[dim] - 1) * x.strides[dim])
    return code.filled(x.shape, x, x.dtype)  # torch has no negative strides


def _triangle(keep: Callable[..., np.ndarray], code: Assembler, x: Slot, diagonal: int) -> Slot:
    return code.map("where", constant(keep(np.ones(x.shape[-2:]), diagonal), torch.bool), x, 0.0)


def _diag_embed(code: Assembler, x: Slot, offset: int, *dims: int) -> Slot:
    _require([dim % (len(x.shape) + 1) for dim in dims] == [len(x.shape) - 1, len(x.shape)])
    side = x.shape[-1] + abs(offset)
    return _view_backward(aten.diagonal.default, code, x, (*x.shape[:-1], side, side), offset, *dims)


def _along(x: Slot, dim: int, positions: Slot) -> tuple[Slot, Index]:
    """The elements that `torch.gather` means."""
    (dim,) = _dims(x, dim)
    _require(len(positions.shape) == len(x.shape))
    base = x.strided(positions.shape, [0 if k == dim else stride for k, stride in enumerate(x.strides)])
    return base, Index(positions, x.shape[dim], x.strides[dim], wraps=False)


def _at(code: Assembler, x: Slot, indices: Sequence[Slot | None], wraps: bool = True) -> tuple[Slot, Index]:
    """The elements that `x[indices]` means."""
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    _require(all(index.dtype == torch.int64 for index in given.values()))
    first = min(given) if max(given) - min(given) < len(given) else 0  # where the indices' dimensions go
    base = x.without(given)
    positions = broadcast(list(given.values()))
    for _ in base.shape[first:]:
        positions = [each.unsqueeze(-1) for each in positions]
    for _ in range(max(len(index.shape) for index in given.values())):
        base = base.unsqueeze(first)
    each_dim = [Index(each, x.shape[dim], x.strides[dim], wraps) for dim, each in zip(given, positions, strict=True)]
    if len(each_dim) == 1:
        return base, each_dim[0]
    # Looking up each index's distance in a table also checks its range.
    tables = [constant(np.arange(index.size) * index.stride, torch.int64) for index in each_dim]
    distances = [
        code.gather(table.without([0]), index._replace(stride=table.strides[0]))
        for table, index in zip(tables, each_dim, strict=True)
    ]
    return base, Index(reduce(partial(code.map, "add"), distances), x.buffer.size, 1, wraps=False)


def _slices(code: Assembler, x: Slot, dim: int, positions: Slot) -> tuple[Slot, Index]:
    """The elements that `torch.index_select` means."""
    return _at(code, x, [*[None] * _dims(x, dim)[0], code.reshape(positions, positions.shape or (1,))], wraps=False)


def _put(code: Assembler, x: Slot, indices: list[Slot | None], values: Slot, adds: bool, _unsafe: bool = False) -> Slot:
    result = code.filled(x.shape, x)
    base, index = _at(code, result, indices)
    spare = len(values.shape) - len(base.shape)  # torch allows leading dimensions of size 1
    code.scatter(base, index, values.without(range(spare)), adds)
    return result


def _put_slices(
    adds: bool, code: Assembler, x: Slot, dim: int, positions: Slot, values: Slot, alpha: float = 1
) -> Slot:
    result = code.filled(x.shape, x)
    code.scatter(*_slices(code, result, dim, positions), _scaled(code, values, alpha), adds)
    return result


def _scatter(adds: bool, code: Assembler, x: Slot, dim: int, positions: Slot, values: Operand, *how: str) -> Slot:
    _require(not how)
    result = code.filled(x.shape, x)
    base, index = _along(result, dim, positions)
    if isinstance(values, Slot):
        _require(len(values.shape) == len(x.shape))
        values = values.strided(positions.shape, values.strides)
    code.scatter(base, index, values, adds)
    return result


RULES: dict[str, Callable[..., Any]] = {
    **{name: partial(_elementwise, name) for name in loop.OPERANDS},
    **{name: partial(_compare, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{f"bitwise_{name}": partial(_bitwise, f"logical_{name}") for name in ("not", "and", "or", "xor")},
    "add": lambda code, x, y, alpha: code.map("add", x, _scaled(code, y, alpha)),
    "sub": lambda code, x, y, alpha: code.map("sub", x, _scaled(code, y, alpha)),
    "rsub": lambda code, x, y, alpha: code.map("sub", y, _scaled(code, x, alpha)),
    "div": _divide,
    "floor_divide": partial(_divide, rounding="floor"),
    "remainder": _remainder,
    "pow": _power,
    "sgn": partial(_elementwise, "sign"),
    "clamp": _clamp,
    "clamp_min": partial(_elementwise, "maximum"),
    "clamp_max": partial(_elementwise, "minimum"),
    "relu": lambda code, x: code.map("maximum", x, 0.0),
    "masked_fill": lambda code, x, mask, value: code.map("where", mask, value, x),
    "nan_to_num": _nan_to_num,
    "xlogy": lambda code, x, y: code.map("times_log", x, y, code.map("log", y)),
    "special_xlog1py": lambda code, x, y: code.map("times_log", x, y, code.map("log1p", y)),
    "log_sigmoid_forward": _log_sigmoid,
    "logit": _logit,
    "logit_backward": _logit_backward,
    "_to_copy": lambda code, x, *options: x,
    "copy": lambda code, x, source, non_blocking: source.without(range(len(source.shape) - len(x.shape))),
    "fill": lambda code, x, value: value,
    "zero": lambda code, x: 0.0,
    "empty_like": lambda code, x, *options: 0.0,
    "sum": _sum,
    "mean": _mean,
    "sum.default": lambda code, x, dtype: _sum(code, x, dtype=dtype),
    "mean.default": lambda code, x, dtype: _mean(code, x, dtype=dtype),
    "max.default": partial(_extreme, 1),
    "min.default": partial(_extreme, -1),
    "amax": partial(_extreme, 1),
    "amin": partial(_extreme, -1),
    "max.dim": partial(_best, 1),
    "min.dim": partial(_best, -1),
    "argmax": lambda code, x, dim, keep: _best(1, code, x, dim, keep)[1],
    "argmin": lambda code, x, dim, keep: _best(-1, code, x, dim, keep)[1],
    "linalg_vector_norm": _norm,
    "any": partial(_truth, 1),
    "all": partial(_truth, -1),
    "logsumexp": _logsumexp,
    "_softmax": partial(_softmax, False),
    "_log_softmax": partial(_softmax, True),
    "_softmax_backward_data": _softmax_backward,
    "_log_softmax_backward_data": _log_softmax_backward,
    "cumsum": partial(_scan, "running_sum"),
    "cumprod": partial(_scan, "running_product"),
    **dict.fromkeys(("mm", "bmm", "mv", "dot"), _matmul),
    **dict.fromkeys(("addmm", "baddbmm", "addmv"), _add_matmul),
    "linalg_solve_triangular": _solve_triangular,
    "linalg_cholesky_ex": _cholesky,
    "cat": _cat,
    "stack": lambda code, parts, dim: _cat(code, [part.unsqueeze(dim) for part in parts], dim),
    "constant_pad_nd": _pad,
    "flip": _flip,
    "tril": partial(_triangle, np.tril),
    "triu": partial(_triangle, np.triu),
    "diag_embed": _diag_embed,
    **{f"{name}_scatter": partial(_into_view, getattr(aten, name)) for name in ("slice", "select", "diagonal")},
    **{f"{name}_backward": partial(_view_backward, getattr(aten, name)) for name in ("slice", "select", "diagonal")},
    "index": lambda code, x, indices: code.gather(*_at(code, x, indices)),
    "index_select": lambda code, x, dim, positions: code.gather(*_slices(code, x, dim, positions)),
    "gather": lambda code, x, dim, positions, sparse: code.gather(*_along(x, dim, positions)),
    "index_put": _put,
    "_index_put_impl": _put,
    "index_add": partial(_put_slices, True),
    "index_copy": partial(_put_slices, False),
    "scatter": partial(_scatter, False),
    "scatter_add": partial(_scatter, True),
}
"""By the name of an overload, or else of its operation, without the underscore that marks a write in place."""
