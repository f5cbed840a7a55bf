"""Marks a graph's quantized layers with fake-quantize nodes. Running the marked graph in PyTorch simulates them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch.fx import Graph, Node

from runner.core.interface.arrays import Array
from runner.graph import edit
from runner.graph.edit import emit
from runner.graph.evaluate import ancestors, evaluate
from runner.graph.nodes import aten, operand, shape, value
from runner.graph.ops import float8, int16, integer, linear
from runner.graph.ops.codes import fake_quantize, qparams_for_range
from runner.graph.passes import convolutions, precision, views
from runner.graph.passes.decompose import Decomposed
from runner.graph.passes.integer_layers import is_depthwise, layers_of, qparam_axes
from runner.graph.quantization import between_layers
from runner.graph.sizes import fixed

# A photograph's channels have similar weights, so limiting their sums would cost a whole bit, and save little time.
_FEWEST_LIMITED_CHANNELS = 8


@dataclass(frozen=True)
class Scheme:
    """Holds what is fixed at build time, keyed by `name_of(layer)`. Inputs without qparams get them at run time."""

    input_qparams: Mapping[str, torch.Tensor] = field(default_factory=dict)
    """Each tensor holds the scale and the zero point of a layer's input."""
    weight_scales: Mapping[str, torch.Tensor] = field(default_factory=dict)
    """Each tensor holds the scales of a layer's weight, one for each output channel."""
    float_layers: frozenset[str] = frozenset()


def prepared(source: Decomposed) -> Decomposed:
    """Returns a copy of the graph in float32, in which each layer is one op."""
    graph = edit.copy(source.graph)
    precision.widen(graph)
    views.canonicalize(graph)
    linear.recognize(graph)
    views.simplify(graph)
    return Decomposed(graph, source.weights)


def name_of(layer: Node) -> str:
    """Names a layer after its weights, which keep their names in any subgraph."""
    return " ".join(node.name for node in ancestors([operand(layer, 1)]) if not callable(node.target))


def calibrated(source: Decomposed, batches: Iterable[Sequence[Array]]) -> dict[str, torch.Tensor]:
    """Returns qparams that cover each layer's inputs in these calls. A layer that sees NaN or an infinity gets none."""
    source = prepared(source)
    if not (layers := layers_of(source.graph)):
        return {}
    with source.graph.inserting_before(source.graph.output_node()):
        probes = [emit(_extremes, operand(layer)) for layer in layers]
    seen: dict[str, list[torch.Tensor]] = {name_of(layer): [] for layer in layers}
    for inputs in batches:
        for layer, extremes in zip(layers, evaluate(probes, source.bind(inputs)), strict=True):
            seen[name_of(layer)].append(extremes)
    by_layer = {name: torch.stack(qparams_for_range(*_extremes(torch.cat(own)))) for name, own in seen.items()}
    return {name: qparams for name, qparams in by_layer.items() if qparams.isfinite().all()}


def marked(source: Decomposed, scheme: Scheme, *, limits_pairs: bool = False) -> Decomposed:
    graph, weights = prepared(source).graph, dict(source.weights)
    # Layers with the same input and the same qparams share one fake-quantize node, and so can still be merged.
    shared: dict[tuple[Node, str], Node] = {}

    def as_weight(tensor: torch.Tensor, beside: Node) -> Node:
        with graph.inserting_before(next(iter(graph.nodes))):
            node = graph.placeholder(f"quantization{len(weights)}")
        node.meta.update(val=value(beside).new_empty(tensor.shape), constant=True)
        weights[node.name] = tensor
        return node

    def rounded(x: Node, axes: list[int], qparams: torch.Tensor | None) -> Node:
        if qparams is None:
            return emit(fake_quantize, x, axes)
        if (key := (x, str(qparams.tolist()))) not in shared:
            shared[key] = as_weight(qparams, x)
        return emit(fake_quantize, x, axes, shared[key])

    def mark(layer: Node) -> None:
        x, weight, name = operand(layer, 0), operand(layer, 1), name_of(layer)
        qparams = scheme.input_qparams.get(name)
        # Zero has a code of its own, so padding can wait until after the rounding, where the kernels do it.
        sides = layer.target is aten.convolution.default and convolutions.zero_padding(x)
        x = operand(x) if sides else x
        if is_depthwise(layer) and (qparams is None or x not in convolved):
            return  # It does too little arithmetic to pay for a dispatch that quantizes its input.
        x = rounded(x, qparam_axes(layer, is_by_image=bool(sides) or qparams is not None), qparams)
        layer.update_arg(0, emit(aten.constant_pad_nd.default, x, sides) if sides else x)
        if not is_depthwise(layer):
            given_scales = scheme.weight_scales.get(name)
            is_limited = limits_pairs and fixed(shape(weight)[1]) >= _FEWEST_LIMITED_CHANNELS
            choose = integer.limited_scales if is_limited else integer.weight_scales
            scales = emit(choose, weight) if given_scales is None else as_weight(given_scales, x)
            layer.update_arg(1, emit(integer.fake_quantize_weight, weight, scales))

    layers = [layer for layer in layers_of(graph) if name_of(layer) not in scheme.float_layers]
    convolved = between_layers.results_of_convolutions(graph, layers)
    for layer in layers:
        edit.replace(layer, mark)
    views.simplify(graph)
    between_layers.round_residuals_and_pools(graph, convolved)
    return Decomposed(graph, weights)


def _linear_layers_of(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.target is aten.linear.default and linear.is_supported(node)]


def float8_layers_of(graph: Graph) -> list[Node]:
    return [node for node in _linear_layers_of(graph) if fixed(shape(operand(node, 1))[1]) % float8.K_MULTIPLE == 0]


def marked_for_float8(source: Decomposed) -> Decomposed:
    return _marked_by_rows(source, float8_layers_of, float8.fake_quantize)


def int16_layers_of(graph: Graph) -> list[Node]:
    return _linear_layers_of(graph)


def marked_for_int16(source: Decomposed) -> Decomposed:
    return _marked_by_rows(source, int16_layers_of, int16.fake_quantize)


def _marked_by_rows(
    source: Decomposed, layers_in: Callable[[Graph], list[Node]], rounding: Callable[[torch.Tensor], torch.Tensor]
) -> Decomposed:
    def mark(layer: Node) -> None:
        for position in (0, 1):
            layer.update_arg(position, emit(rounding, operand(layer, position)))

    for layer in layers_in(graph := prepared(source).graph):
        edit.replace(layer, mark)
    views.simplify(graph)
    return Decomposed(graph, source.weights)


def _extremes(x: torch.Tensor) -> torch.Tensor:
    return torch.stack([x.min(), x.max()])
