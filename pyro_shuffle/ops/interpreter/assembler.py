"""Write instructions for tensors that have no memory yet, and then lay them all out in one arena.

Every dtype is held as float64, so that the loop needs one version of each instruction. A float32 result is rounded, and
an integer is checked to be exact. A result has its longest dimension innermost, whatever its shape, so rows are long.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyro_shuffle.ops import _lanes
from pyro_shuffle.ops.interpreter import loop

Shape = tuple[int, ...]


class Unsupported(Exception):
    """The interpreter cannot do this, or torch does it faster."""


@dataclass(eq=False)
class Buffer:
    """A stretch of the arena. Others may have it before its `first` instruction and after its `last`."""

    size: int
    contents: np.ndarray | None = None  # of a constant, which has it for good
    fetch: Callable[[], None] | None = None  # arranges for it to be filled from outside, once it proves to be needed
    first: int | None = None
    last: int = 0
    start: int = 0


class Slot(NamedTuple):
    """A tensor in the arena: a view of a buffer."""

    buffer: Buffer
    offset: int
    shape: Shape
    strides: Shape
    dtype: torch.dtype = torch.float64

    def expand(self, shape: Sequence[int]) -> Slot:
        if self.shape == shape:
            return self
        own = [0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return self.strided(shape, [0] * (len(shape) - len(own)) + own)

    def strided(self, shape: Sequence[int], strides: Sequence[int], skip: int = 0) -> Slot:
        return Slot(self.buffer, self.offset + skip, tuple(shape), tuple(strides), self.dtype)

    def narrow(self, dim: int, start: int, length: int) -> Slot:
        shape = list(self.shape)
        shape[dim] = length
        return self.strided(shape, self.strides, start * self.strides[dim])

    def unsqueeze(self, dim: int) -> Slot:
        dim %= len(self.shape) + 1
        return self.strided((*self.shape[:dim], 1, *self.shape[dim:]), (*self.strides[:dim], 0, *self.strides[dim:]))

    def transposed(self) -> Slot:
        """With its last two dimensions swapped."""
        shape, strides = ((*each[:-2], each[-1], each[-2]) for each in (self.shape, self.strides))
        return self.strided(shape, strides)

    def without(self, dims: Collection[int]) -> Slot:
        """Its first entries along `dims`, with those dimensions dropped."""
        kept = [dim for dim in range(len(self.shape)) if dim not in dims]
        return self.strided([self.shape[dim] for dim in kept], [self.strides[dim] for dim in kept])

    def within(self, arena: Tensor) -> Tensor:
        return arena.as_strided(self.shape, self.strides, self.buffer.start + self.offset)


Operand = Slot | float


class Index(NamedTuple):
    """Positions along one dimension of a slot."""

    positions: Slot
    size: int
    stride: int
    wraps: bool  # whether negative positions count from the end


def empty(shape: Sequence[int], dtype: torch.dtype = torch.float64, order: Sequence[int] | None = None) -> Slot:
    """A new buffer, whose dimensions are in `order` from the outermost in."""
    strides = [0] * len(shape)
    size = 1
    for dim in reversed(_by_length(shape) if order is None else order):
        strides[dim] = size
        size *= shape[dim]
    return Slot(Buffer(size), 0, tuple(shape), tuple(strides), dtype)


def constant(values: np.ndarray, dtype: torch.dtype) -> Slot:
    """A dimension along which nothing changes is stored once, as autograd's many tensors of ones are."""
    shape = values.shape
    bits = values.astype(np.float64).view(np.int64)
    if dtype == torch.int64 and np.abs(bits.view(np.float64)).max() > loop.LARGEST_INTEGER:
        raise Unsupported
    for dim, size in enumerate(shape):
        if size > 1 and (bits == (first := bits.take([0], dim))).all():
            bits = first
    slot = empty(bits.shape, dtype)
    slot.buffer.contents = bits.view(np.float64).transpose(_by_length(bits.shape)).ravel()
    return slot.expand(shape)


def broadcast(slots: Sequence[Slot]) -> list[Slot]:
    shapes = {slot.shape for slot in slots if slot.shape}
    shape = np.broadcast_shapes(*shapes) if len(shapes) > 1 else next(iter(shapes), ())
    return [slot.expand(shape) for slot in slots]


