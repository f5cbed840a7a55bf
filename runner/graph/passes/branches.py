"""Replaces `torch.cond` by both of its branches and a `where`. This is safe because neither has side effects."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.fx import GraphModule, Node

from runner.graph.edit import emit, replace, reshape
from runner.graph.nodes import ASSERTION, aten, is_tensor, shape
from runner.graph.passes import assertions, indices


def inline(module: GraphModule) -> None:
    """Inlines each `torch.cond`. One on a size, or whose branches differ in shape, stays and is refused later."""
    graph = module.graph
    for node in graph.find_nodes(op="call_function", target=torch.ops.higher_order.cond):
        arguments: Any = node.args
        condition, *branches, operands = arguments
        if not is_tensor(condition):
            continue
        with graph.inserting_before(node):
            condition = emit(aten.ne.Scalar, reshape(condition, ()), 0)
            flagged = zip(branches, (condition, emit(aten.logical_not.default, condition)), strict=True)
            taken, other = (_inline_branch(getattr(module, branch.target), operands, flag) for branch, flag in flagged)
            if list(map(shape, taken)) != list(map(shape, other)):
                continue
            for user in list(node.users):
                position = user.args[1]
                assert isinstance(position, int)
                user.replace_all_uses_with(emit(aten.where.self, condition, taken[position], other[position]))
                graph.erase_node(user)
        for finished in (node, *branches):
            graph.erase_node(finished)


def _inline_branch(branch: GraphModule, operands: list[Node], is_taken: Node) -> list[Node]:
    """Copies a branch into the caller's graph and returns its results. Its checks pass whenever it is not taken."""
    inline(branch)
    copies = dict(zip(branch.graph.find_nodes(op="placeholder"), operands, strict=True))
    results: Any = is_taken.graph.graph_copy(branch.graph, copies)
    for original, copy in copies.items():
        if original.op == "call_function":
            only_if = assertions.only_if if copy.target is ASSERTION else indices.only_if
            replace(copy, functools.partial(only_if, is_reached=is_taken))
    return list(results)
