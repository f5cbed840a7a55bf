"""Translates convolution and pooling, which slide a window over the axes after the batch and the channels."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from runner.errors import ModelError
from runner.frontend.onnx.ops.table import op
from runner.graph.ops.opaque import at_least, at_most, convolved, narrowed, padded
from runner.graph.passes.decompositions.convolution import transposed_convolution

# A longer window is added up by `sum`, whose rounding error does not grow with its length.
_MAX_SERIAL_TAPS = 64


@dataclass(frozen=True)
class _WindowAxis:
    """Describes how the window moves along one axis."""

    taps: int
    stride: int
    dilation: int
    before: int
    after: int
    count: int
    overhang: int
    """The last window reaches at most this far beyond the padding, which `ceil_mode` allows."""

    @property
    def is_symmetric(self) -> bool:
        return isinstance(self.before, int) and isinstance(self.after, int) and self.before == self.after

    def samples(self, x: Tensor, axis: int) -> Iterator[Tensor]:
        """Yields, for each tap, the elements of a padded tensor that it reads at all window positions."""
        for start in range(0, self.taps * self.dilation, self.dilation):
            yield narrowed(x, axis, start, self.count, self.stride)


def _axes(
    x: Tensor,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> list[_WindowAxis]:
    rank, axes = len(kernel_shape), []
    for n, (size, taps) in enumerate(zip(x.shape[2:], kernel_shape, strict=True)):
        stride, dilation = strides[n] if strides else 1, dilations[n] if dilations else 1
        reach = (taps - 1) * dilation + 1
        before, after = (pads[n], pads[n + rank]) if pads and auto_pad == "NOTSET" else (0, 0)
        if auto_pad.startswith("SAME"):
            before, after = _halves(at_least((size - 1) // stride * stride + reach - size, 0), auto_pad)
        room = before + size + after - reach
        count, overhang = (room + stride) // stride, 0
        torch._check(room >= (1 - stride if ceil_mode else 0), lambda: "the window does not fit")
        if ceil_mode and stride > 1:  # A window that would start in the padding after the tensor is left out.
            rounded_up = (room + stride - 1) // stride
            count = 1 + (rounded_up if reach - after >= stride else at_most(rounded_up, (before + size - 1) // stride))
            overhang = at_least((count - 1) * stride - room, 0) if isinstance(size, int) else stride - 1
        axes.append(_WindowAxis(taps, stride, dilation, before, after, count, overhang))
    return axes


def _halves(total: int, auto_pad: str) -> tuple[int, int]:
    small, large = total // 2, total - total // 2
    return (small, large) if auto_pad == "SAME_UPPER" else (large, small)


def _widths(axes: Sequence[_WindowAxis]) -> list[tuple[int, int]]:
    return [(axis.before, axis.after + axis.overhang) for axis in axes]


def _pool(x: Tensor, axes: Sequence[_WindowAxis], combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Pools a padded tensor one axis at a time, which works because sums and maxima are separable."""
    for n, axis in enumerate(axes):
        if combine is torch.add and axis.taps > _MAX_SERIAL_TAPS:
            positions = torch.arange(axis.count)[:, None] * axis.stride + torch.arange(axis.taps) * axis.dilation
            x = x.movedim(2 + n, -1)[..., positions].sum(-1).movedim(-1, 2 + n)
        else:
            x = functools.reduce(combine, axis.samples(x, 2 + n))
    return x


@op("Conv")
def conv(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, group: int = 1, kernel_shape: Any = None, **geometry: Any
) -> Tensor:
    axes = _axes(x, weight.shape[2:], **geometry)
    padding = [axis.before for axis in axes]
    if not all(axis.is_symmetric for axis in axes):
        x, padding = padded(x, _widths(axes), 0), [0] * len(axes)
    strides, dilations = [axis.stride for axis in axes], [axis.dilation for axis in axes]
    return convolved(x, weight, bias, strides, padding, dilations, group)


@op("ConvTranspose")
def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: list[int] | None = None,
    group: int = 1,
    kernel_shape: Any = None,
    output_padding: list[int] | None = None,
    output_shape: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    """Computes the whole result, and then cuts or extends its ends, which PyTorch can do only symmetrically."""
    rank = x.dim() - 2
    strides, dilations, sizes = strides or [1] * rank, dilations or [1] * rank, x.shape[2:]
    x = transposed_convolution(x, weight, None, strides, [0] * rank, dilations, True, [0] * rank, group)
    for n, size in enumerate(sizes):
        extra = output_padding[n] if output_padding else 0
        full = x.shape[2 + n] + extra
        before, after = (pads[n], pads[n + rank]) if pads else (0, 0)
        if output_shape or auto_pad.startswith("SAME"):
            wanted = output_shape[n - rank] if output_shape else size * strides[n]
            before, after = _halves(full - wanted, auto_pad) if full >= wanted else (0, full - wanted)
        x = padded(x, [(0, at_least(extra - after, 0)), *[(0, 0)] * (rank - n - 1)], 0)
        x = narrowed(x, 2 + n, before, full - after - before)
    return x if bias is None else x + bias.reshape(-1, *[1] * rank)


