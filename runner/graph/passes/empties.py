"""Removes the ops on empty tensors, because IREE's compiler often divides by zero on them."""

from __future__ import annotations

from torch.fx import Graph, Node

from runner.graph.edit import apply, emit, emit_beside
from runner.graph.nodes import arguments, aten, is_tensor, mark_constancy, numel, operand, shape, value
from runner.graph.passes.scatters import SCATTERS

# Each of these ops adds a bias to a sum of products, and maps to the name of its bias argument.
_BIASES = {aten.addmm.default: "self", aten.linear.default: "bias", aten.convolution.default: "bias"}


def remove(graph: Graph) -> None:
    """Replaces each empty tensor by a constant, so that whatever depends on it alone is computed at build time."""
    empty = {node for node in graph.nodes if is_tensor(node) and not numel(node)}
    if not empty:
        return
    apply(graph, SCATTERS, _without_empty_scatter)
    apply(graph, _BIASES, _without_empty_reduction)
    for node in [node for node in graph.nodes if node in empty]:
        first_op = next(item for item in graph.nodes if item.op != "placeholder")
        with graph.inserting_before(first_op if node.op == "placeholder" else node):
            node.replace_all_uses_with(_zeros_like(node))
    for node in graph.nodes:
        if node.op == "call_function":
            mark_constancy(node)


def _zeros_like(node: Node) -> Node:
    return emit_beside(node, aten.full.default, list(shape(node)), 0, dtype=value(node).dtype)


def _without_empty_scatter(node: Node) -> Node | None:
    return operand(node) if any(not numel(source) for source in node.all_input_nodes) else None


def _without_empty_reduction(node: Node) -> Node | None:
    named = arguments(node)
    if not numel(node) or all(map(numel, node.all_input_nodes)):
        return None
    bias = named[_BIASES[node.target]]  # type: ignore[index]
    if bias is None or named.get("beta") == 0:
        return _zeros_like(node)
    if node.target is aten.convolution.default:
        bias = emit(aten.reshape.default, bias, [-1, *[1] * (len(shape(node)) - 2)])
    return emit(aten.expand.default, emit(aten.mul.Tensor, bias, named.get("beta", 1)), list(shape(node)))
