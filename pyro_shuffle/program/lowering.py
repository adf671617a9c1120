"""Turn a recorded graph into stretches of the interpreter's instructions, with torch doing the rest between them.

A value lives in the interpreter's arena, or as an ordinary tensor, or both. It crosses over only when the other side
needs it. Large tensors never enter the arena, so they cost what they would in torch, and are freed as early.
"""

from __future__ import annotations

import operator
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from pyro_shuffle.compat import all_arguments, without_autograd, writes_in_place
from pyro_shuffle.ops.interpreter import loop
from pyro_shuffle.ops.interpreter.assembler import Assembler, Slot, Unsupported, constant, empty
from pyro_shuffle.ops.interpreter.rules import RULES
from pyro_shuffle.program.graph import Recording, described, quick_tanh
from pyro_shuffle.program.sparse import sparse_product

aten = torch.ops.aten
Values = dict[fx.Node, Any]
Step = Callable[[Values], Any]

# The most numbers in a tensor of the arena. Float32 is twice as wide there as in torch, which so wins sooner.
_LARGEST = dict.fromkeys((torch.float64, torch.int64, torch.int32, torch.bool), 2**18) | {torch.float32: 2**15}
_RESHAPES = {"reshape", "squeeze", "unsqueeze", "clone"}  # nothing in the arena is overwritten, so nothing is cloned
_VIEWS = {"t", "transpose", "permute", "select", "slice", "expand", "diagonal", "unfold", "unbind", "split"}
_VIEWS |= {"split_with_sizes", "unsafe_split", "unsafe_split_with_sizes"}


class _Stopped(Exception):
    """The interpreter met an index out of range, an integer that it cannot hold, or a matrix with no root."""


def lowered(recording: Recording) -> Callable[..., tuple[Tensor, ...]]:
    """A function that gives the results of `recording`. Threads take turns at its arena."""
    inputs = [node for node in recording.graph.nodes if node.op == "placeholder"]
    expected = [(node.meta["shape"], node.meta["dtype"]) for node in inputs]
    constants, steps = _Lowering(recording).steps()
    turn = threading.Lock()

    def run(*arguments: Tensor) -> tuple[Tensor, ...]:
        if (given := [(argument.shape, argument.dtype) for argument in arguments]) != expected:
            raise ValueError(f"The graph was recorded for arguments like {expected}, and got {given}.")
        values = dict(zip(inputs, arguments, strict=True))
        values.update(constants)
        with turn, without_autograd():
            try:
                for step in steps:
                    results = step(values)
            except _Stopped:
                pass  # torch gives the right results, or its own error
            else:
                return results
            return tuple(recording.in_torch(*arguments))

    return run


