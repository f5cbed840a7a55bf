"""Translates the ops of detection models that sample an image at places which they compute."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from runner.frontend.onnx.ops.resampling import sample
from runner.frontend.onnx.ops.table import op
from runner.frontend.onnx.sites import Site
from runner.frontend.onnx.values import Untranslatable
from runner.graph.ops.opaque import moved, reshaped


@op("RoiAlign", folds=False)
def roi_align(
    x: Tensor,
    boxes: Tensor,
    images: Tensor,
    *,
    coordinate_transformation_mode: str | None = None,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1,
    opset: int,
    site: Site,
) -> Tensor:
    """Pools samples within each bin. Without a `sampling_ratio`, the largest box decides how many are computed."""
    is_centred = coordinate_transformation_mode == "half_pixel" or (not coordinate_transformation_mode and opset >= 16)
    boxes, (_, channels, height, width) = boxes * spatial_scale - 0.5 * is_centred, x.shape

    def taps(axis: int, size: int, bins: int) -> tuple[list[tuple[Tensor, Tensor]], Tensor, Tensor]:
        """Returns each sample's two pixels and weights as [box, bin, sample], which samples are real, and how many."""
        start, stop = boxes[:, axis, None, None], boxes[:, axis + 2, None, None]
        step = (stop - start if is_centred else (stop - start).clamp(min=1)) / bins
        count = (torch.full_like(step, sampling_ratio) if sampling_ratio > 0 else step.ceil()).clamp(min=0)
        most = sampling_ratio or site.within(axis).number(torch.cat([count.flatten(), x.new_ones(1)]).amax().long())
        at = start + torch.arange(bins)[:, None] * step + (torch.arange(most) + 0.5) * step / count.clamp(min=1)
        is_real = torch.arange(most) < count
        weight, at = is_real & (at >= -1) & (at <= size), at.clamp(0, size - 1)
        low = at.floor()
        pairs = [(low, 1 - (at - low)), (low + 1, at - low)]
        return [(pixel.long().clamp(0, size - 1), own * weight) for pixel, own in pairs], is_real, count

    (rows, real_rows, row_count), (columns, real_columns, column_count) = (
        taps(1, height, output_height),
        taps(0, width, output_width),
    )
    pixels, first = reshaped(moved(x, 1, -1), (-1, channels)), images[:, None, None] * height
    terms = [
        pixels[_outer(torch.add, (first + row) * width, column)] * _outer(torch.mul, a, b)[..., None]
        for (row, a), (column, b) in itertools.product(rows, columns)
    ]
    if mode == "max":
        is_real = _outer(torch.logical_and, real_rows, real_columns)[..., None]
        greatest = torch.where(is_real, functools.reduce(torch.maximum, terms), -torch.inf).amax((2, 4))
        return moved(torch.where((row_count * column_count > 0)[..., None], greatest, 0), -1, 1)
    total = functools.reduce(torch.add, terms).sum((2, 4))
    return moved(total / (row_count * column_count).clamp(min=1)[..., None], -1, 1)


def _outer(combine: Any, rows: Tensor, columns: Tensor) -> Tensor:
    result: Tensor = combine(rows[:, :, :, None, None], columns[:, None, None])
    return result


@op("DeformConv", folds=False)
def deformable_conv(
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    dilations: Sequence[int] = (1, 1),
    group: int = 1,
    kernel_shape: Any = None,
    offset_group: int = 1,
    pads: Sequence[int] = (0, 0, 0, 0),
    strides: Sequence[int] = (1, 1),
) -> Tensor:
    """Samples each tap at its own place, and multiplies the samples by the weight in a 1x1 convolution."""
    if x.dim() != 4:
        raise Untranslatable("it has a translation only for images")
    (batch, channels, *image), (filters, _, *taps), result = x.shape, weight.shape, offsets.shape[2:]
    groups, count = batch * offset_group, taps[0] * taps[1]
    offsets = reshaped(offsets, (groups, *taps, 2, *result))
    rows, columns = (
        torch.arange(taps[n])[:, None] * dilations[n] + torch.arange(result[n]) * strides[n] - pads[n] for n in (0, 1)
    )
    places = offsets[:, :, :, 0] + rows[:, None, :, None], offsets[:, :, :, 1] + columns[:, None, :]
    planes = reshaped(x, (groups, channels // offset_group, *image))
    samples = sample(planes, [reshaped(at, (groups, -1)) for at in places], "linear")
    if mask is not None:
        samples = samples * reshaped(mask, (groups, 1, -1))
    samples = reshaped(samples, (batch, channels * count, *result))
    return torch.conv2d(samples, weight.reshape(filters, -1, 1, 1), bias, groups=group)