@op("MaxPool", folds=False)
def max_pool(x: Tensor, *, storage_order: int = 0, outputs: int, **geometry: Any) -> list[Tensor]:
    axes = _axes(x, **geometry)
    lowest = -math.inf if x.is_floating_point() else torch.iinfo(x.dtype).min
    if outputs > 1:
        return _max_with_indices(x, axes, lowest, storage_order)
    if len(axes) == 1 and x.is_floating_point():  # A sequence is an image of one row.
        x, axes = x.unsqueeze(2), [_WindowAxis(1, 1, 1, 0, 0, 1, 0), *axes]
        return [_max_of_image(x, axes).squeeze(2)]
    if len(axes) != 2 or not x.is_floating_point():
        return [_pool(padded(x, _widths(axes), lowest), axes, torch.maximum)]
    return [_max_of_image(x, axes)]


def _max_of_image(x: Tensor, axes: Sequence[_WindowAxis]) -> Tensor:
    padding = [axis.before for axis in axes]
    if any(axis.overhang or not axis.is_symmetric or axis.before > axis.taps // 2 for axis in axes):
        x, padding = padded(x, _widths(axes), -math.inf), [0, 0]
    taps, strides, dilations = zip(*((axis.taps, axis.stride, axis.dilation) for axis in axes), strict=True)
    result = functional.max_pool2d(x, taps, strides, padding, dilations)
    for n, axis in enumerate(axes):
        result = narrowed(result, 2 + n, 0, axis.count) if axis.overhang else result
    return result


def _max_with_indices(x: Tensor, axes: Sequence[_WindowAxis], lowest: float, column_major: int) -> list[Tensor]:
    order = [0, 1, *(range(x.dim() - 1, 1, -1) if column_major else range(2, x.dim()))]
    positions = torch.arange(x.numel()).reshape([x.shape[axis] for axis in order]).permute(order)
    x, positions = padded(x, _widths(axes), lowest), padded(positions, _widths(axes), -1)
    # Go from the last axis back, so that the first of several equal maxima wins.
    for n, axis in reversed(list(enumerate(axes))):
        (x, positions), *others = zip(axis.samples(x, 2 + n), axis.samples(positions, 2 + n), strict=True)
        for candidate, position in others:
            wins = (candidate > x) | (positions < 0)
            x, positions = torch.where(wins, candidate, x), torch.where(wins, position, positions)
    return [x, positions]


@op("MaxUnpool", folds=False)
def max_unpool(
    x: Tensor,
    positions: Tensor,
    output_shape: list[int] | None = None,
    *,
    kernel_shape: list[int],
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    if output_shape is None:
        rank, output_shape = len(kernel_shape), list(x.shape[:2])
        for n, (size, taps) in enumerate(zip(x.shape[2:], kernel_shape, strict=True)):
            output_shape.append((size - 1) * (strides[n] if strides else 1) + taps - sum(pads[n::rank] if pads else ()))
    return x.new_zeros(math.prod(output_shape)).scatter(0, positions.flatten(), x.flatten()).reshape(output_shape)


@op("AveragePool", folds=False)
def average_pool(x: Tensor, *, count_include_pad: int = 0, **geometry: Any) -> Tensor:
    axes = _axes(x, **geometry)
    if count_include_pad and any(axis.overhang and axis.dilation > 1 for axis in axes):
        raise ModelError(
            "The ONNX standard's tests and ONNX Runtime disagree on a dilated AveragePool with both ceil_mode and "
            "count_include_pad.\nPad its input, and turn ceil_mode off."
        )
    counted = padded(x.new_ones(1, 1, *x.shape[2:]), [(axis.before, axis.after) for axis in axes], count_include_pad)
    counts = _pool(padded(counted, [(0, axis.overhang) for axis in axes], 0), axes, torch.add)
    return _pool(padded(x, _widths(axes), 0), axes, torch.add) / counts


@op("LpPool", folds=False)
def lp_pool(x: Tensor, *, p: float = 2, **geometry: Any) -> Tensor:
    axes = _axes(x, **geometry)
    return _pool(padded(x.abs() ** p, _widths(axes), 0), axes, torch.add) ** (1 / p)


@op("Col2Im")
def columns_to_image(x: Tensor, image_shape: list[int], block_shape: list[int], **geometry: Any) -> Tensor:
    """Adds each column's elements to the pixels that its window covers."""
    batch, size = x.shape[0], math.prod(image_shape)
    positions = torch.arange(size).reshape(1, 1, *image_shape)
    axes = _axes(positions, block_shape, **geometry)
    positions = padded(positions, _widths(axes), size)  # The padding goes to one extra element.
    for n, axis in enumerate(axes):
        positions = torch.stack(list(axis.samples(positions, 2 + n)), 2).flatten(1, 2)
    x = x.reshape(batch, -1, positions.numel())
    image = x.new_zeros(batch, x.shape[1], size + 1).scatter_add(2, positions.flatten().expand_as(x), x)
    return image[..., :size].reshape(batch, -1, *image_shape)
