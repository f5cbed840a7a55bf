"""Gives the layers of a model that came quantized our integer kernels, with the model's own scales.

The front end marks each such activation and weight. Here a layer with two marked operands gets the fake-quantize nodes
that a build in int8 would give it, and the later passes treat it alike.
"""

from __future__ import annotations

from torch.fx import Graph, Node

from runner.graph import edit
from runner.graph.edit import emit, reshape
from runner.graph.nodes import arguments, aten, is_constant, numel, operand, shape
from runner.graph.ops import integer, markers
from runner.graph.ops.codes import fake_quantize
from runner.graph.passes import convolutions
from runner.graph.passes.integer_layers import is_depthwise, layers_of, qparam_axes
from runner.graph.passes.views import before_reshapes
from runner.graph.sizes import fixed


def is_marked(graph: Graph) -> bool:
    return bool(graph.find_nodes(op="call_function", target=markers.WEIGHT))


def use_integer_kernels(graph: Graph) -> None:
    rounded: dict[object, Node] = {}
    for layer in layers_of(graph) if is_marked(graph) else ():
        edit.replace(layer, lambda node: _in_integers(node, rounded))
    remove_markers(graph)


def remove_markers(graph: Graph) -> None:
    edit.apply(graph, {markers.ACTIVATION, markers.WEIGHT}, operand)


def _in_integers(layer: Node, rounded: dict[object, Node]) -> Node | None:
    x, weight, bias, *geometry = arguments(layer).values()
    sides = layer.target is aten.convolution.default and convolutions.zero_padding(x)
    x = operand(x) if sides else x
    marker, steps = before_reshapes(x), _steps_of(weight)
    if marker.target is not markers.ACTIVATION or not steps:
        return None
    scales, offsets = steps
    if offsets and not is_depthwise(layer) and arguments(layer).get("groups", 1) != 1:
        return None
    # Sibling layers get the same node, and so can still be merged.
    if (key := (marker, shape(x), *(axes := qparam_axes(layer, is_by_image=True)))) not in rounded:
        rounded[key] = emit(fake_quantize, reshape(operand(marker, 1), shape(x)), axes, operand(marker, 2))
    x = emit(aten.constant_pad_nd.default, rounded[key], sides) if sides else rounded[key]
    if is_depthwise(layer):
        return emit(layer.target, x, weight, bias, *geometry)  # type: ignore[arg-type]

    def product(weight: Node, scales: Node, bias: Node | None) -> Node:
        return emit(layer.target, x, emit(integer.with_scales, weight, scales), bias, *geometry)  # type: ignore[arg-type]

    if not offsets:
        return product(weight, scales, bias)
    # Every weight of a filter has the same offset. So the offset multiplies the sum of the inputs, which one filter of
    # ones computes for all the others.
    shifts, (_, *taps) = emit(aten.mul.Tensor, offsets, scales), shape(weight)
    ones = emit(aten.new_ones.default, scales, [1, *taps])
    sums = product(ones, emit(aten.new_ones.default, scales, [1]), None)
    codes = emit(aten.sub.Tensor, weight, reshape(shifts, (*shape(shifts), *[1] * len(taps))))
    correction = emit(aten.mul.Tensor, sums, reshape(shifts, (*shape(shifts), *[1] * (len(taps) - 1))))
    return emit(aten.add.Tensor, product(codes, scales, bias), correction)


def _steps_of(weight: Node) -> tuple[Node, Node | None] | None:
    """Returns a scale and an offset for each filter, or None unless the weight is marked and they fit its filters."""
    filters, axis = fixed(shape(weight)[0]), 0
    while weight.target is aten.permute.default:
        weight, axis = operand(weight), arguments(weight)["dims"][axis] % len(shape(weight))
    if weight.target is not markers.WEIGHT or not is_constant(weight):
        return None
    _, scales, offsets, own_axis = arguments(weight).values()
    if axis != own_axis and any(numel(item) != 1 for item in (scales, offsets) if item):
        return None
    scales, offsets = (x and emit(aten.expand.default, reshape(x, [numel(x)]), [filters]) for x in (scales, offsets))
    return scales, offsets
