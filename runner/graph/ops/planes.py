"""Defines the op that prepares a photograph for its first convolution: it interleaves the channels, and pads them."""

from __future__ import annotations

from dataclasses import dataclass
from operator import add

import torch
from torch.fx import Graph, Node

from runner.graph.edit import emit, prune, replace
from runner.graph.nodes import Shape, arguments, aten, is_constant, is_float32, operand, shape
from runner.graph.ops.convolution import Convolution
from runner.graph.ops.fused import FusedOp
from runner.graph.ops.window import CHANNELS_LAST
from runner.graph.sizes import Size, fixed, formulas_in

MAX_CHANNELS = 4


@dataclass(frozen=True)
class InterleavePlanes(FusedOp):
    """Copies channels-first images into channels-last ones of `result`, at the offset `corner`. The rest is zero."""

    source: Shape
    result: Shape
    corner: tuple[Size, Size]

    @property
    def shape(self) -> Shape:
        return self.result

    @property
    def flops(self) -> Size:
        return 0

    def reference(self, *operands: torch.Tensor) -> torch.Tensor:
        x, (top, left) = operands[0].permute(CHANNELS_LAST), map(fixed, self.corner)
        result = x.new_zeros([*map(fixed, self.result)])
        result[:, top : top + x.shape[1], left : left + x.shape[2], : x.shape[3]] = x
        return result


def fuse(graph: Graph) -> None:
    for node in [node for node in graph.nodes if isinstance(node.target, Convolution)]:
        replace(node, _read_planes)
    prune(graph)


def _read_planes(convolution: Node) -> None:
    x, corner, order = operand(convolution), [0] * 4, (0, 1, 2, 3)
    result = shape(x)
    if not isinstance(result[3], int) or result[3] > MAX_CHANNELS:
        return
    while True:  # `order` says which axis of x each axis of the result is.
        if x.target is aten.permute.default:
            order = tuple(arguments(x)["dims"][axis] % 4 for axis in order)
        elif before := _zeros_before(x):
            corner = [*map(add, corner, (before[axis] for axis in order))]
        else:
            break
        x = operand(x)
    if order == CHANNELS_LAST and (corner[0], corner[3], shape(x)[0]) == (0, 0, result[0]):
        convolution.update_arg(0, emit(InterleavePlanes(shape(x), result, (corner[1], corner[2])), x))


def _zeros_before(node: Node) -> list[int] | None:
    """Returns how many zeros the node puts before each axis, or None if it does anything but add zeros."""
    if node.target is not aten.constant_pad_nd.default or is_constant(node) or not is_float32(node):
        return None
    _, sides, fill = arguments(node).values()
    return None if fill != 0 or formulas_in(sides) or min(sides) < 0 else [*sides[::2], 0, 0, 0][:4][::-1]
