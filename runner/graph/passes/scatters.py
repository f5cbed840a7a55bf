"""Gives each scatter a private copy of its destination.

IREE scatters in place even if the destination is the caller's input, or holds the values being scattered.
"""

from __future__ import annotations

from collections.abc import Container

import torch
from torch.fx import Graph, Node

from runner.graph.edit import apply, emit, scalar
from runner.graph.nodes import arguments, aten, is_constant, operand, shape, sole_user, value

SCATTERS = {
    aten.index_put.default,
    aten.scatter.src,
    aten.scatter.value,
    aten.scatter_add.default,
    aten.scatter_reduce.two,
    aten.select_scatter.default,
    aten.slice_scatter.default,
}


def isolate(graph: Graph, in_place: Container[Node] = ()) -> None:
    """Copies the destination of every scatter but those of `in_place`, which are meant to change a model's state."""
    apply(graph, {aten.scatter_reduce.two}, _wrap_negative_axis)
    apply(graph, SCATTERS, lambda node: None if node in in_place else _isolate(node))


def private_copy(node: Node) -> Node:
    """Emits a copy. IREE would drop a plain one. It cannot drop this `where`, whose condition is a weight."""
    always = emit(aten.logical_not.default, scalar(node, False, torch.bool))
    copy = emit(aten.where.self, always, node, scalar(node, 0, value(node).dtype))
    copy.meta["constant"] = False
    return copy


def _wrap_negative_axis(node: Node) -> None:
    """Makes the axis of a `scatter_reduce` non-negative, because a negative one crashes IREE's compiler."""
    node.update_arg(1, arguments(node)["dim"] % max(len(shape(node)), 1))


def _isolate(node: Node) -> Node | None:
    destination = operand(node)
    if is_constant(destination) or (_is_private(destination) and node.args.count(destination) == 1):
        return None
    assert callable(node.target)
    return emit(node.target, private_copy(destination), *node.args[1:], **node.kwargs)


def _is_private(node: Node) -> bool:
    """Returns whether the node is a scatter with one user. Any other op may fold to its operand, as x * 1 does."""
    return bool(sole_user(node)) and node.target in SCATTERS
