"""Translates the ops that rearrange a tensor independently of its values."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from runner.frontend.onnx.ops.table import Operand, op
from runner.frontend.onnx.values import OnnxValue
from runner.graph.ops.opaque import at_least, at_most, expanded, narrowed, padded, permuted, reshaped, sliced

# Exporters write "to the end" as this number, or as the largest int32 or int64.
_TO_THE_END = 10**9
_LARGEST_INT32 = 2**31 - 1


@op("Identity", folds=False)
def identity(x: OnnxValue) -> OnnxValue:
    return x


@op("Reshape")
def reshape(x: Tensor, shape: list[int], *, allowzero: int = 0) -> Tensor:
    keeps = [isinstance(size, int) and size == 0 and not allowzero for size in shape]
    result = reshaped(x, [x.shape[axis] if keeps[axis] else size for axis, size in enumerate(shape)])
    is_empty = any(isinstance(size, int) and size == 0 for size in x.shape)
    return x.new_zeros(result.shape) if is_empty else result  # IREE crashes on reshaping an empty tensor.


@op("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return reshaped(x, [math.prod(x.shape[:axis]), math.prod(x.shape[axis:])])


@op("Squeeze")
def squeeze(x: Tensor, axes: list[int] | None = None) -> Tensor:
    dropped = [axis % x.dim() for axis in axes] if axes else [n for n, size in enumerate(x.shape) if size == 1]
    return reshaped(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


@op("Unsqueeze")
def unsqueeze(x: Tensor, axes: list[int]) -> Tensor:
    rank, sizes = x.dim() + len(axes), iter(x.shape)
    added = {axis % rank for axis in axes}
    return reshaped(x, [1 if axis in added else next(sizes) for axis in range(rank)])


@op("Transpose")
def transpose(x: Tensor, *, perm: list[int] | None = None) -> Tensor:
    return permuted(x, perm or list(reversed(range(x.dim()))))


@op("Expand")
def expand(x: Tensor, shape: list[int]) -> Tensor:
    return expanded(x, shape)


@op("Tile")
def tile(x: Tensor, repeats: list[int]) -> Tensor:
    return x.repeat(repeats)


@op("Concat")
def concat(*tensors: Tensor, axis: int) -> Tensor:
    return torch.cat(tensors, axis)


@op("Split")
def split_up(
    x: Tensor, split: list[int] | None = None, *, axis: int = 0, num_outputs: int = 0, outputs: int
) -> Sequence[Tensor]:
    if not split:
        most = (x.shape[axis] + outputs - 1) // outputs
        split = [most] * (outputs - 1) + [x.shape[axis] - most * (outputs - 1)]
    torch._check(sum(split) == x.shape[axis])
    return [narrowed(x, axis, sum(split[:n]), size) for n, size in enumerate(split)]


@op("Slice")
def slice_of(
    x: Tensor, starts: list[int], ends: list[int], axes: list[int] | None = None, steps: list[int] | None = None
) -> Tensor:
    sliced_axes, steps = axes or range(len(starts)), steps or [1] * len(starts)
    for start, end, axis, step in zip(starts, ends, sliced_axes, steps, strict=True):
        x = _sliced(x, axis, start, end, step)
    return x


def _sliced(x: Tensor, axis: int, start: int, end: int, step: int) -> Tensor:
    if step < 0:  # Take the same elements from the flipped axis, with a positive step.
        size = x.shape[axis]
        return _sliced(x.flip(axis), axis, at_most(_mirrored(start, size), size - 1), _mirrored(end, size), -step)
    if isinstance(end, int) and end >= _TO_THE_END:
        torch._check(end >= _LARGEST_INT32 or x.shape[axis] <= end)
        end = x.shape[axis]
    return sliced(x, axis, 0 if isinstance(start, int) and start <= -_TO_THE_END else start, end, step)


def along(x: Tensor, axis: int, index: slice | Tensor | int) -> Tensor:
    return x[(*[slice(None)] * (axis % x.dim()), index)]


def _mirrored(position: int, size: int) -> int:
    if position < 0:
        return _TO_THE_END if isinstance(position, int) and position <= -_TO_THE_END else -1 - position
    return 0 if isinstance(position, int) and position >= _TO_THE_END else at_least(size - 1 - position, 0)


@op("Pad")
def pad(
    x: Tensor, pads: list[int], value: Operand | None = None, axes: list[int] | None = None, *, mode: str = "constant"
) -> Tensor:
    widths = [(0, 0)] * x.dim()
    for n, axis in enumerate(axes or range(x.dim())):
        widths[axis] = pads[n], pads[n + len(pads) // 2]
    for axis, (before, after) in enumerate(widths):
        if before < 0 or after < 0:
            wanted = before + x.shape[axis] + after
            x = along(x, axis, slice(max(-before, 0), after if after < 0 else None))
            widths[axis] = min(max(before, 0), wanted), min(max(after, 0), wanted)
    if mode == "constant":
        if not isinstance(value, Tensor):
            return padded(x, widths, value or 0)
        inside = padded(torch.ones_like(x, dtype=torch.float32), widths, 0) > 0
        return torch.where(inside, padded(x, widths, 0), value.reshape(()))
    for axis, (before, after) in enumerate(widths):
        if not (statically_known_true(before == 0) and statically_known_true(after == 0)):
            x = _extended(x, axis, before, after, mode)
    return x


def _extended(x: Tensor, axis: int, before: int, after: int, mode: str) -> Tensor:
    """Pads an axis with its own elements. Only the borders are gathered, and the rest is copied."""
    torch._check((size := x.shape[axis]) > 0, lambda: "an empty axis has no elements to pad it with")
    borders = (  # A clamped index needs no check of its range.
        _source_positions(torch.arange(count) + start, size, mode).clamp(0, size - 1)
        for start, count in ((-before, before), (size, after))
    )
    first, last = (along(x, axis, positions) for positions in borders)
    return torch.cat([first, x, last], axis)


def _source_positions(positions: Tensor, size: int, mode: str) -> Tensor:
    if mode == "edge" or statically_known_true(size == 1):
        return positions
    if mode == "wrap":
        return positions % size
    if statically_known_true(size > positions.shape[0]):  # One reflection is enough.
        return size - 1 - (size - 1 - positions.abs()).abs()
    period: int = at_least(2 * size - 2, 1)
    return size - 1 - (positions % period - (size - 1)).abs()


@op("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    (n, channels, h, w), b = x.shape, blocksize
    if mode == "DCR":
        blocks = permuted(reshaped(x, (n, b, b, channels // b**2, h, w)), (0, 3, 4, 1, 5, 2))
    else:
        blocks = permuted(reshaped(x, (n, channels // b**2, b, b, h, w)), (0, 1, 4, 2, 5, 3))
    return reshaped(blocks, (n, channels // b**2, h * b, w * b))


@op("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    (n, channels, h, w), b = x.shape, blocksize
    blocks = reshaped(x, (n, channels, h // b, b, w // b, b))
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return reshaped(permuted(blocks, order), (n, channels * b**2, h // b, w // b))
