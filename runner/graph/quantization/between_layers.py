"""Decides which other ops read a convolution's input in 8 bits, so that it need not be stored in float32 as well."""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterable

import torch
from torch.fx import Graph, Node

from runner.graph.edit import emit, prune, with_origin
from runner.graph.nodes import arguments, aten, is_constant, operand, sole_user
from runner.graph.ops.codes import fake_quantize

_MAX_POOL = aten.max_pool2d_with_indices.default


def results_of_convolutions(graph: Graph, layers: Collection[Node]) -> set[Node]:
    """Returns the convolutions among the layers, and all that elementwise ops and max pooling compute from them."""
    found = {layer for layer in layers if layer.target is aten.convolution.default}
    for node in graph.nodes:
        is_elementwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
        follows = is_elementwise or node.target in (_MAX_POOL, operator.getitem)
        sources = [source for source in node.all_input_nodes if not is_constant(source)]
        if follows and sources and found.issuperset(sources):
            found.add(node)
    return found


def scale_before_pools(scalings: Iterable[Node], convolved: Collection[Node]) -> None:
    """Moves each multiplication by positive factors before the max pooling that it follows, which changes no value."""
    for scaled in (node for node in scalings if node.users):
        pooled = operand(scaled)
        if pooled in convolved and sole_user(pooled) and (pool := _pool_behind(pooled)):
            pool.prepend(factors := operand(scaled, 1))
            scaled.replace_all_uses_with(pooled)
            with pool.graph.inserting_before(pool):
                pool.update_arg(0, with_origin(emit(aten.mul.Tensor, operand(pool), factors), pool))
            pool.graph.erase_node(scaled)


def round_residuals_and_pools(graph: Graph, convolved: Collection[Node]) -> None:
    """Extends each rounding with fixed qparams of a `convolved` tensor to the additions and the pooling next to it."""
    for marker in [node for node in graph.nodes if node.target is fake_quantize and len(node.args) == 3]:
        x = operand(marker)
        others = [user for user in x.users if user is not marker]
        if x not in convolved or any(user.target is not aten.add.Tensor or user not in convolved for user in others):
            continue
        x.append(marker)
        for addition in others:
            addition.replace_input_with(x, marker)
        if pool := _pool_behind(x):
            # Rounding keeps the order of values, so rounding them before the maximum too changes nothing.
            with graph.inserting_before(pool):
                pool.update_arg(0, with_origin(emit(fake_quantize, operand(pool), *marker.args[1:]), pool))
    prune(graph)


def _pool_behind(x: Node) -> Node | None:
    """Returns the max pooling that computes only `x`, if it has no dilation and is its input's only user."""
    pool = operand(x) if x.target is operator.getitem else None
    if pool is None or pool.target is not _MAX_POOL or set(arguments(pool)["dilation"]) != {1}:
        return None
    return pool if sole_user(pool) and sole_user(operand(pool)) else None
