"""Keeps strided slices away from gathers, because IREE fuses the two and then cannot compile the result."""

from __future__ import annotations

import torch
from torch.fx import Graph, Node

from runner.graph.edit import apply, emit, emit_beside
from runner.graph.nodes import arguments, aten, is_constant, operand, shape
from runner.graph.views import VIEW_OPS

_GATHERS = {
    aten.embedding.default,
    aten.flip.default,
    aten.gather.default,
    aten.index.Tensor,
    aten.index_select.default,
}


def avoid_strided_slices(graph: Graph) -> None:
    """Turns each strided slice that feeds a gather, even through views and elementwise ops, into a gather itself."""
    gathered: set[Node] = set()
    for node in reversed(graph.nodes):
        if node.target in _GATHERS:
            gathered.add(operand(node))
        elif node in gathered and (node.target in VIEW_OPS or torch.Tag.pointwise in getattr(node.target, "tags", ())):
            gathered.update(node.all_input_nodes)
    apply(graph, {aten.slice.Tensor}, lambda node: _as_gather(node) if node in gathered else None)


def _as_gather(node: Node) -> Node | None:
    x, dim, start, end, step = arguments(node).values()
    if step == 1 or is_constant(node):
        return None
    positions = emit(aten.slice.Tensor, emit_beside(node, aten.arange.default, shape(x)[dim]), 0, start, end, step)
    return emit(aten.index.Tensor, x, [*[None] * (dim % len(shape(x))), positions])
