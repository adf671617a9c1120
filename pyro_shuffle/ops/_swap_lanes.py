"""The innermost loops of the swaps, written in LLVM for `WIDTH` positions at once, with their random numbers.

numba's own vectoriser makes them a third as fast.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from pyro_shuffle.ops._lanes import FUSE, WIDTH

_WORDS = ir.VectorType(ir.IntType(32), WIDTH)
_LONGS = ir.VectorType(ir.IntType(64), WIDTH)
_SINGLES = ir.VectorType(ir.FloatType(), WIDTH)
_DOUBLES = ir.VectorType(ir.DoubleType(), WIDTH)
_ROOT_HALF = 0x3F3504F3  # the bits of √½ in float32


class _Code:
    """The code of one loop, whose first argument is the `stream` (4, WIDTH) of Blackman and Vigna's xoshiro128++."""

    def __init__(self, context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        self.builder = builder
        self._data = {
            value: context.make_array(kind)(context, builder, value).data
            for kind, value in zip(signature.args, values, strict=True)
            if isinstance(kind, types.Array)
        }
        self._stream = [self.address(values[0], ir.IntType(64)(WIDTH * row), _WORDS) for row in range(4)]
        self._state = [cgutils.alloca_once_value(builder, self.load(row)) for row in self._stream]

    def address(self, array: ir.Value, index: ir.Value, kind: ir.VectorType) -> ir.Value:
        return self.builder.bitcast(self.builder.gep(self._data[array], [index]), kind.as_pointer())

    def load(self, address: ir.Value) -> ir.Value:
        return self.builder.load(address, align=4)

    def store(self, address: ir.Value, value: ir.Value) -> None:
        self.builder.store(value, address, align=4)

    @contextmanager
    def steps(self, count: ir.Value) -> Iterator[ir.Value]:
        """A loop over 0, WIDTH, ... below `count`. The stream stays in registers until it ends."""
        with cgutils.for_range_slice(self.builder, count.type(0), count, count.type(WIDTH)) as (index, _):
            yield index
        for row, word in zip(self._stream, self._state, strict=True):
            self.store(row, self.builder.load(word))

    def is_below(self, index: ir.Value, count: ir.Value) -> ir.Value:
        """Which of the positions from `index` on are below `count`."""
        b = self.builder
        word = ir.IntType(32)
        left = b.insert_element(_WORDS(None), b.trunc(b.sub(count, index), word), word(0))
        return b.icmp_signed("<", _WORDS(list(range(WIDTH))), b.shuffle_vector(left, left, _WORDS(0)))

    def _rotated(self, word: ir.Value, bits: int) -> ir.Value:
        return self.builder.or_(self.builder.shl(word, _WORDS(bits)), self.builder.lshr(word, _WORDS(32 - bits)))

    def _random_words(self) -> ir.Value:
        b = self.builder
        first, second, third, fourth = (b.load(word) for word in self._state)
        drawn = b.add(self._rotated(b.add(first, fourth), 7), first)
        third = b.xor(third, first)
        fourth = b.xor(fourth, second)
        shifted = b.shl(second, _WORDS(9))
        later = (b.xor(first, fourth), b.xor(second, third), b.xor(third, shifted), self._rotated(fourth, 11))
        for word, value in zip(self._state, later, strict=True):
            b.store(value, word)
        return drawn

    def thresholds(self) -> ir.Value:
        """Logs of uniform draws. One in sixteen is infinite instead, or pairs that cost nothing would flip in step."""
        b = self.builder
        words = self._random_words()
        # The draw is a power of 2 times a number near 1, whose logarithm is a short series.
        drawn = b.sitofp(b.or_(b.lshr(words, _WORDS(1)), _WORDS(1)), _SINGLES)
        bits = b.sub(b.bitcast(drawn, _WORDS), _WORDS(_ROOT_HALF))
        power = b.sitofp(b.sub(b.ashr(bits, _WORDS(23)), _WORDS(31)), _SINGLES)
        near = b.bitcast(b.add(b.and_(bits, _WORDS(0x7FFFFF)), _WORDS(_ROOT_HALF)), _SINGLES)
        z = b.fdiv(b.fsub(near, _SINGLES(1.0)), b.fadd(near, _SINGLES(1.0)))
        square = b.fmul(z, z)
        series = _SINGLES(2 / 7)
        for term in 2 / 5, 2 / 3, 2.0:
            series = b.fadd(b.fmul(series, square, flags=FUSE), _SINGLES(term), flags=FUSE)
        log = b.fadd(b.fmul(series, z, flags=FUSE), b.fmul(power, _SINGLES(0.6931471805599453)), flags=FUSE)
        is_lazy = b.icmp_unsigned("==", b.and_(words, _WORDS(15)), _WORDS(0))
        return b.select(is_lazy, _SINGLES(float("inf")), log)


@intrinsic
def fill_thresholds(typing: Any, stream: Any, out: Any, count: Any) -> Any:
    """Write `count` thresholds to `out`, which is float32 and has room for WIDTH more."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> None:
        code = _Code(context, builder, signature, values)
        _, out, count = values
        with code.steps(count) as index:
            code.store(code.address(out, index, _SINGLES), code.thresholds())

    return types.void(stream, out, types.int64), build


@intrinsic
def wide_round(typing: Any, stream: Any, holder: Any, slope: Any, value: Any, count: Any, gap: Any) -> Any:
    """Offer each of the first `count` positions the input of the one that lies `gap` above it, which is at least WIDTH.

    `holder` is int32, and `slope` and `value` are float64. All three have room for WIDTH more than `count + gap`.
    """

    def build(context: Any, builder: Any, signature: Any, values: Any) -> None:
        code = _Code(context, builder, signature, values)
        _, holder, slope, value, count, gap = values
        with code.steps(count) as low:
            high = builder.add(low, gap)

            def rise(array: ir.Value, start: ir.Value, end: ir.Value) -> ir.Value:
                return builder.fsub(*(code.load(code.address(array, at, _DOUBLES)) for at in (end, start)))

            log_ratio = builder.fmul(rise(value, low, high), rise(slope, high, low))
            accept = builder.fcmp_ordered(">", builder.fptrunc(log_ratio, _SINGLES), code.thresholds())
            accept = builder.and_(accept, code.is_below(low, count))
            # LLVM would turn a choice into a masked store, which AMD's processors make many times as slowly.
            for array, kind in (slope, _LONGS), (holder, _WORDS):
                lower, upper = (code.address(array, at, kind) for at in (low, high))
                below, above = code.load(lower), code.load(upper)
                change = builder.and_(builder.xor(below, above), builder.sext(accept, kind))
                code.store(lower, builder.xor(below, change))
                code.store(upper, builder.xor(above, change))

    return types.void(stream, holder, slope, value, types.int64, types.int64), build
