"""`torch.cond` as both of its branches, and a choice between their results. Neither has side effects."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import GraphModule, Node

from runner.graph.edit import emit, reshape
from runner.graph.nodes import aten, is_tensor, shape


def inline(module: GraphModule) -> None:
    """A branch on sizes, or whose two sides differ in shape, is left to be refused."""
    graph = module.graph
    for node in graph.find_nodes(op="call_function", target=torch.ops.higher_order.cond):
        arguments: Any = node.args
        condition, *branches, operands = arguments
        if not is_tensor(condition):
            continue
        with graph.inserting_before(node):
            taken, other = (_results(getattr(module, branch.target), operands, node) for branch in branches)
            if list(map(shape, taken)) != list(map(shape, other)):
                continue
            for source in (condition, *taken, *other):
                source.meta["constant"] = False  # For `emit`. What is truly constant is worked out later.
            condition = emit(aten.ne.Scalar, reshape(condition, ()), 0)
            for user in list(node.users):
                position = user.args[1]
                assert isinstance(position, int)
                user.replace_all_uses_with(emit(aten.where.self, condition, taken[position], other[position]))
                graph.erase_node(user)
        for finished in (node, *branches):
            graph.erase_node(finished)


def _results(branch: GraphModule, operands: list[Node], call: Node) -> list[Node]:
    inline(branch)
    inputs = dict(zip(branch.graph.find_nodes(op="placeholder"), operands, strict=True))
    results: Any = call.graph.graph_copy(branch.graph, inputs)
    return list(results)
