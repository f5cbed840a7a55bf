"""Defines convolution with one filter for each channel, which has too little arithmetic to be a GEMM."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch.fx import Node

from runner.graph.edit import emit, permute, reshape
from runner.graph.nodes import Shape, shape
from runner.graph.ops.epilogue import EpilogueOp
from runner.graph.ops.window import Window
from runner.graph.sizes import Size, fixed


@dataclass(frozen=True)
class Depthwise(EpilogueOp):
    """Convolves a channels-last image with a weight that is laid out as [tap][channel]."""

    window: Window
    channels: int

    @property
    def shape(self) -> Shape:
        return self.window.batch, *self.window.result, self.channels

    @property
    def flops(self) -> Size:
        return 2 * self.size * self.window.taps

    def reference(self, *operands: torch.Tensor) -> torch.Tensor:
        x, taps, *extra = operands
        weight = taps.T.reshape(self.channels, 1, *self.window.size)
        return self.epilogue.reference(self.window.convolve(x, weight, self.channels), extra)


def applies(channels: Size, weight: Node) -> bool:
    return shape(weight)[:2] == (channels, 1)


def convolve(x: Node, weight: Node, window: Window) -> Node:
    return emit(Depthwise(window, fixed(shape(x)[-1])), x, taps_of(weight))


def taps_of(weight: Node) -> Node:
    channels, _, height, width = shape(weight)
    return permute(reshape(weight, (channels, height * width)), (1, 0))
