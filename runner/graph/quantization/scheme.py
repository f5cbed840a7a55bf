"""Marks the layers of a graph that round their operands. Run in PyTorch, the marked graph is the simulation."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch.fx import Graph, Node

from runner.core.interface.arrays import Array
from runner.graph import edit
from runner.graph.edit import emit
from runner.graph.evaluate import ancestors, evaluate
from runner.graph.nodes import arguments, aten, operand, shape, value
from runner.graph.ops import float8, integer, linear
from runner.graph.passes import convolutions, precision, views
from runner.graph.passes.decompose import Decomposed
from runner.graph.sizes import fixed


@dataclass(frozen=True)
class Scheme:
    """What is settled beforehand, by `name_of` each layer. An input with no grid here gets its own in every call."""

    grids: Mapping[str, torch.Tensor] = field(default_factory=dict)
    """The step and the zero of the layer's input."""
    steps: Mapping[str, torch.Tensor] = field(default_factory=dict)
    """Of the layer's weight, for each output channel."""
    in_float: frozenset[str] = frozenset()


def prepared(source: Decomposed) -> Decomposed:
    """A copy in float32, where each layer is one op."""
    graph = edit.copy(source.graph)
    precision.widen(graph)
    views.canonicalize(graph)
    linear.recognize(graph)
    views.simplify(graph)
    return Decomposed(graph, source.weights)


def layers_of(graph: Graph) -> list[Node]:
    """Those that there are integer kernels for. A grouped convolution has too little arithmetic to gain."""

    def is_layer(node: Node) -> bool:
        if node.target is aten.linear.default:
            return linear.is_supported(node)
        return convolutions.is_supported(node) and arguments(node)["groups"] == 1

    layers = filter(is_layer, graph.nodes)
    return [node for node in layers if math.prod(map(fixed, shape(operand(node, 1))[1:])) <= integer.DEEPEST]


def name_of(layer: Node) -> str:
    """By its weights, which keep their names in any excerpt of the graph."""
    return " ".join(node.name for node in ancestors([operand(layer, 1)]) if not callable(node.target))


def calibrated(source: Decomposed, batches: Iterable[Sequence[Array]]) -> dict[str, torch.Tensor]:
    """Grids that span all that each layer is given in these calls. One that is given NaN or an infinity has none."""
    source = prepared(source)
    if not (layers := layers_of(source.graph)):
        return {}
    with source.graph.inserting_before(source.graph.output_node()):
        probes = [emit(_extremes, operand(layer)) for layer in layers]
    seen: dict[str, list[torch.Tensor]] = {name_of(layer): [] for layer in layers}
    for inputs in batches:
        for layer, extremes in zip(layers, evaluate(probes, source.bind(inputs)), strict=True):
            seen[name_of(layer)].append(extremes)
    grids = {name: torch.stack(integer.grid_between(*_extremes(torch.cat(own)))) for name, own in seen.items()}
    return {name: grid for name, grid in grids.items() if grid.isfinite().all()}


def marked(source: Decomposed, scheme: Scheme) -> Decomposed:
    graph, weights = prepared(source).graph, dict(source.weights)
    # Layers that have one input and one grid share its rounding, and so can still be merged.
    shared: dict[tuple[Node, str], Node] = {}

    def as_weight(tensor: torch.Tensor, beside: Node) -> Node:
        with graph.inserting_before(next(iter(graph.nodes))):
            node = graph.placeholder(f"quantization{len(weights)}")
        node.meta.update(val=value(beside).new_empty(tensor.shape), constant=True)
        weights[node.name] = tensor
        return node

    def mark(layer: Node) -> None:
        x, weight, name = operand(layer, 0), operand(layer, 1), name_of(layer)
        if name in scheme.in_float:
            return
        if (grid := scheme.grids.get(name)) is not None and (key := (x, str(grid.tolist()))) not in shared:
            shared[key] = as_weight(grid, x)
        steps = as_weight(scheme.steps[name], x) if name in scheme.steps else emit(integer.steps_of, weight)
        layer.update_arg(0, emit(integer.rounded, x, _axes_of_a_grid(layer), *([] if grid is None else [shared[key]])))
        layer.update_arg(1, emit(integer.rounded_weight, weight, steps))

    for layer in layers_of(graph):
        edit.replace(layer, mark)
    views.simplify(graph)
    return Decomposed(graph, weights)


def float8_layers_of(graph: Graph) -> list[Node]:
    layers = (node for node in graph.nodes if node.target is aten.linear.default and linear.is_supported(node))
    return [node for node in layers if fixed(shape(operand(node, 1))[1]) % float8.GRANULE == 0]


def marked_for_float8(source: Decomposed) -> Decomposed:
    def mark(layer: Node) -> None:
        for position in (0, 1):
            layer.update_arg(position, emit(float8.rounded, operand(layer, position)))

    for layer in float8_layers_of(graph := prepared(source).graph):
        edit.replace(layer, mark)
    views.simplify(graph)
    return Decomposed(graph, source.weights)


def _axes_of_a_grid(layer: Node) -> list[int]:
    """A row or a pixel has its own where the layer takes it alone. Else an image has."""
    rank = len(shape(operand(layer)))
    if layer.target is aten.linear.default:
        return [rank - 1]
    named = arguments(layer)
    is_pointwise = {*shape(named["weight"])[2:], *named["stride"]} == {1} and not any(named["padding"])
    return [1] if is_pointwise else list(range(1, rank))


def _extremes(x: torch.Tensor) -> torch.Tensor:
    return torch.stack([x.min(), x.max()])
