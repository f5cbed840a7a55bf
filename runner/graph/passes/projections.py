"""Merges the linear layers for queries, keys and values into one GEMM."""

from __future__ import annotations

import itertools
from functools import partial

from torch.fx import Graph, Node

from runner.graph.edit import apply, emit, narrow, replace
from runner.graph.evaluate import ancestors
from runner.graph.nodes import arguments, aten, is_constant, operand, shape, shared_modules
from runner.graph.ops import linear, panels
from runner.graph.sizes import fixed


def merge(graph: Graph) -> None:
    apply(graph, {aten.linear.default}, _merge_siblings)


def _is_projection(node: Node) -> bool:
    """Returns whether this is a linear layer that is only split into heads. Merging another might lose its epilogue."""
    if node.target is not aten.linear.default or not node.users or not linear.is_supported(node):
        return False
    bias = arguments(node)["bias"]
    has_plain_bias = bias is None or (is_constant(bias) and shape(bias) == shape(node)[-1:])
    return has_plain_bias and all(user.target is aten.reshape.default for user in node.users)


def _merge_siblings(first: Node) -> Node | None:
    projections = (user for user in operand(first).users if _is_projection(user))
    is_narrow = panels.is_for_bfloat16(operand(first, 1))
    siblings = sorted(user for user in projections if panels.is_for_bfloat16(operand(user, 1)) == is_narrow)
    if len(siblings) < 2 or siblings[0] is not first:
        return None
    weights = [operand(sibling, 1) for sibling in siblings]
    biases = [arguments(sibling)["bias"] for sibling in siblings]
    for constant in ancestors([*weights, *filter(None, biases)]):
        if constant > first:
            first.prepend(constant)
    bias = None
    if any(biases):
        parts = [b or emit(aten.new_zeros.default, w, [shape(w)[0]]) for w, b in zip(weights, biases, strict=True)]
        bias = emit(aten.cat.default, parts)
    merged = emit(aten.linear.default, operand(first), emit(aten.cat.default, weights), bias)

    def own_columns(start: int, sibling: Node) -> Node:
        return narrow(merged, -1, start, shape(sibling)[-1])

    starts = itertools.accumulate(fixed(shape(weight)[0]) for weight in weights)
    for sibling, start in zip(siblings[1:], starts, strict=False):
        replace(sibling, partial(own_columns, start))
    first.meta["nn_module_stack"] = shared_modules(siblings)
    return own_columns(0, first)
