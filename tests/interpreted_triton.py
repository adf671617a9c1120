"""Triton's interpreter in this process, with a check for what only a GPU would get wrong.

The interpreter runs programs one after another, each as one thread. So this notes every address that they touch, and
raises `Hazard` at an access outside the launch's tensors, at one that races with another program's, and at one that
races with the same program's since its last barrier.

Each launch also passes through an operator of `torch.library`, so that `simulated_gpu` counts it and replays it.
"""

import ctypes
import dataclasses
import functools
import itertools
from contextlib import contextmanager

import numpy as np
import pytest
import torch
import triton.language as tl
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction


class Hazard(AssertionError):
    pass


class _Memory:
    """The accesses of one launch, as sets of addresses."""

    def __init__(self, tensors):
        assert all(tensor.is_contiguous() for tensor in tensors), "a kernel was given a tensor with gaps"
        self._extents = [range(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes) for tensor in tensors]
        self.written = set()  # which of the tensors
        self._others = {"read": set(), "write": set()}
        self._own = {"read": set(), "write": set()}

    def barrier(self):
        self._recent = {"read": set(), "write": set()}

    def next_program(self):
        for kind, addresses in self._own.items():
            self._others[kind] |= addresses
            addresses.clear()
        self.barrier()

    def note(self, kind, pointers, mask):
        addresses = set(pointers.data[mask.data.astype(bool)].tolist())
        if not addresses:
            return
        lowest = min(addresses)
        place = next((place for place, extent in enumerate(self._extents) if lowest in extent), None)
        if place is None or max(addresses) not in self._extents[place]:
            raise Hazard(f"a {kind} outside the tensors")
        for earlier in ("read", "write") if kind == "write" else ("write",):
            if not addresses.isdisjoint(self._others[earlier]):
                raise Hazard(f"a {kind} races with another program's {earlier}")
            if not addresses.isdisjoint(self._recent[earlier]):
                raise Hazard(f"a {kind} follows a {earlier} with no barrier")
        self._own[kind] |= addresses
        self._recent[kind] |= addresses
        if kind == "write":
            self.written.add(place)


@functools.cache
def _rewritten(function):
    return interpreter.InterpretedFunction(function).rewrite()


class Interpreter:
    """`launches` has the kernel, the arguments and the options of each launch so far."""

    def __init__(self, dry):
        self._dry = dry
        self.launches = []
        self.memory = None

    def launch(self, kernel, arguments, grid, options):
        self.launches.append((kernel, arguments, options))
        leaves, layout = tree_flatten(arguments)
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        others = [Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves]

        def run(tensors):
            unused = iter(tensors)
            filled = tree_unflatten([next(unused) if leaf is Tensor else leaf for leaf in others], layout)
            self.memory = _Memory(tensors)
            self._run(_rewritten(kernel.fn), interpreter._implicit_cvt(filled), (*grid, 1, 1)[:3])

        if self._dry:
            for tensor in tensors:
                if tensor.dtype == torch.long:  # torch may index by them
                    ctypes.memset(tensor.data_ptr(), 0, tensor.nbytes)
            self.memory = _Memory(tensors)
        else:
            run(tensors)
        _replays.append(None)
        number = len(_replays) - 1
        torch.ops.interpreted_triton.launch(tensors, [tensors[place] for place in self.memory.written], number)
        _replays[number] = run

    def _run(self, function, arguments, grid):
        interpreter.interpreter_builder.set_grid_dim(*grid)
        with np.errstate(all="ignore"):
            for place in itertools.product(*map(range, grid)):
                interpreter.interpreter_builder.set_grid_idx(*place)
                self.memory.next_program()
                function(*arguments)


_replays = []


def _launch(tensors, written, number):
    """Only a run shows what a launch writes, so the first call finds the work done."""
    if _replays[number] is not None:
        _replays[number](tensors)


_library = torch.library.Library("interpreted_triton", "DEF")
_library.define("launch(Tensor[] tensors, Tensor(a!)[] written, int number) -> ()")
_library.impl("launch", _launch, "CompositeExplicitAutograd")


@contextmanager
def interpreted(dry=False):
    """Inside, each `triton.jit` function takes the CPU's tensors. Nothing can be compiled there.

    If `dry`, launches are only noted and counted, so all results are nonsense.
    """
    running = Interpreter(dry)
    builder = interpreter.interpreter_builder

    def spy(name, notify):
        method = getattr(type(builder), name)

        def spied(self, *arguments):
            notify(*arguments)
            return method(self, *arguments)

        patch.setattr(type(builder), name, spied)

    def launch(kernel, *arguments, grid, warmup, **options):
        running.launch(kernel, arguments, grid, options)

    # The interpreter would do this anew for each call of a function, which is most of its time.
    scopes = [interpreter._patch_lang(function) for function in (interpreted.__wrapped__, tl.zeros.fn)]
    try:
        with pytest.MonkeyPatch.context() as patch:
            spy("create_masked_load", lambda pointers, mask, *_: running.memory.note("read", pointers, mask))
            spy("create_masked_store", lambda pointers, _, mask, *__: running.memory.note("write", pointers, mask))
            spy("create_barrier", lambda: running.memory.barrier())
            patch.setattr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))
            patch.setattr(JITFunction, "run", launch)
            patch.setattr(JITFunction, "__call__", lambda kernel, *args, **more: _rewritten(kernel.fn)(*args, **more))
            yield running
    finally:
        for scope in reversed(scopes):
            scope.restore()
        _replays.clear()