class Assembler:
    """Each method appends the instructions that compute its result. No slot is written to once it has been returned."""

    def __init__(self) -> None:
        self.instructions: list[tuple[list[int], list[tuple[Buffer, int, list[int]]]]] = []
        self._buffers: dict[Buffer, None] = {}
        self._numbers: dict[str, Slot] = {}
        self._copies: dict[tuple[Slot, int], Slot] = {}
        self._blank = torch.empty(1, dtype=torch.bool, device="cpu")

    def slot(self, operand: Operand) -> Slot:
        if isinstance(operand, Slot):
            return operand
        if not isinstance(operand, int | float):
            raise Unsupported
        if (key := repr(operand)) not in self._numbers:
            self._numbers[key] = constant(np.array(operand), torch.int64 if type(operand) is int else torch.float64)
        return self._numbers[key]

    def map(self, name: str, *operands: Operand) -> Slot:
        """A formula or function of each element. What is the same all along a dimension is computed once."""
        slots = broadcast([self.slot(operand) for operand in operands])
        shape = _varying_shape(slots)
        result = empty(shape, torch.bool if name in loop.PREDICATES else torch.float64)
        self._emit(name, shape, result, *(self._in_rows(slots, shape) if name in loop.FORMULAS else slots))
        return result.expand(slots[0].shape)

    def reduce(self, name: str, dims: Collection[int], x: Slot, y: Operand = 1.0) -> Slot:
        """The "total" or the "largest" of `x * y` over `dims`, which stay with a size of 1."""
        slots = broadcast([x, self.slot(y)])
        whole = slots[0].shape
        shape = [whole[dim] if dim in dims else size for dim, size in enumerate(_varying_shape(slots))]
        result = self.filled([1 if dim in dims else size for dim, size in enumerate(shape)], loop.REDUCTIONS[name][0])
        self._emit(name, shape, result.expand(shape), *self._in_rows(slots, shape))
        return result.expand([1 if dim in dims else size for dim, size in enumerate(whole)])

    def scan(self, name: str, x: Slot, dim: int) -> Slot:
        """A "running_sum" or a "running_product"."""
        result = self.filled(x.shape, x)
        rest = result.narrow(dim, 1, x.shape[dim] - 1)
        self._emit(name, rest.shape, rest, result.narrow(dim, 0, x.shape[dim] - 1), rest)
        return result

    def filled(self, shape: Sequence[int], value: Operand, dtype: torch.dtype = torch.float64) -> Slot:
        """A new buffer, which the caller may go on to write to."""
        result = empty(shape, dtype)
        self.copy(result, value, is_whole=True)
        return result

    def copy(self, target: Slot, value: Operand, is_whole: bool = False) -> None:
        source = self.slot(value).expand(target.shape)
        by_vectors = is_whole and (not target.shape or source.strides[_by_length(target.shape)[-1]] in (0, 1))
        self._emit("same" if by_vectors else "copy", target.shape, target, source)

    def gather(self, base: Slot, index: Index) -> Slot:
        """The elements that lie `index` away from those of `base`."""
        slots = broadcast([base, index.positions])
        result = empty(_varying_shape(slots), base.dtype)
        self._emit("gather", result.shape, result, *slots, index=index)
        return result.expand(slots[0].shape)

    def scatter(self, base: Slot, index: Index, value: Operand, adds: bool) -> None:
        """Write to the elements that `gather` would read."""
        slots = broadcast([base, self.slot(value), index.positions])
        self._emit("scatter_add" if adds else "scatter", slots[0].shape, *slots, index=index)

    def cast(self, operand: Operand, dtype: torch.dtype) -> Slot:
        slot = self.slot(operand)
        if slot.dtype == dtype:
            return slot
        if dtype == torch.bool:
            return self.map("ne", slot, 0.0)
        if dtype == torch.int32:  # it can be read and moved, but nothing here wraps around as its arithmetic does
            raise Unsupported
        if dtype != torch.float64 and slot.dtype != torch.bool:
            slot = self.map("to_float32" if dtype == torch.float32 else "to_integer", slot)
            if dtype == torch.int64:
                self.check(slot.buffer)
        return slot._replace(dtype=dtype)

    def check(self, buffer: Buffer) -> None:
        """Stop the run if the buffer holds a NaN, or a number too large for an exact integer."""
        self._emit("check", (buffer.size,), Slot(buffer, 0, (buffer.size,), (1,)))

    def view(self, slot: Slot, function: Callable[..., Any], *arguments: Any) -> Any:
        """One of torch's views, or a list of them. Torch works out the strides, on memory that is never touched."""
        if len(self._blank) < slot.buffer.size:
            self._blank = self._blank.new_empty(slot.buffer.size)
        found = function(self._blank.as_strided(slot.shape, slot.strides), *arguments)
        if isinstance(found, Tensor):
            return slot.strided(found.shape, found.stride(), int(found.storage_offset()))
        return [slot.strided(part.shape, part.stride(), part.storage_offset()) for part in found]

    def reshape(self, slot: Slot, shape: Shape) -> Slot:
        long = [dim for dim, size in enumerate(slot.shape) if size > 1]
        if [slot.shape[dim] for dim in long] == [size for size in shape if size > 1]:
            strides = (slot.strides[dim] for dim in long)
            return slot.strided(shape, [next(strides) if size > 1 else 0 for size in shape])
        try:
            return self.view(slot, Tensor.view, shape)
        except RuntimeError:  # no strides can express it
            copy = empty(slot.shape, slot.dtype, range(len(slot.shape)))
            self.copy(copy, slot)
            return self.view(copy, Tensor.view, shape)

    def use(self, buffer: Buffer) -> None:
        """Keep a buffer until the next instruction has run."""
        if buffer.fetch is not None:
            fetch, buffer.fetch = buffer.fetch, None
            fetch()
        self._buffers[buffer] = None
        buffer.last = len(self.instructions)
        if buffer.first is None:
            buffer.first = buffer.last

    def finish(self) -> tuple[np.ndarray, np.ndarray]:
        """The arena, with its constants, and the table of instructions."""
        arena = _lanes.empty(self._place_buffers() // _lanes.WIDTH).ravel()
        arena[:] = 0
        for buffer in self._buffers:
            if buffer.contents is not None:
                arena[buffer.start : buffer.start + buffer.size] = buffer.contents
                buffer.contents = None
        rows = []
        for head, operands in self.instructions:
            row = head + [n for buffer, offset, strides in operands for n in (buffer.start + offset, *strides)]
            rows.append(row + [0] * (loop.COLUMNS - len(row)))
        return arena, np.array(rows, np.int64).reshape(-1, loop.COLUMNS)

    def _place_buffers(self) -> int:
        """Give each buffer its start, and return the room that they need. The last one freed is still in the cache."""
        events: list[tuple[int, bool, Buffer]] = []
        for buffer in self._buffers:
            if buffer.contents is None:
                events += [(buffer.first or 0, False, buffer), (buffer.last, True, buffer)]
            else:
                events.append((-1, False, buffer))
        free: dict[int, list[int]] = defaultdict(list)
        end = 0
        for _, is_over, buffer in sorted(events, key=lambda event: event[:2]):
            room = (math.ceil(buffer.size / _lanes.WIDTH) + 1) * _lanes.WIDTH
            if is_over:
                free[room].append(buffer.start)
            elif free[room]:
                buffer.start = free[room].pop()
            else:
                buffer.start = end
                end += room
        return end

    def _in_rows(self, slots: list[Slot], shape: Sequence[int]) -> list[Slot]:
        """The slots, copied where their stride along the innermost loop is neither 0 nor 1."""
        if math.prod(shape) == 1:
            return slots
        order = _by_length(shape)
        return [slot if slot.strides[order[-1]] in (0, 1) else self._copied(slot, order) for slot in slots]

    def _copied(self, slot: Slot, order: list[int]) -> Slot:
        key = (slot, order[-1])
        if key not in self._copies:
            copy = empty(_varying_shape([slot]), slot.dtype, order)
            self._emit("copy", copy.shape, copy, slot)
            self._copies[key] = copy.expand(slot.shape)
        return self._copies[key]

    def _emit(self, name: str, shape: Sequence[int], *slots: Slot, index: Index | None = None) -> None:
        """Dimensions merge where every slot allows it. More than the loop has are unrolled."""
        loops: list[tuple[int, list[int]]] = []
        for dim in _by_length(shape):
            size = shape[dim]
            if size != 1:
                strides = [slot.strides[dim] for slot in slots]
                if loops and loops[-1][1] == [size * stride for stride in strides]:
                    size *= loops.pop()[0]
                loops.append((size, strides))
        loops = [(1, [0] * len(slots))] * (loop.LOOPS - len(loops)) + loops
        unrolled = loops[: -loop.LOOPS]
        sizes, all_strides = zip(*loops[-loop.LOOPS :], strict=True)
        bounds = (0, 0, 0) if index is None else (-index.size * index.wraps, index.size, index.stride)
        for slot in slots:
            if slot.buffer.fetch is not None:  # that may add an instruction, which must come before this one
                self.use(slot.buffer)
        for turns in itertools.product(*(range(size) for size, _ in unrolled)):
            operands = []
            for k, slot in enumerate(slots):
                self.use(slot.buffer)
                skip = sum(turn * outer[k] for turn, (_, outer) in zip(turns, unrolled, strict=True)) if turns else 0
                operands.append((slot.buffer, slot.offset + skip, [strides[k] for strides in all_strides]))
            self.instructions.append(([loop.CODES[name], *sizes, *bounds], operands))


def _by_length(shape: Sequence[int]) -> list[int]:
    return sorted(range(len(shape)), key=shape.__getitem__)


def _varying_shape(slots: Sequence[Slot]) -> list[int]:
    """Their common shape, with 1 wherever none of them moves."""
    strides = zip(*(slot.strides for slot in slots), strict=True)
    return [size if any(along) else 1 for size, along in zip(slots[0].shape, strides, strict=True)]
