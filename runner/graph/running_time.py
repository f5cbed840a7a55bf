"""Estimates a graph's running time from its shapes alone, so that decisions based on it are the same everywhere."""

from __future__ import annotations

import math
from collections.abc import Mapping

from torch.fx import Graph, Node

from runner.graph.evaluate import outputs_of
from runner.graph.nodes import aten, is_constant, is_tensor, operand, shape
from runner.graph.sizes import at

# These are the seconds per multiply-add and per element on two cores, for PyTorch and the compiled program together.
_MULTIPLY_ADD, _ELEMENT = 4e-11, 1e-9
# An element of an input or an output is also generated or compared in NumPy, and passes through a file.
_IO_ELEMENT = 3e-8


def seconds_to_verify(graph: Graph, dimensions: Mapping[str, int]) -> float:
    """Estimates the time to run one test case through the original and the compiled model, and to compare them."""

    def sizes(node: Node) -> tuple[int, ...]:
        return tuple(map(int, at(dimensions, shape(node))))  # type: ignore[arg-type]

    def multiply_adds(node: Node) -> int:
        """Returns the number of multiply-adds for each element of the result."""
        if node.target in (aten.linear.default, aten.mm.default, aten.bmm.default):
            return sizes(operand(node))[-1]
        if node.target is aten.addmm.default:
            return sizes(operand(node, 1))[-1]
        if node.target is aten.convolution.default:
            return math.prod(sizes(operand(node, 1))[1:])
        return 2 * sizes(operand(node, 1))[-2] if node.target is aten.scaled_dot_product_attention.default else 0

    nodes = [node for node in graph.nodes if is_tensor(node) and not is_constant(node)]
    boundary = {*graph.find_nodes(op="placeholder"), *outputs_of(graph)}
    computed = (node for node in nodes if not getattr(node.target, "is_view", False))
    computing = sum(math.prod(sizes(node)) * (_ELEMENT + _MULTIPLY_ADD * multiply_adds(node)) for node in computed)
    return computing + sum(math.prod(sizes(node)) * _IO_ELEMENT for node in nodes if node in boundary)
