"""Marks a graph's quantized layers with fake-quantize nodes. Running the marked graph in PyTorch simulates them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import torch
from torch.fx import Graph, Node

from runner.core.interface.arrays import Array
from runner.graph import edit
from runner.graph.edit import emit, reshape
from runner.graph.evaluate import ancestors, evaluate
from runner.graph.nodes import arguments, aten, operand, shape, value
from runner.graph.ops import float8, hadamard, int16, integer, linear, panels
from runner.graph.ops.codes import fake_quantize, qparams_for_range, smoothed
from runner.graph.passes import convolutions, precision, views
from runner.graph.passes.decompose import Decomposed
from runner.graph.passes.integer_layers import is_depthwise, layers_of, qparam_axes
from runner.graph.quantization import between_layers, compensation
from runner.graph.sizes import fixed

DataType: TypeAlias = Literal["INT4", "INT8", "INT16", "BFLOAT16", "FLOAT32"]
"""These are the precisions of a layer, as a quantization file spells them."""

# A photograph's channels have similar weights, so limiting their sums would cost a whole bit, and save little time.
_FEWEST_LIMITED_CHANNELS = 8


@dataclass(frozen=True)
class LayerScheme:
    """Holds what is fixed at build time for one layer. All but the data type applies only to int8."""

    data_type: DataType = "INT8"
    input_qparams: torch.Tensor | None = None
    """This holds the scale and the zero point of the layer's input. Without it, they are found in each call."""
    weight_scales: torch.Tensor | None = None
    """This holds a scale for each output channel."""
    input_factors: torch.Tensor | None = None
    """Each input channel is multiplied by its factor before it is rounded, and its weights are divided by that."""
    input_means: torch.Tensor | None = None
    """A linear layer subtracts these from its input's channels first, and adds their product to its bias."""
    input_components: torch.Tensor | None = None
    """The weights are rounded to suit an input with these principal components. See `compensation`."""
    bias_correction: torch.Tensor | None = None
    rotates: bool = False
    """If this is set, each block of a linear layer's input is rotated last, and so is each block of its weight."""

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [item for item in vars(self).values() if isinstance(item, torch.Tensor)]


Scheme: TypeAlias = Mapping[str, LayerScheme]
"""A scheme is keyed by `name_of(layer)`. A layer that it leaves out has the default `LayerScheme`."""


def prepared(source: Decomposed) -> Decomposed:
    """Returns a copy of the graph in float32, in which each layer is one op."""
    graph = edit.copy(source.graph)
    if not source.is_prepared:
        precision.widen(graph)
        views.canonicalize(graph)
        linear.recognize(graph)
        views.simplify(graph)
    return Decomposed(graph, source.weights, is_prepared=True)


def name_of(layer: Node) -> str:
    """Names a layer after its weights, which keep their names in any subgraph."""
    return " ".join(node.name for node in ancestors([operand(layer, 1)]) if not callable(node.target))


def data_types_of(layer: Node) -> tuple[DataType, ...]:
    """Returns the precisions that have kernels for the layer."""
    if layer.target is aten.linear.default:
        return "INT4", "INT8", "INT16", "BFLOAT16", "FLOAT32"
    if _has_int16_kernel(layer):
        return "INT8", "INT16", "BFLOAT16", "FLOAT32"
    return ("INT8", "FLOAT32") if is_depthwise(layer) else ("INT8", "BFLOAT16", "FLOAT32")


def can_rotate(layer: Node) -> bool:
    return layer.target is aten.linear.default and fixed(shape(operand(layer, 1))[1]) % hadamard.BLOCK == 0


def unpadded_input(layer: Node) -> tuple[Node, list[int] | None]:
    """Returns a layer's input before any explicit padding with zeros, and the sides of that padding."""
    x = operand(layer)
    sides = convolutions.zero_padding(x) if layer.target is aten.convolution.default else None
    return operand(x) if sides else x, sides


