"""Defines Winograd's 3x3 convolution, which gets m*m results from (m+2)*(m+2) multiplications instead of 9*m*m.

It takes three dispatches. Each patch of the image is transformed; each of a patch's (m+2)*(m+2)
positions is multiplied by a matrix of its own, which is a grouped 1x1 convolution; and the products
are transformed into a block of results. The weights are transformed at build time.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node
from torch.nn import functional

from runner.graph.edit import emit
from runner.graph.nodes import Shape, shape
from runner.graph.ops import convolution
from runner.graph.ops.epilogue import EpilogueOp
from runner.graph.ops.fused import FusedOp
from runner.graph.ops.panels import Packing
from runner.graph.ops.window import Window
from runner.graph.sizes import Size, fixed, least, typical

Matrix = tuple[tuple[float, ...], ...]


@dataclass(frozen=True)
class Transforms:
    """In one dimension, `result @ ((weight @ g) * (image @ d))` correlates the patch d with the filter g."""

    image: Matrix
    weight: Matrix
    result: Matrix


# These interpolate (Toom-Cook) at 0, 1, -1 and infinity for blocks of 2, and also at 2 and -2 for blocks of 4.
TRANSFORMS = {
    2: Transforms(
        image=((1, 0, -1, 0), (0, 1, 1, 0), (0, -1, 1, 0), (0, 1, 0, -1)),
        weight=((1, 0, 0), (1 / 2, 1 / 2, 1 / 2), (1 / 2, -1 / 2, 1 / 2), (0, 0, 1)),
        result=((1, 1, 1, 0), (0, 1, -1, -1)),
    ),
    4: Transforms(
        image=(
            (4, 0, -5, 0, 1, 0),
            (0, -4, -4, 1, 1, 0),
            (0, 4, -4, -1, 1, 0),
            (0, -2, -1, 2, 1, 0),
            (0, 2, -1, -2, 1, 0),
            (0, 4, 0, -5, 0, 1),
        ),
        weight=(
            (1 / 4, 0, 0),
            (-1 / 6, -1 / 6, -1 / 6),
            (-1 / 6, 1 / 6, -1 / 6),
            (1 / 24, 1 / 12, 1 / 6),
            (1 / 24, -1 / 12, 1 / 6),
            (0, 0, 1),
        ),
        result=((1, 1, 1, 1, 1, 0), (0, 1, -1, 2, -2, 0), (0, 1, 1, 4, 4, 0), (0, 1, -1, 8, -8, 1)),
    ),
}

# Fetching one weight from memory, and transforming one value, each cost as much as this many multiply-adds.
_WEIGHT_COST = 14
_TRANSFORM_COST = 20


@dataclass(frozen=True)
class Tiling:
    """Splits a convolution's results into squares that are `block` pixels on a side.

    With dilation, a square's pixels lie as far apart as the taps do, and neighbouring squares interleave.
    """

    window: Window
    block: int

    @property
    def patch(self) -> int:
        return self.block + 2

    @property
    def grid(self) -> tuple[Size, Size]:
        sides = zip(self.window.result, self.window.dilation, strict=True)
        height, width = ((side + (self.block * step - 1)) // (self.block * step) * step for side, step in sides)
        return height, width

    @property
    def tiles(self) -> Size:
        return self.window.batch * self.grid[0] * self.grid[1]

    def position(self, axis: int, tile: Any, within: Any) -> Any:
        """Returns where a tile's pixel lies along an axis of the result, or of the image with its padding."""
        step = self.window.dilation[axis]
        return (tile // step * self.block + within) * step + tile % step

    def positions(self, axis: int, count: int) -> Any:
        return self.position(axis, torch.arange(fixed(self.grid[axis]))[:, None], torch.arange(count))


@dataclass(frozen=True)
class WinogradInput(FusedOp):
    """Transforms the patches of a channels-last image, and lays them out as [tile][position][channel]."""

    tiling: Tiling
    channels: int

    @property
    def shape(self) -> Shape:
        return self.tiling.window.batch, *self.tiling.grid, self.tiling.patch**2 * self.channels

    @property
    def flops(self) -> Size:
        return 4 * self.size * self.tiling.patch

    def reference(self, *operands: torch.Tensor) -> torch.Tensor:
        (x,), tiling = operands, self.tiling
        (top, left), (rows, columns) = tiling.window.padding, (tiling.positions(axis, tiling.patch) for axis in (0, 1))
        beyond = tiling.block * max(tiling.window.dilation)
        patches = functional.pad(x, (0, 0, left, left + beyond, top, top + beyond))[:, rows][:, :, :, columns]
        matrix = x.new_tensor(TRANSFORMS[tiling.block].image)
        return torch.einsum("ai,nyixjc,bj->nyxabc", matrix, patches, matrix)


@dataclass(frozen=True)
class WinogradOutput(EpilogueOp):
    """Transforms the GEMMs' results, laid out as [tile][position][filter], into a channels-last image."""

    tiling: Tiling
    filters: int

    @property
    def shape(self) -> Shape:
        return self.tiling.window.batch, *self.tiling.window.result, self.filters

    @property
    def flops(self) -> Size:
        tiling = self.tiling
        return 2 * tiling.tiles * self.filters * tiling.block * tiling.patch * (tiling.block + tiling.patch)

    def reference(self, *operands: torch.Tensor) -> torch.Tensor:
        products, *extra = operands
        matrix = products.new_tensor(TRANSFORMS[self.tiling.block].result)
        patches = products.unflatten(-1, (self.tiling.patch, self.tiling.patch, self.filters))
        image = torch.einsum("ai,nyxijc,bj->nyaxbc", matrix, patches, matrix).flatten(3, 4).flatten(1, 2)
        sides = enumerate(map(fixed, self.tiling.window.result))
        rows, columns = (self.tiling.positions(n, self.tiling.block).flatten().argsort()[:side] for n, side in sides)
        return self.epilogue.reference(image[:, rows][:, :, columns], extra)


def applies(x: Node, weight: Node, window: Window) -> bool:
    return (window.size, window.stride) == ((3, 3), (1, 1)) and shape(weight)[1] == shape(x)[-1]


def cheapest_block(weight: Node, window: Window, packing: Packing, *, forced: bool) -> int | None:
    """Returns the block size that should be fastest, or None if the direct convolution should be.

    Larger blocks multiply less, but their weights are larger, and a small image cannot hide fetching them.
    """
    filters, channels, *_ = map(fixed, shape(weight))
    window = replace(window, result=(typical(window.result[0]), typical(window.result[1])))

    def cost(block: int | None) -> float:
        if block is None:
            return window.taps * filters * channels * max(least(window.pixels), _WEIGHT_COST) / packing.depth
        tiling = Tiling(window, block)
        tiles = least(tiling.tiles)
        products = filters * channels * (tiles + _WEIGHT_COST) / _packing_for(block, packing).depth
        return tiling.patch**2 * (products + tiles * (filters + channels) * _TRANSFORM_COST)

    return min([*TRANSFORMS] if forced else [None, *TRANSFORMS], key=cost)


def transform_weight(weight: torch.Tensor, block: int) -> torch.Tensor:
    """Transforms a weight of [filter, channel, 3, 3] into that of a 1x1 convolution with a group for each position."""
    matrix = weight.new_tensor(TRANSFORMS[block].weight, dtype=torch.float64)
    transformed = torch.einsum("ai,fcij,bj->abfc", matrix, weight.double(), matrix)
    return transformed.to(weight.dtype).reshape(-1, weight.shape[1], 1, 1)


def convolve(x: Node, weight: Node, tiling: Tiling, packing: Packing) -> Node:
    """Emits the three dispatches."""
    packing = _packing_for(tiling.block, packing)
    filters, channels, *_ = map(fixed, shape(weight))
    patches = emit(WinogradInput(tiling, channels), x)
    pointwise = Window(tiling.window.batch, image=tiling.grid, result=tiling.grid, size=(1, 1))
    transformed = emit(transform_weight, weight, tiling.block)
    products = convolution.convolve(patches, transformed, pointwise, packing, pads_first=False)
    return emit(WinogradOutput(tiling, filters), products)


def _packing_for(block: int, packing: Packing) -> Packing:
    """Keeps blocks of 4 in float32, since they would magnify 16-bit rounding tenfold."""
    return packing if block == 2 else Packing()
