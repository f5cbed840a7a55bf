"""Runs a graph, or a part of one, in PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate, map_arg

from runner.core.interface.arrays import Array
from runner.core.interface.sizes import Sizes
from runner.graph.nodes import describe, is_tensor, shape
from runner.graph.sizes import at, substituted

Caller = Callable[[Any, Sequence[Any], dict[str, Any]], Any]
"""A function of this type calls an op, given the op, its arguments and its keyword arguments."""


def ancestors(nodes: Iterable[Node]) -> list[Node]:
    """Returns the nodes and all the nodes that they are computed from, in execution order."""
    visited: set[Node] = set()
    pending = list(nodes)
    while pending:
        if (node := pending.pop()) not in visited:
            visited.add(node)
            pending += node.all_input_nodes
    return sorted(visited)


def outputs_of(graph: Graph) -> list[Node]:
    results: Any = graph.output_node().args[0]
    return list(results)


@torch.no_grad()
def evaluate(
    wanted: Sequence[Node],
    placeholders: Mapping[str, torch.Tensor],
    precision: torch.dtype | None = None,
    call: Caller = lambda op, args, kwargs: op(*args, **kwargs),
) -> list[torch.Tensor]:
    """Computes the wanted nodes, freeing every other value after its last use.

    With a `precision`, all floating-point arithmetic is done in that type. Weights are converted
    as each op needs them, so that a float64 run never holds a second copy of the model.
    """

    def convert(argument: Any) -> Any:
        if isinstance(argument, torch.Tensor) and argument.is_floating_point() and precision:
            return argument.to(precision)
        if isinstance(argument, torch.dtype) and argument.is_floating_point and precision:
            return precision
        if isinstance(argument, float) and precision and torch.finfo(precision).max < abs(argument) < float("inf"):
            return torch.finfo(precision).max * (1 if argument > 0 else -1)  # Masks use the lowest float.
        return argument

    order = ancestors(wanted)
    is_constant = all(node.meta.get("constant") for node in wanted)
    dimensions = {} if is_constant else dimensions_in(wanted[0].graph, placeholders)
    last_user = {source: node for node in order for source in node.all_input_nodes}
    values: dict[Node, Any] = {}
    for node in order:
        if callable(node.target):
            args, kwargs = map_aggregate(map_arg(at(dimensions, (node.args, node.kwargs)), values.__getitem__), convert)
            values[node] = call(at(dimensions, node.target), args, kwargs)
            # Some ops, such as `squeeze`, treat a size of 1 specially, and the compiled program will not.
            if dimensions and is_tensor(node) and values[node].shape != at(dimensions, shape(node)):
                raise RuntimeError(f"at these sizes, {describe(node)} is not what was traced")
        else:
            values[node] = placeholders[node.name]
        for source in node.all_input_nodes:
            if last_user[source] is node and source not in wanted:
                del values[source]
    return [values[node] for node in wanted]


def dimensions_in(graph: Graph, placeholders: Mapping[str, torch.Tensor | Array]) -> dict[str, int]:
    """Returns each dynamic dimension's value, keyed by the graph's name for it and not by the signature's."""
    given = [node for node in graph.find_nodes(op="placeholder") if node.name in placeholders]
    declared: Any = {node.name: substituted(shape(node), repr) for node in given}
    return Sizes().bind(declared, [placeholders[node.name].shape for node in given])
