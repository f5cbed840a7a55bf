"""Linear layers and convolutions in 8-bit integers.

Activations are rounded to a grid of 256 values that has zero among them, and each output channel's weights to 255
values about zero. Four of either, adjacent in depth, make a word, and words are laid out as float32 values would be.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch.fx import Node
from torch.nn import functional

from runner.graph.edit import emit, reshape
from runner.graph.nodes import Shape, aten, operand, shape
from runner.graph.ops import panels
from runner.graph.ops.epilogue import EpilogueOp
from runner.graph.ops.fused import FusedOp
from runner.graph.ops.window import CHANNELS_FIRST, Pair, Window
from runner.graph.sizes import Size, fixed

WORD = 4
HIGHEST = 255
HIGHEST_WEIGHT = 127
FINEST_STEP = 1e-30
GRID = 2
"""The words that follow an image's: its grid's step and zero, in float32."""
DEEPEST = 2**31 // (HIGHEST * HIGHEST_WEIGHT)
"""A longer sum could overflow."""


def rounded(x: torch.Tensor, axes: list[int], grid: torch.Tensor | None = None) -> torch.Tensor:
    """Simulates the rounding of a layer's input. Unless it is given, a grid spans the values along the axes."""
    levels, step, zero = _on_grid(x, axes, grid)
    return (levels - zero) * step


def rounded_weight(weight: torch.Tensor, steps: torch.Tensor) -> torch.Tensor:
    """Simulates the rounding of a weight, with a step for each output channel."""
    steps = steps.reshape(-1, *[1] * (weight.dim() - 1))
    return _levels_of_weight(weight, steps) * steps


def steps_of(weight: torch.Tensor) -> torch.Tensor:
    return weight.flatten(1).abs().amax(1) / HIGHEST_WEIGHT


def grid_between(low: torch.Tensor, high: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    low = low.clamp_max(0)
    step = ((high.clamp_min(0) - low) / HIGHEST).clamp_min(FINEST_STEP)
    return step, (low.double() * -(1 / step)).round().to(step.dtype)


def words_in(channels: int) -> int:
    return -(-channels // WORD)


@dataclass(frozen=True)
class Quantize(FusedOp):
    """Rounds and pads channels-last images, each to its own grid or all to a given one. A row is an image of a pixel.

    An image that is not all finite gets a step of NaN, which so reaches all that is computed from it.
    """

    batch: Size
    image: tuple[Size, Size]
    channels: int
    padding: Pair
    has_grid: bool

    @property
    def padded(self) -> tuple[Size, Size]:
        return self.image[0] + 2 * self.padding[0], self.image[1] + 2 * self.padding[1]

    @property
    def shape(self) -> Shape:
        return self.batch, self.padded[0] * self.padded[1] * words_in(self.channels) + GRID

    @property
    def flops(self) -> Size:
        return 4 * self.batch * self.image[0] * self.image[1] * self.channels

    def reference(self, *operands: torch.Tensor) -> torch.Tensor:
        x, (vertical, horizontal) = operands[0].reshape(-1, *map(fixed, self.image), self.channels), self.padding
        x = functional.pad(x, (0, -self.channels % WORD, horizontal, horizontal, vertical, vertical))
        levels, step, zero = _on_grid(x.flatten(1), [1], *operands[1:])
        return torch.cat([levels.to(torch.uint8).view(torch.float32), step, zero.expand_as(step)], 1)


@dataclass(frozen=True)
class IntegerProduct(EpilogueOp):
    """A convolution of what `Quantize` gives, with sums in 32 bits. Its window has no padding.

    After the packed weight it takes, for each filter, its step, and then minus the sum of its levels.
    """

    window: Window
    channels: int
    filters: int

    @property
    def shape(self) -> Shape:
        return self.window.batch, *self.window.result, self.filters

    @property
    def flops(self) -> Size:
        return 2 * self.size * self.window.taps * self.channels

    def reference(self, *operands: torch.Tensor) -> torch.Tensor:
        words, packed, factors, *extra = operands
        step, zero = words[:, -GRID:].T.reshape(GRID, -1, 1, 1, 1)
        x = words[:, :-GRID].contiguous().view(torch.uint8).reshape(len(words), *map(fixed, self.window.image), -1)
        weight = panels.unpack(packed, self.filters).contiguous().view(torch.int8)
        weight = weight.reshape(self.filters, *self.window.size, -1).permute(CHANNELS_FIRST)
        sums = self.window.convolve(x.double(), weight.double(), 1) + zero * factors[1].double()
        return self.epilogue.reference(sums.float() * step * factors[0], extra)


def is_rounded(x: Node) -> bool:
    return x.target is rounded


def multiply(marker: Node, x: Node, weight: Node, taps: Node, window: Window) -> Node:
    """Emits a layer whose input is `marker`. `x` is that before rounding and `taps` is `weight`, both channels-last."""
    (filters, *_, channels), grid = map(fixed, shape(taps)), marker.args[2:]
    result = (window.batch, *window.result, filters)
    if window.is_pointwise:
        window = Window(window.pixels, (1, 1), (1, 1), (1, 1))
    quantize = Quantize(window.batch, window.image, channels, window.padding, bool(grid))
    op = IntegerProduct(replace(window, image=quantize.padded, padding=(0, 0)), channels, filters)
    words = emit(quantize, reshape(x, (window.batch, *window.image, channels)), *grid)
    steps = _steps_in(weight)
    levels = emit(_levels_of_weight, reshape(taps, (filters, window.taps, channels)), reshape(steps, (filters, 1, 1)))
    return reshape(emit(op, words, emit(_pack, levels), emit(_factors, levels, steps)), result)


def _steps_in(weight: Node) -> Node:
    """Since it was rounded, a weight may have been joined to others, or have had a batch norm folded into it."""
    if weight.target is rounded_weight:
        return operand(weight, 1)
    if weight.target is aten.cat.default:
        return emit(aten.cat.default, [_steps_in(part) for part in weight.args[0]])  # type: ignore[union-attr, arg-type]
    steps = _steps_in(operand(weight))
    return (
        emit(aten.mul.Tensor, steps, reshape(operand(weight, 1), shape(steps)))
        if weight.target is aten.mul.Tensor
        else steps
    )


def _on_grid(x: torch.Tensor, axes: list[int], grid: torch.Tensor | None = None) -> tuple[torch.Tensor, ...]:
    step, zero = grid_between(x.amin(axes, True), x.amax(axes, True)) if grid is None else grid.unbind()
    # In float64 the product is exact, as it is within a fused multiply-add.
    levels = (x.double() * (1 / step) + zero).round().clamp(0, HIGHEST).to(x.dtype)
    return levels, step + (x * 0).sum(axes, True), zero


def _levels_of_weight(weight: torch.Tensor, steps: torch.Tensor) -> torch.Tensor:
    return (weight / torch.where(steps == 0, 1, steps)).round().clamp(-HIGHEST_WEIGHT, HIGHEST_WEIGHT)


def _pack(levels: torch.Tensor) -> torch.Tensor:
    padded = functional.pad(levels, (0, -levels.shape[2] % WORD)).to(torch.int8).reshape(-1).view(torch.int32)
    return panels.pack(padded.reshape(1, len(levels), -1), panels.Packing(torch.int32))


def _factors(levels: torch.Tensor, steps: torch.Tensor) -> torch.Tensor:
    return torch.stack([steps, -levels.sum((1, 2))])
