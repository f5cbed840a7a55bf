"""Defines channels-last convolution as an implicit GEMM, whose rows are read in place from the image."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch.fx import Node

from runner.graph.edit import emit, reshape
from runner.graph.nodes import Shape, aten, shape
from runner.graph.ops import panels
from runner.graph.ops.epilogue import EpilogueOp
from runner.graph.ops.panels import Packing
from runner.graph.ops.window import CHANNELS_FIRST, Window, channels_last
from runner.graph.sizes import Size, fixed


@dataclass(frozen=True)
class Convolution(EpilogueOp):
    """Convolves by a packed weight whose K axis is ordered as [tap][channel]. On the CPU, the window has no padding."""

    window: Window
    channels: int
    filters: int
    groups: int = 1
    packing: Packing = Packing()

    @property
    def shape(self) -> Shape:
        return self.window.batch, *self.window.result, self.filters

    @property
    def flops(self) -> Size:
        return 2 * self.size * self.window.taps * self.channels // self.groups

    def reference(self, *operands: torch.Tensor) -> torch.Tensor:
        x, packed, *extra = operands
        weight = panels.unpack(packed, self.filters // self.groups, self.packing.depth).to(x.dtype)
        weight = weight.reshape(self.filters, *self.window.size, -1).permute(CHANNELS_FIRST)
        return self.epilogue.reference(self.window.convolve(x, weight, self.groups), extra)


def convolve(x: Node, weight: Node, window: Window, packing: Packing, *, pads_first: bool) -> Node:
    """Emits the convolution of a channels-last image with a weight in PyTorch's layout."""
    channels, (filters, group_channels, *_) = fixed(shape(x)[-1]), map(fixed, shape(weight))
    groups = channels // group_channels
    # Tensor cores are fed by asynchronous copies of several channels at once, which a pixel of 3 would misalign.
    if groups == 1 and (extra := -channels % (4 if packing.width == 1 else packing.depth)):
        x = emit(aten.constant_pad_nd.default, x, [0, extra], 0.0)
        weight = emit(aten.constant_pad_nd.default, weight, [0, 0, 0, 0, 0, extra], 0.0)
        channels = group_channels = channels + extra
    if pads_first and any(window.padding):
        # Padding the image once keeps every bounds check out of the inner loop.
        vertical, horizontal = window.padding
        x = emit(aten.constant_pad_nd.default, x, [0, 0, horizontal, horizontal, vertical, vertical], 0.0)
        window = replace(window, image=(shape(x)[1], shape(x)[2]), padding=(0, 0))
    packing = packing.for_runs_of(group_channels)
    matrices = reshape(channels_last(weight), (groups, filters // groups, window.taps * group_channels))
    return emit(Convolution(window, channels, filters, groups, packing), x, emit(panels.pack, matrices, packing))
