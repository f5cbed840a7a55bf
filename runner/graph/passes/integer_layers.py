"""Says which layers have integer kernels, and how their inputs share a scale."""

from __future__ import annotations

import math

from torch.fx import Graph, Node

from runner.graph.nodes import arguments, aten, operand, shape
from runner.graph.ops import depthwise, integer, linear
from runner.graph.ops.codes import CODES_PER_WORD
from runner.graph.passes import convolutions
from runner.graph.sizes import fixed


def layers_of(graph: Graph) -> list[Node]:
    """Returns the layers that have int8 kernels."""

    def is_layer(node: Node) -> bool:
        if node.target is aten.linear.default:
            return linear.is_supported(node)
        if not convolutions.is_supported(node):
            return False
        # A group's channels must begin on a word, in the input and in the result.
        groups, (filters, channels, *_) = arguments(node)["groups"], shape(operand(node, 1))
        return groups == 1 or is_depthwise(node) or channels % CODES_PER_WORD == filters // groups % CODES_PER_WORD == 0

    layers = filter(is_layer, graph.nodes)
    return [node for node in layers if math.prod(map(fixed, shape(operand(node, 1))[1:])) <= integer.MAX_K]


def is_depthwise(layer: Node) -> bool:
    return layer.target is aten.convolution.default and depthwise.applies(shape(operand(layer))[1], operand(layer, 1))


def qparam_axes(layer: Node, *, is_by_image: bool) -> list[int]:
    """Returns the axes that share qparams: a row, or an image. Without `is_by_image`, a 1x1 convolution has a pixel."""
    rank = len(shape(operand(layer)))
    if layer.target is aten.linear.default:
        return [rank - 1]
    is_by_pixel = convolutions.is_pointwise(layer) and {*arguments(layer)["stride"]} == {1}
    return [1] if is_by_pixel and not is_by_image else list(range(1, rank))
