"""A list of numba loops that run one after another, many times over, with no Python between them.

A loop that calls others has all their code compiled into it again, and a call from Python takes longer than a small
loop does. Here each is compiled once, if it is on a list, and called by its address.
"""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import typeof, types
from numba.core import cgutils
from numba.extending import intrinsic

from pyro_shuffle.ops._draws_numba import compiled

Steps = Iterable[tuple[Any, ...]]
"""Each is a loop that returns nothing, and then its arguments: bundles, a `Stream`, integers or `SWEEP`."""

SWEEP = object()
"""Stands for the number of times that the list has run in this call."""

_MOST_ARGUMENTS = 5


class Sweeps:
    """Runs the steps that `function` lists for some bundles and a `Stream`.

    It asks only at the first call. So the list must not depend on anything in which later calls' arguments differ.
    """

    def __init__(self, function: Callable[..., Steps]) -> None:
        self._function = function
        self._kinds: list[type] | None = None

    def __call__(self, count: int, *arguments: Any) -> None:
        if self._kinds != list(map(type, arguments)):
            self._record(arguments)
        given = [0 if argument is None else argument.address for argument in arguments]
        _run(self._table, np.array([0, *given, *self._integers], np.int64), count)

    def __reduce__(self) -> tuple:
        """Without the addresses, which mean nothing to another process."""
        return Sweeps, (self._function,)

    def _record(self, arguments: tuple) -> None:
        """A row for each step: its address, its number of arguments, and the place of each among the integers."""
        places = {id(argument): place for place, argument in enumerate((SWEEP, *arguments))}
        integers: list[int] = []
        table = []
        for loop, *own in self._function(*arguments):
            kinds = tuple(types.int64 if one is SWEEP or isinstance(one, int) else one._numba_type_ for one in own)
            row = [_address(loop, kinds), len(own)]
            for argument in own:
                if isinstance(argument, int):
                    row.append(1 + len(arguments) + len(integers))
                    integers.append(argument)
                else:
                    row.append(places[id(argument)])
            table.append(row + [0] * (_MOST_ARGUMENTS - len(own)))
        self._table = np.array(table, np.int64).reshape(len(table), 2 + _MOST_ARGUMENTS)
        self._integers = integers
        self._kinds = list(map(type, arguments))


def run(steps: Steps) -> None:
    """Run them once."""
    listed = list(steps)
    arguments = {id(one): one for _, *own in listed for one in own if hasattr(one, "address")}
    Sweeps(lambda *_: listed)(1, *arguments.values())


@cache
def _address(loop: Any, kinds: tuple[types.Type, ...]) -> int:
    """Of the loop's machine code, which is compiled or loaded if need be."""
    dispatcher = typeof(loop).dispatcher
    dispatcher.compile(kinds)
    result = dispatcher.overloads[kinds]
    if result.signature.return_type != types.none:
        raise TypeError(f"{loop.__name__} returns a value, so it cannot be a step.")
    return result.library.get_pointer_to_function(result.fndesc.llvm_func_name)


@intrinsic
def _call(typing: Any, address: Any, count: Any, arguments: Any) -> Any:
    """Call a loop with the first `count` of the `arguments`, and pass on any error."""

    def build(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        convention = context.call_conv
        integers = cgutils.unpack_tuple(builder, values[2])
        for size in range(1, len(integers) + 1):
            with builder.if_then(builder.icmp_signed("==", values[1], values[1].type(size))):
                kinds = [types.int64] * size
                loop = builder.inttoptr(values[0], convention.get_function_type(types.none, kinds).as_pointer())
                status = convention.call_function(builder, loop, types.none, kinds, integers[:size])[0]
                with cgutils.if_unlikely(builder, status.is_error):
                    convention.return_status_propagate(builder, status)

    return types.void(address, count, arguments), build


@compiled
def _run(table: np.ndarray, integers: np.ndarray, count: int) -> None:
    for sweep in range(count):
        integers[0] = sweep
        for step in range(len(table)):
            row = table[step]
            arguments = (integers[row[2]], integers[row[3]], integers[row[4]], integers[row[5]], integers[row[6]])
            _call(row[0], row[1], arguments)
