"""The instructions, and the compiled loop that runs a table of them over one array of float64.

An instruction is a row of integers: its code, the lengths of three nested loops, three numbers that describe an index,
and then, for its result and each operand, a place in the array and a stride for each loop.

A formula or a reduction takes `WIDTH` numbers at a time, so its innermost strides must be 0 or 1. It reads past the end
of a row, and a formula also writes there, so buffers are padded and rows are written in order.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from pyro_shuffle.ops._jit import cached_njit
from pyro_shuffle.ops._lanes import WIDTH
from pyro_shuffle.ops.interpreter import vectors
from pyro_shuffle.ops.interpreter.vectors import FLOATS, Vector, call, exp, log1p, maximum, minimum, repeated, where

LOOPS = 3
HEAD = 7  # the columns before the result's
COLUMNS = HEAD + 5 * (1 + LOOPS)
LARGEST_INTEGER = 2.0**52  # up to here, arithmetic on integers is exact in float64

# Most names are torch's, and then the operands are those of `torch.ops.aten`, in its order.
PREDICATES: dict[str, Callable[..., Vector]] = {
    "eq": lambda x, y: x == y,
    "ne": lambda x, y: x != y,
    "lt": lambda x, y: x < y,
    "le": lambda x, y: x <= y,
    "gt": lambda x, y: x > y,
    "ge": lambda x, y: x >= y,
    "isnan": lambda x: x != x,
    "isinf": lambda x: abs(x) == math.inf,
    "logical_not": lambda x: x == 0,
    "logical_and": lambda x, y: (x != 0) & (y != 0),
    "logical_or": lambda x, y: (x != 0) | (y != 0),
    "logical_xor": lambda x, y: (x != 0) ^ (y != 0),
}
FORMULAS: dict[str, Callable[..., Vector]] = PREDICATES | {
    "same": lambda x: x,
    "to_float32": vectors.to_float32,
    "to_integer": lambda x: call("trunc", x) + 0.0,  # the sum turns -0 into 0
    "add": lambda x, y: x + y,
    "sub": lambda x, y: x - y,
    "mul": lambda x, y: x * y,
    "div": lambda x, y: x / y,
    "addcmul": lambda x, y, z, value: x + value * y * z,
    "addcdiv": lambda x, y, z, value: x + value * y / z,
    "neg": lambda x: -x,
    "abs": lambda x: abs(x),
    "sign": lambda x: where(x > 0, 1, where(x < 0, -1, 0)),
    "reciprocal": lambda x: 1 / x,
    "sqrt": lambda x: call("sqrt", x),
    "rsqrt": lambda x: 1 / call("sqrt", x),
    "floor": lambda x: call("floor", x),
    "ceil": lambda x: call("ceil", x),
    "trunc": lambda x: call("trunc", x),
    "round": lambda x: call("rint", x),
    "maximum": maximum,
    "minimum": minimum,
    "where": lambda condition, x, y: where(condition != 0, x, y),
    "nan_to_num": lambda x, nan, top, low: where(x != x, nan, where(abs(x) < math.inf, x, where(x > 0, top, low))),
    "exp": exp,
    "expm1": vectors.expm1,
    "log": vectors.log,
    "log1p": log1p,
    "tanh": vectors.tanh,
    "lgamma": vectors.lgamma,
    "digamma": vectors.digamma,
    "sigmoid": lambda x: 1 / (1 + exp(-x)),
    "softplus": lambda x, beta, limit: where(x * beta > limit, x, log1p(exp(x * beta)) / beta),
    "logaddexp": lambda x, y: maximum(x, y) + log1p(exp(where(x == y, 0, -abs(x - y)))),
    "times_log": lambda x, y, log_y: where((x == 0) & (y == y), 0, x * log_y),
    "over_variance": lambda x, p: where((p < 0) | (p > 1), math.nan, x / (p * (1 - p))),
    "tanh_backward": lambda grad, y: grad * (1 - y * y),
    "sigmoid_backward": lambda grad, y: grad * (1 - y) * y,
    "threshold_backward": lambda grad, x, limit: where(x <= limit, 0, grad),
    "softplus_backward": lambda grad, x, beta, limit: where(x * beta > limit, grad, grad / (1 + exp(-x * beta))),
    "log_sigmoid_backward": lambda grad, x, tail: grad * where(x < 0, 1, tail) / (1 + tail),
}
# Each joins the products of two operands into its result, which starts at the neutral value.
REDUCTIONS: dict[str, tuple[float, Callable[..., Vector]]] = {
    "total": (0.0, lambda x, y: x + y),
    "largest": (-math.inf, maximum),
}
# These take one number at a time, with any strides.
MOVES = ("copy", "gather", "scatter", "scatter_add", "running_sum", "running_product", "check")
FUNCTIONS = {"pow": 2, "remainder": 2, "sin": 1, "cos": 1, "atan": 1, "erf": 1, "erfc": 1}
CODES = {name: code for code, name in enumerate((*MOVES, *FUNCTIONS, *FORMULAS, *REDUCTIONS))}
OPERANDS = FUNCTIONS | {name: formula.__code__.co_argcount for name, formula in FORMULAS.items()}

_COPY, _GATHER, _SCATTER, _SCATTER_ADD, _RUNNING_SUM, _RUNNING_PRODUCT, _CHECK = range(len(MOVES))
_POW, _REMAINDER, _SIN, _COS, _ATAN, _ERF, _ERFC = (CODES[name] for name in FUNCTIONS)
_FIRST_FORMULA = len(MOVES) + len(FUNCTIONS)
_INTEGER = ir.IntType(64)


class _Row:
    """Writes the code for an instruction's innermost loop, at turn (i, j) of the outer two."""

    def __init__(self, builder: ir.IRBuilder, memory: ir.Value, instruction: ir.Value, *turns: ir.Value) -> None:
        self.builder = builder
        self.memory = memory
        self.instruction = instruction
        self.turns = turns

    def formula(self, name: str) -> None:
        result, _ = self._operand(0)
        readers = [self._reader(1 + k) for k in range(OPERANDS[name])]
        with self._loop() as (at, _):
            found = FORMULAS[name](*(read(at) for read in readers))
            self._store(where(found, 1, 0) if name in PREDICATES else found, result, at)

    def reduction(self, name: str) -> None:
        builder = self.builder
        neutral, join = REDUCTIONS[name]
        result, stride = self._operand(0)
        first = self._reader(1)
        second = self._reader(2)
        length = self._column(LOOPS)

        def terms(at: ir.Value) -> Vector:
            left = repeated(builder, builder.sitofp(builder.sub(length, at), ir.DoubleType()))
            return where(left > left.like([float(lane) for lane in range(WIDTH)]), first(at) * second(at), neutral)

        with builder.if_else(cgutils.is_null(builder, stride)) as (along_the_row, across_rows):
            with along_the_row:
                running = cgutils.alloca_once_value(builder, FLOATS(neutral))
                with self._loop() as (at, _):
                    builder.store(join(Vector(builder, builder.load(running)), terms(at)).value, running)
                found = Vector(builder, builder.load(running))
                for bit in range(WIDTH.bit_length() - 1):
                    found = join(found, found.shuffled([lane ^ 1 << bit for lane in range(WIDTH)]))
                found = join(found, repeated(builder, builder.load(result)))
                builder.store(builder.extract_element(found.value, _INTEGER(0)), result)
            with across_rows, self._loop() as (at, _):
                self._store(join(self._load(result, at), terms(at)), result, at)

    def _loop(self) -> Any:
        return cgutils.for_range_slice(self.builder, _INTEGER(0), self._column(LOOPS), _INTEGER(WIDTH))

    def _column(self, column: int) -> ir.Value:
        return self.builder.load(self.builder.gep(self.instruction, [_INTEGER(column)]))

    def _operand(self, operand: int) -> tuple[ir.Value, ir.Value]:
        """The address of its row, and its stride along that."""
        place, *strides = (self._column(HEAD + operand * (1 + LOOPS) + k) for k in range(1 + LOOPS))
        for turn, stride in zip(self.turns, strides[:-1], strict=True):
            place = self.builder.add(place, self.builder.mul(turn, stride))
        return self.builder.gep(self.memory, [place]), strides[-1]

    def _reader(self, operand: int) -> Callable[[ir.Value], Vector]:
        """With a stride of 0 it reads a vector of copies again and again, so one loop serves every broadcast."""
        builder = self.builder
        row, stride = self._operand(operand)
        copies = builder.bitcast(cgutils.alloca_once(builder, ir.ArrayType(ir.DoubleType(), WIDTH)), row.type)
        self._store(repeated(builder, builder.load(row)), copies, _INTEGER(0))
        start = builder.select(cgutils.is_null(builder, stride), copies, row)
        return lambda at: self._load(start, builder.mul(at, stride))

    def _load(self, row: ir.Value, at: ir.Value) -> Vector:
        return Vector(self.builder, self.builder.load(self._address(row, at), align=8))

    def _store(self, vector: Vector, row: ir.Value, at: ir.Value) -> None:
        self.builder.store(vector.value, self._address(row, at), align=8)

    def _address(self, row: ir.Value, at: ir.Value) -> ir.Value:
        return self.builder.bitcast(self.builder.gep(row, [at]), FLOATS.as_pointer())


