"""Fixes some of a graph's dynamic dimensions, so that one trace gives a second function with kernels of its own."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Graph
from torch.fx.experimental.sym_node import SymNode
from torch.fx.node import map_aggregate

from runner.graph import edit
from runner.graph.nodes import mark_constancy
from runner.graph.sizes import Formula, size_of, substituted


def specialized(graph: Graph, sizes: Mapping[Formula, int]) -> Graph:
    """Returns a copy of the graph in which each of these dimensions has the given size."""
    values, numbers = {dimension.symbolic.node.expr: size for dimension, size in sizes.items()}, dict[Any, Any]()

    def number(symbolic: Any) -> Any:
        if isinstance(symbolic, int):
            return symbolic
        if (expression := (old := symbolic.node).expr) not in numbers:
            new = expression.subs(values)
            hint = old.pytype(new.subs(old.shape_env.backed_var_to_val))
            numbers[expression] = (
                type(symbolic)(SymNode(new, old.shape_env, old.pytype, hint)) if new.free_symbols else hint
            )
        return numbers[expression]

    tensors: dict[Any, torch.Tensor] = {}

    def fake(item: Any) -> Any:
        if not isinstance(item, torch.Tensor):
            return item
        if (key := (item.dtype, *map(size_of, item.shape))) not in tensors:
            with item.fake_mode.shape_env.suppress_guards():  # type: ignore[attr-defined]
                tensors[key] = item.new_empty([*map(number, item.shape)])
        return tensors[key]

    result = edit.copy(graph)
    for node in result.nodes:
        node.args, node.kwargs = substituted((node.args, node.kwargs), lambda size: size_of(number(size.symbolic)))
        if node.op != "output":
            node.meta["val"] = map_aggregate(node.meta["val"], fake)
            node.meta.pop("tensor_meta", None)
        if node.op == "call_function":
            mark_constancy(node)
    return result