def scales_for(channels: int, *, limits_pairs: bool) -> Callable[[torch.Tensor], torch.Tensor]:
    """Returns the function that gives the scales of an int8 weight with this many input channels."""
    return integer.limited_scales if limits_pairs and channels >= _FEWEST_LIMITED_CHANNELS else integer.weight_scales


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


def marked(
    source: Decomposed, scheme: Scheme, *, limits_pairs: bool = False, simulates: bool = False, among_int8: bool = False
) -> Decomposed:
    """Marks every layer but those in int4, which `BlockScheme` does.

    The kernels round a bfloat16 layer's operands by themselves, so those get fake-quantize nodes only with `simulates`.
    With `among_int8`, values between convolutions are rounded as they would be if every convolution were in int8.
    """
    graph = prepared(source).graph
    marker, chosen = _Marker(graph, dict(source.weights), limits_pairs), dict[Node, LayerScheme]()
    for layer in layers_of(graph):
        chosen[layer] = scheme.get(name_of(layer), LayerScheme())
    in_int8 = [layer for layer, own in chosen.items() if among_int8 or own.data_type == "INT8"]
    convolved = between_layers.results_of_convolutions(graph, in_int8)

    def mark(layer: Node) -> Node | None:
        own = chosen[layer]
        if own.data_type == "INT8":
            # A depthwise layer does too little arithmetic to pay for a dispatch that quantizes its input.
            if not is_depthwise(layer) or (own.input_qparams is not None and unpadded_input(layer)[0] in convolved):
                marker.mark_int8(layer, own)
        elif own.data_type == "INT16":
            return _rounded_by_rows(layer, int16.fake_quantize)
        elif own.data_type == "BFLOAT16" and simulates:
            _round_operands(layer, panels.fake_bfloat16)
        elif own.data_type == "BFLOAT16":
            layer.update_arg(1, emit(panels.for_bfloat16, operand(layer, 1)))
        return None

    for layer in chosen:
        edit.replace(layer, mark)
    views.simplify(graph)
    between_layers.scale_before_pools(marker.scalings, convolved)
    between_layers.round_residuals_and_pools(graph, convolved)
    return Decomposed(graph, marker.weights, is_prepared=True)


