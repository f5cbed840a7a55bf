"""Defines the geometry that convolution and pooling share, and their channels-last layout."""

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
    """Returns a value for each of two axes. ATen lets one value stand for both."""
    return values[0], values[-1]


@dataclass(frozen=True)
class Window:
    """Describes a window that slides over `batch` images. Each pair is (vertical, horizontal)."""

    batch: Size
    image: tuple[Size, Size]
    result: tuple[Size, Size]
    size: Pair
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    """This is the padding before the image. The padding after it follows from the result's size."""
    dilation: Pair = (1, 1)

    @property
    def input_pixels(self) -> Size:
        return self.batch * self.image[0] * self.image[1]

    @property
    def pixels(self) -> Size:
        """Returns the number of result pixels in the whole batch."""
        return self.batch * self.result[0] * self.result[1]

    @property
    def taps(self) -> int:
        return self.size[0] * self.size[1]

    @property
    def is_pointwise(self) -> bool:
        return (self.size, self.stride, self.padding) == ((1, 1), (1, 1), (0, 0))

    def overhang(self, axis: int) -> Size:
        """Returns how far the last window reaches past the image, which is negative if part of the image is unread."""
        reach = (self.result[axis] - 1) * self.stride[axis] + (self.size[axis] - 1) * self.dilation[axis] + 1
        return reach - self.padding[axis] - self.image[axis]

    def convolve(self, x: torch.Tensor, weight: torch.Tensor, groups: int) -> torch.Tensor:
        """Runs PyTorch's convolution on channels-last images, and returns channels-last images."""
        (top, bottom), (left, right) = ((self.padding[axis], fixed(self.overhang(axis))) for axis in (0, 1))
        padded = torch.constant_pad_nd(x.permute(CHANNELS_FIRST), (left, right, top, bottom))
        result = torch.conv2d(padded, weight, None, self.stride, 0, self.dilation, groups)
        return result.permute(CHANNELS_LAST)


def channels_last(node: Node) -> Node:
    return permute(node, CHANNELS_LAST)


def channels_first(node: Node) -> Node:
    """Permutes back to PyTorch's layout. `graph.passes.layout` moves this down the graph until it meets its inverse."""
    return permute(node, CHANNELS_FIRST)
