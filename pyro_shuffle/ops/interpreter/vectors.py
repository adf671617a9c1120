"""Formulas that write LLVM code for `WIDTH` float64 values at once, and the elementary functions in that form.

LLVM has no vector exp or log of its own. These treat NaN and infinities as torch does, and are right to a few units in
the last place.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from pyro_shuffle.ops._lanes import WIDTH

FLOATS = ir.VectorType(ir.DoubleType(), WIDTH)
_BITS = ir.VectorType(ir.IntType(64), WIDTH)
_WORDS = ir.VectorType(ir.IntType(32), WIDTH)
_LOG_2 = (0.6931471803691238, 1.9082149292705877e-10)  # in two parts; an exponent times the first is exact
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)  # B₂, B₄, ...
_SHIFT = 10  # from here on, the series for the gamma functions are exact to rounding


def _operator(method: str, *first: str, swapped: bool = False) -> Callable[..., Any]:
    def apply(x: Vector, y: Vector | float) -> Vector:
        pair = (x.value, x.like(y).value)
        return Vector(x.builder, getattr(x.builder, method)(*first, *(pair[::-1] if swapped else pair)))

    return apply


class Vector:
    """Numbers, or the truth values of a comparison. Arithmetic on it appends code to `builder`."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self.builder = builder
        self.value = value

    __add__ = __radd__ = _operator("fadd")
    __mul__ = __rmul__ = _operator("fmul")
    __sub__ = _operator("fsub")
    __rsub__ = _operator("fsub", swapped=True)
    __truediv__ = _operator("fdiv")
    __rtruediv__ = _operator("fdiv", swapped=True)
    __lt__ = _operator("fcmp_ordered", "<")
    __le__ = _operator("fcmp_ordered", "<=")
    __gt__ = _operator("fcmp_ordered", ">")
    __ge__ = _operator("fcmp_ordered", ">=")
    __eq__ = _operator("fcmp_ordered", "==")
    __ne__ = _operator("fcmp_unordered", "!=")
    __and__ = _operator("and_")
    __or__ = _operator("or_")
    __xor__ = _operator("xor")

    def __neg__(self) -> Vector:
        return Vector(self.builder, self.builder.fneg(self.value))

    def __abs__(self) -> Vector:
        return call("fabs", self)

    def like(self, other: Vector | float | list[float]) -> Vector:
        """`other`, as a part of the same code."""
        if isinstance(other, Vector):
            return other
        return Vector(self.builder, FLOATS(other if isinstance(other, list) else float(other)))

    def shuffled(self, lanes: list[int]) -> Vector:
        return Vector(self.builder, self.builder.shuffle_vector(self.value, self.value, _WORDS(lanes)))


def repeated(builder: ir.IRBuilder, number: ir.Value) -> Vector:
    """One number in every lane."""
    return Vector(builder, builder.insert_element(FLOATS(None), number, ir.IntType(32)(0))).shuffled([0] * WIDTH)


def call(name: str, x: Vector, *others: Vector | float) -> Vector:
    """One of LLVM's own functions."""
    values = [x.like(each).value for each in (x, *others)]
    kind = ir.FunctionType(FLOATS, [FLOATS] * len(values))
    function = cgutils.get_or_insert_function(x.builder.module, kind, f"llvm.{name}.v{WIDTH}f64")
    return Vector(x.builder, x.builder.call(function, values))


def where(condition: Vector, x: Vector | float, y: Vector | float) -> Vector:
    builder = condition.builder
    return Vector(builder, builder.select(condition.value, condition.like(x).value, condition.like(y).value))


def maximum(x: Vector, y: Vector | float) -> Vector:
    return where((x > y) | (x != x), x, y)


def minimum(x: Vector, y: Vector | float) -> Vector:
    return where((x < y) | (x != x), x, y)


def to_float32(x: Vector) -> Vector:
    narrow = x.builder.fptrunc(x.value, ir.VectorType(ir.FloatType(), WIDTH))
    return Vector(x.builder, x.builder.fpext(narrow, FLOATS))


def _polynomial(x: Vector, coefficients: Sequence[float]) -> Vector:
    """The coefficients begin with the constant. Even and odd powers go apart, which halves the wait for each step."""
    square = x * x
    halves = []
    for part in (coefficients[::2], coefficients[1::2]):
        total = x.like(part[-1])
        for coefficient in part[-2::-1]:
            total = call("fmuladd", total, square, coefficient)
        halves.append(total)
    return call("fmuladd", halves[1], x, halves[0])


def _power_of_two(n: Vector) -> Vector:
    """For whole n in [-1022, 1023]. The sum leaves the biased exponent in the low bits."""
    bits = n.builder.bitcast((n + (1.5 * 2**52 + 1023)).value, _BITS)
    return Vector(n.builder, n.builder.bitcast(n.builder.shl(bits, _BITS(52)), FLOATS))


