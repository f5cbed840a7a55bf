"""Puts the ops that view a tensor into a canonical form, and removes chains of views that cancel out."""

from __future__ import annotations

import operator
from typing import Any

from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from runner.graph.edit import apply, cast, emit, narrow, prune, reshape
from runner.graph.nodes import arguments, aten, numel, operand, shape, value
from runner.graph.views import VIEW_OPS, dense_source

_RESHAPES = {
    aten.view.default,
    aten._unsafe_view.default,
    aten.squeeze.default,
    aten.squeeze.dim,
    aten.squeeze.dims,
    aten.unsqueeze.default,
}


def canonicalize(graph: Graph) -> None:
    """Rewrites views as the ops of `VIEW_OPS`, and drops copies, which have no effect in a functional graph."""
    apply(graph, {aten.clone.default, aten.alias.default, aten.lift_fresh_copy.default}, operand)
    apply(graph, {aten._to_copy.default}, lambda node: cast(operand(node), value(node).dtype))
    apply(graph, _RESHAPES, lambda node: reshape(operand(node), shape(node)))
    apply(graph, {operator.getitem}, _split_as_slice)
    apply(graph, {aten.index.Tensor}, _without_indices)
    apply(graph, {aten.cat.default}, _without_empty_parts)
    simplify(graph)


def simplify(graph: Graph) -> None:
    """Shortens each chain of views that keeps the elements' order to one reshape, and merges duplicate calls."""
    apply(graph, VIEW_OPS, _shortcut)
    seen: dict[Any, Node] = {}
    for node in graph.nodes:
        if node.op == "call_function":
            # The arguments are compared as text, because 1, 1.0 and True are equal as numbers but not as arguments.
            first = seen.setdefault((node.target, repr(map_aggregate((node.args, node.kwargs), repr))), node)
            if first is not node:
                node.replace_all_uses_with(first)
    prune(graph)


def before_reshapes(node: Node) -> Node:
    return before_reshapes(operand(node)) if node.target is aten.reshape.default else node


def _shortcut(node: Node) -> Node | None:
    if not numel(node):
        return None
    source = dense_source(node)
    is_shortest = node.target is aten.reshape.default and source is operand(node) and shape(source) != shape(node)
    return None if source is node or is_shortest else reshape(source, shape(node))


def _split_as_slice(node: Node) -> Node | None:
    split, index = operand(node), node.args[1]
    if split.target is not aten.split_with_sizes.default:
        return None
    assert isinstance(index, int)
    x, sizes, dim = arguments(split).values()
    return narrow(x, dim, sum(sizes[:index], 0), sizes[index])


def _without_indices(node: Node) -> Node | None:
    """Replaces indexing with no index, which crashes IREE's compiler. `as_strided` of a scalar produces it."""
    return None if node.args[1] else emit(aten.expand.default, operand(node), list(shape(node)))


def _without_empty_parts(node: Node) -> Node | None:
    """Drops the empty operands of a `cat`, such as an empty key-value cache."""
    tensors, dim = arguments(node).values()
    parts = [cast(part, value(node).dtype) for part in tensors if numel(part)]
    if len(parts) in (0, len(tensors)):
        return None
    return parts[0] if len(parts) == 1 else emit(aten.cat.default, parts, dim)
