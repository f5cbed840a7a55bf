"""Defines channels-last max pooling, which lets a network keep that layout from end to end."""

from __future__ import annotations

import operator
from dataclasses import dataclass

import torch
from torch.fx import Graph, Node
from torch.nn import functional

from runner.graph.edit import apply, emit
from runner.graph.nodes import Shape, arguments, aten, is_constant, is_float32, operand, shape, sole_user
from runner.graph.ops.fused import FusedOp
from runner.graph.ops.window import CHANNELS_FIRST, CHANNELS_LAST, Window, channels_first, channels_last, pair
from runner.graph.sizes import Size, fixed, formulas_in


@dataclass(frozen=True)
class MaxPool(FusedOp):
    """Takes the maximum of each window. One may hang over the image's far edges, as with PyTorch's `ceil_mode`."""

    window: Window
    channels: int

    @property
    def shape(self) -> Shape:
        return self.window.batch, *self.window.result, self.channels

    @property
    def flops(self) -> Size:
        return self.size * self.window.taps

    def reference(self, *operands: torch.Tensor) -> torch.Tensor:
        w, x = self.window, operands[0].permute(CHANNELS_FIRST)
        pooled = functional.max_pool2d(x, w.size, w.stride, w.padding, w.dilation, ceil_mode=True)
        return pooled[:, :, : fixed(w.result[0]), : fixed(w.result[1])].permute(CHANNELS_LAST)


def fuse(graph: Graph) -> None:
    apply(graph, {operator.getitem}, _fuse)


def _fuse(node: Node) -> Node | None:
    pool = operand(node)
    if pool.target is not aten.max_pool2d_with_indices.default or node.args[1] != 0 or not sole_user(pool):
        return None
    x, size, stride, padding, dilation, _ = arguments(pool).values()
    if not is_float32(x) or is_constant(x) or len(shape(x)) != 4 or formulas_in((shape(x)[1], pool.args[1:])):
        return None
    batch, channels, *image = shape(x)
    window = Window(batch, pair(image), pair(shape(node)[2:]), *map(pair, (size, stride or size, padding, dilation)))
    return channels_first(emit(MaxPool(window, fixed(channels)), channels_last(x)))
