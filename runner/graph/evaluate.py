"""Runs a graph, or a part of one, in PyTorch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate, map_arg

from runner.core.interface.arrays import Array
from runner.core.interface.sizes import Sizes
from runner.graph.nodes import Shape, describe, is_tensor, shape
from runner.graph.sizes import at, formulas_in, substituted

Caller = Callable[[Any, Sequence[Any], dict[str, Any]], Any]
"""A function of this type calls an op, given the op, its arguments and its keyword arguments."""


def ancestors(nodes: Iterable[Node], known: Container[str] = ()) -> list[Node]:
    """Returns the nodes and all that they are computed from, in execution order. It stops at the `known` names."""
    visited: set[Node] = set()
    pending = list(nodes)
    while pending:
        if (node := pending.pop()) not in visited:
            visited.add(node)
            pending += () if node.name in known else node.all_input_nodes
    return sorted(visited)


def outputs_of(graph: Graph) -> list[Node]:
    results: Any = graph.output_node().args[0]
    return list(results)


def evaluate(wanted: Sequence[Node], placeholders: Mapping[str, torch.Tensor]) -> list[torch.Tensor]:
    return Evaluator(wanted)(placeholders)


@dataclass(frozen=True)
class _Step:
    node: Node
    has_formulas: bool
    shape: Shape | None
    last_reads: list[Node]


class Evaluator:
    """Computes the wanted nodes, and frees every other value after its last use. The body of a loop reuses one."""

    def __init__(self, wanted: Sequence[Node], known: Container[str] = ()) -> None:
        """Each call gives the values of the `known` nodes along with the placeholders, so they are not computed."""
        self._wanted, self._known, order = wanted, known, ancestors(wanted, known)
        self._graph = None if all(node.meta.get("constant") for node in wanted) else wanted[0].graph
        computed = (node for node in order if node.name not in known)
        last_user = {source: node for node in computed for source in node.all_input_nodes if source not in wanted}
        self._steps = [
            _Step(
                node,
                bool(formulas_in((node.target, node.args, node.kwargs))),
                shape(node) if is_tensor(node) else None,
                [source for source in node.all_input_nodes if last_user.get(source) is node],
            )
            for node in order
        ]

    @torch.no_grad()
    def __call__(
        self,
        placeholders: Mapping[str, torch.Tensor],
        precision: torch.dtype | None = None,
        call: Caller = lambda op, args, kwargs: op(*args, **kwargs),
    ) -> list[torch.Tensor]:
        """With a `precision`, all floating-point arithmetic is done in that type.

        Weights are converted as each op needs them, so that a float64 run never holds a second copy of the model.
        """
        dimensions = dimensions_in(self._graph, placeholders) if self._graph else {}
        shape_at = functools.cache(functools.partial(at, dimensions))
        values: dict[Node, Any] = {}
        for step in self._steps:
            node = step.node
            if callable(node.target) and node.name not in self._known:
                parts: Any = node.target, node.args, node.kwargs
                op, *given = at(dimensions, parts) if step.has_formulas else parts
                args, kwargs = map_arg(given, values.__getitem__)
                if precision:
                    args, kwargs = map_aggregate((args, kwargs), functools.partial(_converted, precision=precision))
                values[node] = call(op, args, kwargs)
                # Some ops, such as `squeeze`, treat a size of 1 specially, and the compiled program will not.
                if dimensions and step.shape is not None and values[node].shape != shape_at(step.shape):
                    raise RuntimeError(f"at these sizes, {describe(node)} is not what was traced")
            else:
                values[node] = placeholders[node.name]
            for source in step.last_reads:
                del values[source]
        return [values[node] for node in self._wanted]


def _converted(argument: Any, precision: torch.dtype) -> Any:
    if isinstance(argument, torch.Tensor) and argument.is_floating_point():
        return argument.to(precision)
    if isinstance(argument, torch.dtype) and argument.is_floating_point:
        return precision
    if isinstance(argument, float) and torch.finfo(precision).max < abs(argument) < float("inf"):
        return torch.finfo(precision).max * (1 if argument > 0 else -1)  # Masks use the lowest float.
    return argument


def dimensions_in(graph: Graph, placeholders: Mapping[str, torch.Tensor | Array]) -> dict[str, int]:
    """Returns each dynamic dimension's value, keyed by the graph's name for it and not by the signature's."""
    given = [node for node in graph.find_nodes(op="placeholder") if node.name in placeholders]
    declared: Any = {node.name: substituted(shape(node), repr) for node in given}
    return Sizes().bind(declared, [placeholders[node.name].shape for node in given])
