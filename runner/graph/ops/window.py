"""The geometry that convolution and pooling share, and their channels-last layout."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch.fx import Node

from runner.graph.edit import permute
from runner.graph.sizes import Size, fixed

T = TypeVar("T")
Pair = tuple[int, int]

CHANNELS_LAST = (0, 2, 3, 1)
CHANNELS_FIRST = (0, 3, 1, 2)


def pair(values: Sequence[T]) -> tuple[T, T]:
    """ATen lets one number stand for both axes."""
    return values[0], values[-1]


@dataclass(frozen=True)
class Window:
    """A window that slides over `batch` images. Each pair is (vertical, horizontal)."""

    batch: Size
    image: tuple[Size, Size]
    result: tuple[Size, Size]
    size: Pair
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    """Before the image. What comes after it follows from the result's size."""
    dilation: Pair = (1, 1)

    @property
    def pixels(self) -> Size:
        """How many result pixels there are in all."""
        return self.batch * self.result[0] * self.result[1]

    @property
    def taps(self) -> int:
        return self.size[0] * self.size[1]

    @property
    def is_pointwise(self) -> bool:
        return (self.size, self.stride, self.padding) == ((1, 1), (1, 1), (0, 0))

    def overhang(self, axis: int) -> Size:
        """How far the last window reaches past the image. It is negative if that leaves some of it unread."""
        reach = (self.result[axis] - 1) * self.stride[axis] + (self.size[axis] - 1) * self.dilation[axis] + 1
        return reach - self.padding[axis] - self.image[axis]

    def convolve(self, x: torch.Tensor, weight: torch.Tensor, groups: int) -> torch.Tensor:
        """PyTorch's convolution, from and to channels-last images."""
        (top, bottom), (left, right) = ((self.padding[axis], fixed(self.overhang(axis))) for axis in (0, 1))
        padded = torch.constant_pad_nd(x.permute(CHANNELS_FIRST), (left, right, top, bottom))
        result = torch.conv2d(padded, weight, None, self.stride, 0, self.dilation, groups)
        return result.permute(CHANNELS_LAST)


def channels_last(node: Node) -> Node:
    return permute(node, CHANNELS_LAST)


def channels_first(node: Node) -> Node:
    """Back to PyTorch's layout. `graph.passes.layout` moves this down the graph until it meets its inverse."""
    return permute(node, CHANNELS_FIRST)
