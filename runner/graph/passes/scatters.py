"""Gives each scatter a private copy of its destination.

IREE scatters in place even if the destination is the caller's input, or holds the values being scattered.
"""

from __future__ import annotations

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


def isolate(graph: Graph) -> None:
    apply(graph, {aten.scatter_reduce.two}, _wrap_negative_axis)
    apply(graph, SCATTERS, _isolate)


def _wrap_negative_axis(node: Node) -> None:
    """Makes the axis of a `scatter_reduce` non-negative, because a negative one crashes IREE's compiler."""
    node.update_arg(1, arguments(node)["dim"] % max(len(shape(node)), 1))


def _isolate(node: Node) -> Node | None:
    destination = operand(node)
    if is_constant(destination) or (_is_private(destination) and node.args.count(destination) == 1):
        return None
    # IREE would drop a plain copy. It cannot drop this `where`, whose condition comes from the weights file.
    always = emit(aten.logical_not.default, scalar(node, False, torch.bool))
    copy = emit(aten.where.self, always, destination, scalar(node, 0, value(destination).dtype))
    assert callable(node.target)
    return emit(node.target, copy, *node.args[1:], **node.kwargs)


def _is_private(node: Node) -> bool:
    """Returns whether the node is a scatter with one user. Any other op may fold to its operand, as x * 1 does."""
    return bool(sole_user(node)) and node.target in SCATTERS