class _Lowering:
    def __init__(self, recording: Recording) -> None:
        self._code = Assembler()
        self._slots: dict[fx.Node, Any] = {}  # a slot, or a list of them, for each value in the arena
        self._tensors: set[fx.Node] = set()  # the values that exist outside it
        self._constants: Values = {}
        self._plan: list[tuple[Callable[..., Step], tuple[Any, ...], list[fx.Node]]] = []  # with the tensors it reads
        self._planned = 0  # how many instructions the plan runs so far
        for node in recording.graph.nodes:
            if node.op == "get_attr":
                self._constants[node] = getattr(recording.constants, str(node.target))
                node.meta.update(described(self._constants[node]))
            if node.op in ("placeholder", "get_attr"):
                self._tensors.add(node)
            elif not self._interpret(node):
                self._leave_to_torch(node)

    def steps(self) -> tuple[Values, list[Step]]:
        """The constants that torch reads, and the steps of a call. The last step returns the results."""
        self._memory, self._table = self._code.finish()
        self._arena = torch.from_numpy(self._memory)
        last_reader = {node: place for place, (_, _, reads) in enumerate(self._plan) for node in reads}
        steps = []
        for place, (make, details, reads) in enumerate(self._plan):
            steps.append(make(*details))
            done = [node for node in reads if last_reader[node] == place and node.op == "call_function"]
            if done and place < len(self._plan) - 1:
                steps.append(partial(_forget, done))
        return {node: value for node, value in self._constants.items() if node in last_reader}, steps

    def _interpret(self, node: fx.Node) -> bool:
        """Write the instructions for a node, if the interpreter is to run it."""
        first: Any = node.args[0] if node.args else None
        if node.target is operator.getitem:
            if first in self._tensors:
                return False
            self._slots[node] = self._slots[first][node.args[1]]
            return True
        if node.target is aten.clone.default and not node.meta:  # made by the recorder, for a write in place
            node.meta.update(first.meta)
        results = [node] if "shape" in node.meta else list(node.users)
        if node.op == "output" or not all(map(_fits, (*results, *node.all_input_nodes))):
            return False
        with suppress(Unsupported):
            found = self._apply(node)
            if "shape" in node.meta:
                self._slots[node] = self._as_recorded(found, node)
            else:
                self._slots[node] = {part.args[1]: self._as_recorded(found[part.args[1]], part) for part in results}
        return node in self._slots

    def _apply(self, node: fx.Node) -> Any:
        operation: Any = aten.tanh.default if node.target is quick_tanh else node.target
        if not _is_aten(operation):
            raise Unsupported
        name, overload = operation.__name__.split(".")
        name = name.removesuffix("_")
        rule = RULES.get(f"{name}.{overload}") or RULES.get(name)
        if not (rule or name in _VIEWS or name in _RESHAPES):
            raise Unsupported
        arguments: Any = fx.node.map_arg(all_arguments(operation, node.args, node.kwargs), self._slot)
        if rule:
            return rule(self._code, *arguments)
        if name in _RESHAPES:
            return self._code.reshape(arguments[0], tuple(node.meta["shape"]))
        return self._code.view(arguments[0], partial(operation, **node.kwargs), *node.args[1:])

    def _as_recorded(self, found: Any, node: fx.Node) -> Slot:
        return self._code.cast(found, node.meta["dtype"]).expand(tuple(node.meta["shape"]))

    def _slot(self, node: fx.Node) -> Any:
        if node in self._slots:
            return self._slots[node]
        if node in self._constants:
            slot = constant(self._constants[node].numpy(force=True), node.meta["dtype"])
        else:
            slot = empty(node.meta["shape"], node.meta["dtype"])
            slot.buffer.fetch = partial(self._fetch, node, slot)
        self._slots[node] = slot
        return slot

    def _fetch(self, node: fx.Node, slot: Slot) -> None:
        """Copy a tensor in, ahead of the instructions that are still to run, so as not to interrupt them."""
        slot.buffer.first = self._planned
        self._plan.append((self._copy_in, (node, slot), [node]))
        if slot.dtype == torch.int64:
            self._code.check(slot.buffer)

    def _leave_to_torch(self, node: fx.Node) -> None:
        inside = [each for each in node.all_input_nodes if each not in self._tensors]
        for each in inside:
            self._code.use(self._slots[each].buffer)
        if inside:
            for each in inside:  # again, since a fetch may have added an instruction
                self._code.use(self._slots[each].buffer)
            self._plan.append((self._stretch, (self._planned, len(self._code.instructions)), []))
            self._planned = len(self._code.instructions)
        self._plan.append((self._in_torch, (node, inside), node.all_input_nodes))
        self._tensors.add(node)

    # The steps must not refer to this object, or they would keep all that it holds.

    def _copy_in(self, node: fx.Node, slot: Slot) -> Step:
        copy = slot.within(self._arena).copy_
        return lambda values: copy(values[node])

    def _stretch(self, start: int, stop: int) -> Step:
        return partial(_run, self._memory, self._table[start:stop])

    def _in_torch(self, node: fx.Node, inside: list[fx.Node]) -> Step:
        operation: Any = node.target
        # What may outlive the step, or be written to, gets a copy. Any other operation reads the arena itself.
        is_safe = _is_aten(operation) and not (operation.is_view or writes_in_place(operation))
        is_safe = is_safe and "unsafe" not in operation.__name__  # those are views that do not say so
        readers = {each: _reader(self._slots[each], self._arena, copies=not is_safe) for each in inside}
        operation = sparse_product(node, self._constants) or operation

        def step(values: Values) -> Any:
            for each, read in readers.items():
                values[each] = read()
            if is_output:
                return tuple([values[each] if isinstance(each, fx.Node) else each for each in args[0]])
            given, options = fx.node.map_arg((args, kwargs), values.__getitem__)
            values[node] = operation(*given, **options)

        args: Any = node.args
        kwargs = node.kwargs
        is_output = node.op == "output"
        return step


def _is_aten(operation: Any) -> bool:
    return getattr(operation, "namespace", None) == "aten"


def _fits(node: fx.Node) -> bool:
    meta = node.meta
    return meta.get("is_plain", False) and 0 < meta["shape"].numel() <= _LARGEST.get(meta["dtype"], 0)


def _reader(slot: Slot, arena: Tensor, copies: bool) -> Callable[[], Tensor]:
    view = slot.within(arena)
    if slot.dtype != torch.float64:
        return partial(view.to, slot.dtype, memory_format=torch.contiguous_format)
    if not copies:
        return lambda: view
    return view.clone if view.is_contiguous() else partial(view.clone, memory_format=torch.contiguous_format)


def _run(memory: np.ndarray, table: np.ndarray, values: Values) -> None:
    if len(table) and not loop.run(memory, table):
        raise _Stopped


def _forget(nodes: list[fx.Node], values: Values) -> None:
    for node in nodes:
        del values[node]
