"""Gives the static size 1 to each dynamic axis that an op broadcasts, because IREE takes such an axis never to be 1.

A slice such as `bias[max(0, 1 - n):]` has one. Tracing has already made its size of 1 a condition of the build.
"""

from __future__ import annotations

import torch
from torch.fx import Graph, Node

from runner.graph import edit
from runner.graph.nodes import aten, is_tensor, shape, value
from runner.graph.sizes import Formula, Size


def make_static(graph: Graph) -> None:
    for node in graph.nodes:
        if node.target is aten.expand.default or torch.Tag.pointwise in getattr(node.target, "tags", ()):
            edit.replace(node, _reshape_operands)


def _reshape_operands(node: Node) -> None:
    for x in node.all_input_nodes if is_tensor(node) else ():
        pairs = zip(shape(x), shape(node)[value(node).ndim - value(x).ndim :], strict=True)
        sizes = [1 if _in_example(own) == 1 != _in_example(result) else own for own, result in pairs]
        node.replace_input_with(x, edit.reshape(x, sizes))


def _in_example(size: Size) -> int | None:
    return size.symbolic.node.hint if isinstance(size, Formula) else size