@intrinsic
def _row_by_vectors(typing: Any, memory: Any, instruction: Any, i: Any, j: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, values: Any) -> None:
        row = _Row(builder, *values)
        done = builder.append_basic_block()
        switch = builder.switch(builder.load(values[1]), done)
        for name in (*FORMULAS, *REDUCTIONS):
            case = builder.append_basic_block(name)
            switch.add_case(CODES[name], case)
            builder.position_at_end(case)
            (row.formula if name in FORMULAS else row.reduction)(name)
            builder.branch(done)
        builder.position_at_end(done)

    return types.void(memory, instruction, types.int64, types.int64), build


@intrinsic
def _pointer(typing: Any, array: Any, place: Any) -> Any:
    """Unlike an array, a pointer has no count of references to keep and no negative indices to look for."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.gep(context.make_array(array)(context, builder, values[0]).data, [values[1]])

    return types.CPointer(array.dtype)(array, types.int64), build


@cached_njit(error_model="numpy")
def _function(code: int, x: float, y: float) -> float:
    if code == _POW:
        return x**y
    if code == _REMAINDER:
        return np.remainder(x, y)
    if code == _SIN:
        return math.sin(x)
    if code == _COS:
        return math.cos(x)
    if code == _ATAN:
        return math.atan(x)
    return math.erf(x) if code == _ERF else math.erfc(x)


@cached_njit(error_model="numpy")
def _row_by_numbers(memory: Any, instruction: Any, i: int, j: int) -> bool:
    code = instruction[0]
    length = instruction[LOOPS]
    out = instruction[HEAD] + i * instruction[HEAD + 1] + j * instruction[HEAD + 2]
    x = instruction[HEAD + 4] + i * instruction[HEAD + 5] + j * instruction[HEAD + 6]
    y = instruction[HEAD + 8] + i * instruction[HEAD + 9] + j * instruction[HEAD + 10]
    out_stride = instruction[HEAD + 3]
    x_stride = instruction[HEAD + 7]
    y_stride = instruction[HEAD + 11]
    if code == _COPY:
        for k in range(length):
            memory[out + k * out_stride] = memory[x + k * x_stride]
    elif code <= _SCATTER_ADD:  # y is an index into a dimension with this size and stride
        lowest = instruction[HEAD - 3]
        size = instruction[HEAD - 2]
        stride = instruction[HEAD - 1]
        for k in range(length):
            index = int(memory[y + k * y_stride])
            if np.uint64(index) >= np.uint64(size):
                if not lowest <= index < 0:
                    return False
                index += size
            if code == _GATHER:
                memory[out + k * out_stride] = memory[x + k * x_stride + index * stride]
            elif code == _SCATTER:
                memory[out + k * out_stride + index * stride] = memory[x + k * x_stride]
            else:
                memory[out + k * out_stride + index * stride] += memory[x + k * x_stride]
    elif code <= _RUNNING_PRODUCT:  # x is the result, one step behind
        for k in range(length):
            before = memory[x + k * x_stride]
            term = memory[y + k * y_stride]
            memory[out + k * out_stride] = before + term if code == _RUNNING_SUM else before * term
    elif code == _CHECK:  # of a whole buffer
        exact = 0
        for k in range(length):
            exact += abs(memory[out + k]) <= LARGEST_INTEGER
        return exact == length
    else:
        for k in range(length):
            memory[out + k * out_stride] = _function(code, memory[x + k * x_stride], memory[y + k * y_stride])
    return True


@cached_njit(nogil=True)
def run(arena: np.ndarray, table: np.ndarray) -> bool:
    """Run each instruction in turn. Stop and return False at an index out of range, or an integer too large to hold."""
    memory = _pointer(arena, 0)
    for line in range(len(table)):
        instruction = _pointer(table, line * COLUMNS)
        for i in range(instruction[1]):
            for j in range(instruction[2]):
                if instruction[0] >= _FIRST_FORMULA:
                    _row_by_vectors(memory, instruction, i, j)
                elif not _row_by_numbers(memory, instruction, i, j):
                    return False
    return True
