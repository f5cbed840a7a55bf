"""The geometry that convolution and pooling share, and their channels-last layout."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch.fx import Node

from runner.graph.edit import permute
from runner.graph.sizes import Size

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

    def convolve(self, x: torch.Tensor, weight: torch.Tensor, groups: int) -> torch.Tensor:
        """PyTorch's convolution, from and to channels-last images."""
        result = torch.conv2d(x.permute(CHANNELS_FIRST), weight, None, self.stride, self.padding, self.dilation, groups)
        return result.permute(CHANNELS_LAST)


def channels_last(node: Node) -> Node:
    return permute(node, CHANNELS_LAST)


def channels_first(node: Node) -> Node:
    """Back to PyTorch's layout. `rewrite.layout` moves this down the graph until it meets its inverse."""
    return permute(node, CHANNELS_FIRST)