def _split_exp(x: Vector) -> tuple[Vector, Vector]:
    """n and p, with exp(x) = 2ⁿ (1 + p). Anything above 710 overflows alike."""
    x = where(x > 710, 710, x)
    n = call("rint", x * (1 / math.log(2)))
    for part in _LOG_2:
        x = call("fmuladd", n, -part, x)
    return n, call("fmuladd", x * x, _polynomial(x, [1 / math.factorial(k) for k in range(2, 14)]), x)


def exp(x: Vector) -> Vector:
    vanishes = x < -745.2  # these lanes are kept from underflowing, which is slow
    n, p = _split_exp(where(vanishes, 0, x))
    half = call("floor", n * 0.5)
    return where(vanishes, 0, (1 + p) * _power_of_two(half) * _power_of_two(n - half))


def expm1(x: Vector) -> Vector:
    n, p = _split_exp(where(x < -40, -40, x))
    half = _power_of_two(n - 1)
    return where(n == 0, p, 2 * call("fmuladd", half, p, half - 0.5))


def tanh(x: Vector) -> Vector:
    less = expm1(-2 * abs(x))
    return call("copysign", less / (less + 2), x)


def log(x: Vector) -> Vector:
    """x = 2ⁿ (1 + f) with 1 + f in [√½, √2), and log(1 + f) = 2 atanh(s) with s = f / (2 + f)."""
    builder = x.builder
    subnormal = x < 2.0**-1022
    bits = builder.bitcast((x * where(subnormal, 2.0**54, 1)).value, _BITS)
    exponent = builder.ashr(builder.sub(bits, _BITS(0x3FE6A09E667F3BCD)), _BITS(52))  # those are the bits of √½
    f = Vector(builder, builder.bitcast(builder.sub(bits, builder.shl(exponent, _BITS(52))), FLOATS)) - 1
    n = Vector(builder, builder.sitofp(builder.trunc(exponent, _WORDS), FLOATS)) - where(subnormal, 54, 0)
    s = f / (2 + f)
    rest = s * s * _polynomial(s * s, [2 / k for k in range(3, 23, 2)])
    found = call("fmuladd", n, _LOG_2[0], f - (s * (f - rest) - n * _LOG_2[1]))
    return where((x > 0) & (x < math.inf), found, where(x == 0, -math.inf, where(x < 0, math.nan, x)))


def log1p(x: Vector) -> Vector:
    rounded = 1 + x
    lost = x - (rounded - 1)
    return log(rounded) + where(abs(lost) > 0, lost / rounded, 0)


def _sin_pi(x: Vector) -> Vector:
    """sin(πx) for x in [-½, ½]."""
    terms = [(-1) ** k * math.pi ** (2 * k + 1) / math.factorial(2 * k + 1) for k in range(11)]
    return x * _polynomial(x * x, terms)


def _shifted(x: Vector) -> tuple[Vector, Vector, Vector]:
    """z ≥ `_SHIFT`, the product with Γ(x) = Γ(z) / product, and its derivative. 1 - x stands for a negative x."""
    x = where(x < 0, 1 - x, x)
    product = x
    slope = x.like(1)
    for k in range(1, _SHIFT):
        slope = call("fmuladd", slope, x + k, product)
        product = product * (x + k)
    small = x < _SHIFT
    return where(small, x + _SHIFT, x), where(small, product, 1), where(small, slope, 0)


def lgamma(x: Vector) -> Vector:
    """Stirling's series, and Γ(x) Γ(1 - x) = π / sin(πx). Near the zeros at 1 and 2 the error is 1e-14, absolutely."""
    x = where(x > -1e-17, abs(x), x)  # it is even here, and the reflection would overflow
    z, product, _ = _shifted(x)
    inverse = 1 / z
    series = _polynomial(inverse * inverse, [b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI, 1)])
    stirling = (z - 0.5) * (log(z) - 1) + (math.log(2 * math.pi) - 1) / 2 + inverse * series
    sine = abs(_sin_pi(x - call("rint", x))) * (1 / math.pi)
    found = stirling - log(where(x < 0, product / sine, product))
    is_infinite = (x == math.inf) | ((x < 0) & (x == call("rint", x)))
    return where((x == 1) | (x == 2), 0, where(is_infinite, math.inf, where(x < 0, -found, found)))


def digamma(x: Vector) -> Vector:
    """The derivative of each step of `lgamma`."""
    z, product, slope = _shifted(x)
    inverse = 1 / z
    series = _polynomial(inverse * inverse, [b / (2 * k) for k, b in enumerate(_BERNOULLI, 1)])
    found = log(z) - inverse * (0.5 + inverse * series) - slope / product
    part = x - call("rint", x)
    reflected = where(part == 0, math.nan, found - math.pi * _sin_pi(0.5 - abs(part)) / _sin_pi(part))
    return where(x < 0, reflected, found)
