"""Shrink a traced graph. Small models spend their time dispatching operations, not computing them."""

from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.passes.dialect.common.cse_pass import CSEPass, get_CSE_banned_ops

aten = torch.ops.aten
_RESHAPES = {aten.view, aten._unsafe_view, aten.reshape, aten.squeeze, aten.unsqueeze}
_SAME_IF_NO_SMALLER = {aten.alias, aten.detach, aten.clone, aten.expand, aten.sum, aten.lift_fresh_copy}
_TRANSPOSES = {aten.t, aten.transpose, aten.permute}
_SHAPE_ONLY = {aten.ones_like, aten.zeros_like, aten.full_like, aten.new_zeros, aten.new_ones, aten.new_full}


def mutates(module: fx.GraphModule) -> bool:
    return any(
        getattr(node.target, "_schema", None) and node.target._schema.is_mutable
        for node in module.graph.nodes
    )


def simplify(module: fx.GraphModule) -> fx.GraphModule:
    """Fold constants, merge reshapes, and drop repeated and unused operations from a graph of fixed shapes."""
    graph = module.graph
    if mutates(module) or any("as_strided" in str(node.target) for node in graph.nodes):
        return module
    graph.eliminate_dead_code()
    for node in list(graph.nodes):
        if node.op == "call_function" and isinstance(node.meta.get("val"), Tensor):
            with graph.inserting_before(node):
                replacement = _folded(module, node) or _reshaped(graph, node)
            if replacement is not None:
                replacement.meta.setdefault("val", node.meta["val"])
                node.replace_all_uses_with(replacement)
    graph.eliminate_dead_code()
    module = CSEPass(banned_ops=get_CSE_banned_ops())(module).graph_module
    module.recompile()
    return module


def _folded(module: fx.GraphModule, node: fx.Node) -> fx.Node | None:
    """The node's value as a constant, if it depends on no input."""
    operator: Any = node.target
    shape_only = getattr(operator, "overloadpacket", None) in _SHAPE_ONLY
    if not shape_only and any(parent.op != "get_attr" for parent in node.all_input_nodes):
        return None

    def value(parent: fx.Node) -> Tensor:
        if parent.op == "get_attr":
            return getattr(module, str(parent.target))
        like = parent.meta["val"]
        return torch.empty(like.shape, dtype=like.dtype, device=like.device)

    args, kwargs = fx.map_arg(node.args, value), fx.map_arg(node.kwargs, value)
    name = f"_folded_{node.name}"
    module.register_buffer(name, operator(*args, **kwargs))
    return module.graph.get_attr(name)


def _reshaped(graph: fx.Graph, node: fx.Node) -> fx.Node | None:
    """One reshape, or none, in place of a chain of operations that leave the elements in their order."""
    result, source = node.meta["val"], node
    while _keeps_elements(source):
        source = source.all_input_nodes[0]
    if source is node:
        return None
    if source.meta["val"].shape == result.shape:
        return source
    return graph.call_function(aten.reshape.default, (source, list(result.shape)))


def _keeps_elements(node: fx.Node) -> bool:
    packet = getattr(node.target, "overloadpacket", None)
    if len(node.all_input_nodes) != 1:
        return False
    before, after = node.all_input_nodes[0].meta.get("val"), node.meta.get("val")
    if not isinstance(before, Tensor) or not isinstance(after, Tensor):
        return False
    if before.dtype != after.dtype or before.numel() != after.numel():
        return False
    if packet in _TRANSPOSES:
        return sum(size > 1 for size in before.shape) <= 1
    if packet in (aten.mul, aten.div, aten.pow):
        return isinstance(node.args[1], int | float) and node.args[1] == 1 and not node.kwargs
    return packet in _RESHAPES or packet in _SAME_IF_NO_SMALLER
