"""Record a function's tensor operations as one small graph of fixed shapes.

Small models spend their time dispatching operations, not computing them, so the recorder folds constants,
merges reshapes and shares repeated work as it goes. `make_fx` followed by passes gives the same graph, but
takes several times as long, which is most of a small fit. It is used only to remove awkward in-place writes.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.weak import WeakIdKeyDictionary

from pyro_shuffle.compat import UNSAFE_VIEW, DispatchMode, base_of_view, writes_in_place

aten = torch.ops.aten
_RESHAPES = {aten.view, UNSAFE_VIEW, aten.reshape, aten.squeeze, aten.unsqueeze}
_RESHAPES |= {aten.alias, aten.detach, aten.clone, aten.expand, aten.sum}  # when they keep every element
_TRANSPOSES = {aten.t, aten.transpose, aten.permute}
_SHAPE_ONLY = {aten.ones_like, aten.zeros_like, aten.full_like, aten.new_zeros, aten.new_ones, aten.new_full}
_OF_OUTPUTS = {aten.add, aten.lgamma, aten.log, aten.log1p}
_NEUTRAL = {aten.mul: 1, aten.div: 1, aten.pow: 1, aten.add: 0, aten.sub: 0}


class _WritesThroughView(Exception):
    pass


@dataclass
class Recording:
    graph: fx.Graph
    constants: torch.nn.Module  # whose buffers the graph reads

    @cached_property
    def in_torch(self) -> fx.GraphModule:
        """The graph as a function. Its code takes a while to write, and a CPU seldom needs it."""
        return fx.GraphModule(self.constants, self.graph)


def record(function: Callable[..., Any], arguments: tuple[Tensor, ...]) -> Recording:
    """A graph that maps tensors shaped like `arguments` to the tuple of tensors that `function` returns."""
    try:
        return _Recorder().run(function, arguments)
    except _WritesThroughView:
        from torch.fx.experimental.proxy_tensor import make_fx

        module = make_fx(lambda *flat: function(*flat))(*arguments)
        return _Recorder().run(make_fx(torch.func.functionalize(module))(*arguments), arguments)


class _Recorder(DispatchMode):
    """A tensor that depends on the arguments has a node. Every other tensor is a constant."""

    def __init__(self) -> None:
        super().__init__()
        self.root = torch.nn.Module()
        self.graph = fx.Graph()
        self.nodes = WeakIdKeyDictionary()
        self.viewed = WeakIdKeyDictionary()  # the tensors that share memory with another
        self.constants: dict[int, tuple[Tensor, fx.Node]] = {}
        self.known: dict[Any, fx.Node] = {}

    def run(self, function: Callable[..., Any], arguments: tuple[Tensor, ...]) -> Recording:
        for index, argument in enumerate(arguments):
            self._bind(argument, self.graph.placeholder(f"argument_{index}"))
            self.viewed[argument] = True
        with self:
            results = function(*arguments)
        self.graph.output(tuple(map(self._node, results)))
        for node in reversed(list(self.graph.nodes)):
            if node.op in ("call_function", "get_attr") and not node.users:
                self.graph.erase_node(node)
        return Recording(self.graph, self.root)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = [t for a in (*args, *kwargs.values()) for t in _flat(a) if isinstance(t, Tensor)]
        varies = any(tensor in self.nodes for tensor in tensors) and func.overloadpacket not in _SHAPE_ONLY
        if writes_in_place(func):
            used = id(args[0]) in self.constants or id(base_of_view(args[0])) in self.constants
            used = used or (args[0] in self.viewed and args[0] in self.nodes)
            if used or "out" in kwargs or (varies and args[0] not in self.nodes):
                raise _WritesThroughView
        result = func(*args, **kwargs)
        if func.is_view:
            for tensor in (args[0], *_flat(result)):
                self.viewed[tensor] = True
        if varies:
            _require_fixed(func, tensors, result)
            self._record(func, args, kwargs, result)
        return result

    def _record(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        if func in (aten.add.Tensor, aten.mul.Tensor) and not kwargs and args[0] not in self.nodes:
            args = args[::-1]  # constants go second
        if isinstance(args[0], Tensor) and args[0] in self.nodes and self._keeps_elements(func, args, kwargs, result):
            source = self.nodes[args[0]]
            if source.target is aten.reshape.default:
                source = source.args[0]
            if source.meta["shape"] != result.shape:
                source = self._call(aten.reshape.default, (source, list(result.shape)), {})
            self._bind(result, source)
            return
        if (gathered := self._gathered(func, args, kwargs)) is not None:
            self._bind(result, self._call(aten.index.Tensor, gathered, {}))
            return
        inputs, options = fx.node.map_aggregate((args, kwargs), self._node)
        if writes_in_place(func):  # write to a copy, since nodes are shared
            copy = self.graph.call_function(aten.clone.default, inputs[:1])
            inputs = (copy, *inputs[1:])
        if func is aten.tanh.default and result.is_cpu and result.numel() > 2000:
            node = self._call(quick_tanh, inputs, {})
        else:
            node = self._call(func, inputs, options)
        if isinstance(result, Tensor):
            self._bind(result, node)
        elif result is not None:  # a check, such as Cholesky's, returns nothing
            for index, tensor in enumerate(result):
                if tensor is not None:
                    self._bind(tensor, self._call(operator.getitem, (node, index), {}))

    def _gathered(self, func: Any, args: Any, kwargs: Any) -> tuple[Any, ...] | None:
        """A function of `y[matching]` alone, such as a count's log factorial, is a constant at `[matching]`."""
        if func.overloadpacket not in _OF_OUTPUTS or kwargs or any(isinstance(other, Tensor) for other in args[1:]):
            return None
        source = self.nodes[args[0]]
        if source.target is not aten.index.Tensor or source.args[0].op != "get_attr":
            return None
        constant = getattr(self.root, source.args[0].target)
        return None if constant.dim() > 1 else (self._node(func(constant, *args[1:])), source.args[1])

    def _keeps_elements(self, func: Any, args: Any, kwargs: Any, result: Any) -> bool:
        """Whether the result holds the first argument's elements, in their order."""
        before = args[0]
        packet = func.overloadpacket
        if not isinstance(result, Tensor) or before.dtype != result.dtype or before.numel() != result.numel():
            return False
        if packet in _TRANSPOSES:
            return sum(size > 1 for size in before.shape) <= 1
        if packet in _NEUTRAL and not kwargs and len(args) == 2:
            if isinstance(args[1], Tensor):
                return args[1] not in self.nodes and bool((args[1] == _NEUTRAL[packet]).all())
            return args[1] == _NEUTRAL[packet]
        return packet in _RESHAPES

    def _call(self, target: Any, args: tuple, kwargs: dict) -> fx.Node:
        key = (target, repr(args), repr(kwargs))
        if key not in self.known:
            name = f"node_{len(self.known)}"
            self.known[key] = self.graph.create_node("call_function", target, args, kwargs, name)
        return self.known[key]

    def _bind(self, tensor: Tensor, node: fx.Node) -> None:
        self.nodes[tensor] = node
        node.meta.update(described(tensor))

    def _node(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if value in self.nodes:
            return self.nodes[value]
        if id(value) not in self.constants:
            name = f"constant_{len(self.constants)}"
            # A view, or a tensor that has one, could be written to later in the recording.
            self.root.register_buffer(name, value.detach().clone() if value in self.viewed else value.detach())
            self.constants[id(value)] = value, self.graph.create_node("get_attr", name)
        return self.constants[id(value)][1]


def described(tensor: Tensor) -> dict[str, Any]:
    """What a node's `meta` says of its tensor."""
    return {"shape": tensor.shape, "dtype": tensor.dtype, "is_plain": tensor.is_cpu and tensor.layout == torch.strided}


def quick_tanh(x: Tensor) -> Tensor:
    """On CPUs that MKL does not favour, this takes less than half the time of `torch.tanh`."""
    return (x + x).sigmoid_().mul_(2).sub_(1)


def _flat(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else (value,)


def _require_fixed(func: Any, tensors: list[Tensor], result: Any) -> None:
    if func is aten.index.Tensor:
        dynamic = any(index.dtype == torch.bool for index in tensors[1:])
    else:
        dynamic = torch.Tag.dynamic_output_shape in func.tags or func.overloadpacket is aten.as_strided
    if dynamic or not all(part is None or isinstance(part, Tensor) for part in _flat(result)):
        raise RuntimeError(f"its shapes or its control flow depend on its values (in {func})")