class _Marker:
    """Marks int8 layers, and adds the tensors of their schemes to the weights."""

    def __init__(self, graph: Graph, weights: dict[str, torch.Tensor], limits_pairs: bool) -> None:
        self.weights, self._graph, self._limits_pairs = weights, graph, limits_pairs
        self.scalings: list[Node] = []
        """These nodes multiply a convolution's input by its factors."""
        self._shared: dict[tuple[Node, bytes], Node] = {}

    def mark_int8(self, layer: Node, own: LayerScheme) -> None:
        # Zero has a code of its own, so padding can wait until after the rounding, where the kernels do it.
        x, sides = unpadded_input(layer)
        axes = qparam_axes(layer, is_by_image=bool(sides) or own.input_qparams is not None)
        qparams = [] if own.input_qparams is None else [self._as_weight(own.input_qparams, x)]
        if own.input_factors is not None or own.input_means is not None or own.rotates:
            x = self._smoothed(layer, x, own)
        x = emit(fake_quantize, x, axes, *qparams)
        layer.update_arg(0, emit(aten.constant_pad_nd.default, x, sides) if sides else x)
        if own.bias_correction is not None:
            _add_to_bias(layer, self._as_weight(own.bias_correction, layer))
        if not is_depthwise(layer):
            weight = operand(layer, 1)
            choose = scales_for(fixed(shape(weight)[1]), limits_pairs=self._limits_pairs)
            scales = emit(choose, weight) if own.weight_scales is None else self._as_weight(own.weight_scales, layer)
            if own.input_components is not None:
                weight = emit(compensation.shifted, weight, scales, self._as_weight(own.input_components, x))
            layer.update_arg(1, emit(integer.fake_quantize_weight, weight, scales))

    def _smoothed(self, layer: Node, x: Node, own: LayerScheme) -> Node:
        """Returns the layer's input with its means and its factors applied, and changes the weights to suit."""
        weight = operand(layer, 1)
        channels, taps = fixed(shape(weight)[1]), [1] * (len(shape(weight)) - 2)
        factors = self._as_weight(torch.ones(channels) if own.input_factors is None else own.input_factors, x)
        layer.update_arg(1, emit(aten.div.Tensor, weight, reshape(factors, (channels, *taps))))
        if layer.target is aten.convolution.default:  # The multiplication joins the epilogue of the layer before.
            self.scalings.append(scaled := emit(aten.mul.Tensor, x, reshape(factors, (channels, *taps))))
            return scaled
        means = self._as_weight(torch.zeros(channels) if own.input_means is None else own.input_means, x)
        _add_to_bias(layer, emit(aten.mv.default, weight, means))
        if own.rotates:
            layer.update_arg(1, emit(hadamard.rotated, operand(layer, 1)))
        return emit(smoothed, x, factors, emit(aten.neg.default, emit(aten.mul.Tensor, means, factors)), own.rotates)

    def _as_weight(self, tensor: torch.Tensor, beside: Node) -> Node:
        """Layers that have the same input and equal numbers for it get the same nodes, and so can still be merged."""
        if (key := (beside, tensor.numpy().tobytes())) not in self._shared:
            with self._graph.inserting_before(next(iter(self._graph.nodes))):
                self._shared[key] = node = self._graph.placeholder(f"quantization{len(self.weights)}")
            node.meta.update(val=value(beside).new_empty(tensor.shape), constant=True)
            self.weights[node.name] = tensor
        return self._shared[key]


def _add_to_bias(layer: Node, addend: Node) -> None:
    x, weight, bias, *geometry = arguments(layer).values()
    layer.args, layer.kwargs = (x, weight, emit(aten.add.Tensor, bias, addend) if bias else addend, *geometry), {}


def linear_layers_of(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.target is aten.linear.default and linear.is_supported(node)]


def int16_layers_of(graph: Graph) -> list[Node]:
    return [*linear_layers_of(graph), *(node for node in graph.nodes if _has_int16_kernel(node))]


def _has_int16_kernel(node: Node) -> bool:
    is_dense = convolutions.is_supported(node) and arguments(node)["groups"] == 1 and not is_depthwise(node)
    return is_dense and convolutions.is_pointwise(node)


def float8_layers_of(graph: Graph) -> list[Node]:
    return [node for node in linear_layers_of(graph) if fixed(shape(operand(node, 1))[1]) % float8.K_MULTIPLE == 0]


def marked_by_rows(
    source: Decomposed, layers_in: Callable[[Graph], list[Node]], rounding: Callable[[torch.Tensor], torch.Tensor]
) -> Decomposed:
    """Marks layers whose operands have a scale for each row, as they do in int16 and in float8."""
    for layer in layers_in(graph := prepared(source).graph):
        edit.replace(layer, lambda node: _rounded_by_rows(node, rounding))
    views.simplify(graph)
    return Decomposed(graph, source.weights)


def _rounded_by_rows(layer: Node, rounding: Callable[[torch.Tensor], torch.Tensor]) -> Node | None:
    if layer.target is aten.linear.default:
        _round_operands(layer, rounding)
        return None
    return convolutions.as_linear(
        layer, lambda x, weight, bias: emit(aten.linear.default, emit(rounding, x), emit(rounding, weight), bias)
    )


def _round_operands(layer: Node, rounding: Callable[[torch.Tensor], torch.Tensor]) -> None:
    for position in (0, 1):
        layer.update_arg(position, emit(rounding, operand(layer, position)))


def _extremes(x: torch.Tensor) -> torch.Tensor:
    return torch.stack([x.min(), x.max()])
