"""Translates Resize and GridSample. Each result is a weighted sum of the pixels near a coordinate."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from runner.frontend.onnx.ops.movement import along
from runner.frontend.onnx.ops.table import op
from runner.frontend.onnx.values import OnnxValue, Untranslatable
from runner.graph.ops.opaque import expanded, moved, reshaped

_ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "round_prefer_floor": lambda at: (at - 0.5).ceil(),
    "round_prefer_ceil": lambda at: (at + 0.5).floor(),
    "floor": torch.floor,
    "ceil": torch.ceil,
}

# With a whole scale, each of these pairs of a coordinate mode and a rounding repeats every pixel.
_REPEATING = {
    ("asymmetric", "floor"),
    *(
        (mode, rounding)
        for mode in ("half_pixel", "pytorch_half_pixel")
        for rounding in ("round_prefer_floor", "round_prefer_ceil")
    ),
}
_MAX_FACTOR = 32
_MAX_DENOMINATOR = 4096
_MAX_SIZE = 2**23


@dataclass(frozen=True)
class _Filter:
    mode: str
    cubic_coefficient: float = -0.75

    def taps(self, at: Tensor, scale: float = 1) -> list[tuple[Tensor, Tensor]]:
        """Returns the pixels that each coordinate reads, with their weights. A scale below 1 widens the filter."""
        reach = math.ceil((2 if self.mode == "cubic" else 1) / scale)
        pixels = [at.floor() + offset for offset in range(1 - reach, reach + 1)]
        return [(pixel, self._weight((pixel - at).abs() * scale)) for pixel in pixels]

    def _weight(self, d: Tensor) -> Tensor:
        if self.mode != "cubic":
            return (1 - d).clamp(min=0)
        a = self.cubic_coefficient
        near, far = ((a + 2) * d - (a + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a
        return torch.where(d <= 1, near, torch.where(d < 2, far, 0))


@dataclass(frozen=True)
class _AxisResize:
    axis: int
    old: int
    new: int
    scale: float
    region: tuple[float, float]

    def coordinates(self, mode: str) -> Tensor:
        """Returns where each result lies in the input, in float32 so that ties round as they do in ONNX Runtime."""
        at, last = torch.arange(self.new, dtype=torch.float32), self.old - 1
        match mode:
            case "asymmetric":
                return at / self.scale
            case "tf_half_pixel_for_nn":
                return (at + 0.5) / self.scale
            case "align_corners":
                return torch.div(at * last, torch.sym_max(self.new - 1, 1))
            case "pytorch_half_pixel" if self.new == 1:
                return at
            case "half_pixel" | "pytorch_half_pixel":
                return (at + 0.5) / self.scale - 0.5
            case "half_pixel_symmetric":
                return (at + 0.5) / self.scale - 0.5 + (self.old - self.new / self.scale) / 2
            case "tf_crop_and_resize":
                start, end = self.region
                return (start + (end - start) * (at / (self.new - 1) if self.new > 1 else at + 0.5)) * last
        raise Untranslatable(f"the mode `{mode}` has no translation")


@op("Resize", "Upsample", folds=False)
def resize(
    x: Tensor,
    roi: OnnxValue | None = None,
    scales: list[float] | None = None,
    sizes: list[int] | None = None,
    *,
    antialias: int = 0,
    axes: list[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    opset: int,
) -> Tensor:
    if opset < 11:  # The second input was then the scales, and there was only one coordinate mode.
        scales, coordinate_transformation_mode = roi.known.tolist() if roi else scales, "asymmetric"
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    region = roi.known.tolist() if roi and crops else None
    dtype, outside = x.dtype, []
    changes = _axis_resizes(x.shape, axes or range(x.dim()), scales, sizes, region, keep_aspect_ratio_policy)
    repeats = (
        mode == "nearest" and (coordinate_transformation_mode, nearest_mode if opset >= 11 else "floor") in _REPEATING
    )
    if repeats and all(isinstance(own.scale, int | float) and own.scale % 1 == 0 and own.axis > 1 for own in changes):
        return _repeated(x, {change.axis: int(change.scale) for change in changes})
    for change in changes:
        at = change.coordinates(coordinate_transformation_mode)
        column = (-1, *[1] * (x.dim() - 1 - change.axis))
        outside.append(((at < 0) | (at > change.old - 1)).reshape(column))
        if mode == "nearest":
            rounding = nearest_mode if opset >= 11 else "ceil" if change.scale < 1 else "floor"
            x = along(x, change.axis, _ROUNDINGS[rounding](at).long().clamp(0, change.old - 1))
            continue
        taps = _Filter(mode, cubic_coeff_a).taps(at, min(change.scale, 1) if antialias else 1)
        if exclude_outside:
            taps = [(pixel, torch.where((pixel < 0) | (pixel >= change.old), 0, weight)) for pixel, weight in taps]
        total = functools.reduce(torch.add, [weight for _, weight in taps])
        terms = [
            along(x, change.axis, pixel.long().clamp(0, change.old - 1)) * (weight / total).reshape(column)
            for pixel, weight in taps
        ]
        x = functools.reduce(torch.add, terms)
    if crops and outside:
        x = torch.where(functools.reduce(torch.logical_or, outside), extrapolation_value, x)
    return x.to(dtype)


def _repeated(x: Tensor, factors: Mapping[int, int]) -> Tensor:
    """Repeats each pixel. It does so channels-last, as the convolutions before and after it keep the image."""
    pairs = [(size, factors.get(axis, 1)) for axis, size in enumerate(x.shape) if axis != 1]
    pixels = reshaped(moved(x, 1, -1), [*(n for size, _ in pairs for n in (size, 1)), x.shape[1]])
    copies = expanded(pixels, [*(n for pair in pairs for n in pair), 1])
    return moved(reshaped(copies, [*(size * factor for size, factor in pairs), x.shape[1]]), -1, 1)


def _ratio(new: int, old: int) -> float:
    """Returns the scale between two sizes, as a plain number if it is a whole one at every size."""
    return (
        next((float(n) for n in range(1, _MAX_FACTOR + 1) if statically_known_true(new == n * old)), None) or new / old
    )


def _axis_resizes(
    shape: Sequence[int],
    axes: Sequence[int],
    scales: list[float] | None,
    sizes: list[int] | None,
    region: list[float] | None,
    policy: str,
) -> list[_AxisResize]:
    old = [shape[axis] for axis in axes]
    regions = list(zip(region, region[len(old) :], strict=False)) if region else [(0.0, 1.0)] * len(old)
    if sizes:
        scales = [*map(_ratio, sizes, old)]
        if policy != "stretch":
            scales = [min(scales) if policy == "not_larger" else max(scales)] * len(old)
            sizes = [int(scale * size + 0.5) for scale, size in zip(scales, old, strict=True)]
    else:
        assert scales
        sizes = [_scaled(size, scale) for size, scale in zip(old, scales, strict=True)]
    changes = map(_AxisResize, [axis % len(shape) for axis in axes], old, sizes, scales, regions)
    return [change for change in changes if not statically_known_true(change.scale == 1) or change.region != (0, 1)]


def _scaled(size: int, scale: float) -> int:
    """Scales a size in float32, where 10 * 0.7 is 7. A dynamic size gets a fraction, as far as that does the same."""
    if isinstance(size, int):
        return int(np.float32(size) * np.float32(scale))
    top, bottom = Fraction(scale).limit_denominator(_MAX_DENOMINATOR).as_integer_ratio()
    sizes = np.arange(_MAX_SIZE // max(1, math.ceil(scale)))
    differs = (sizes.astype(np.float32) * np.float32(scale)).astype(np.int64) != sizes * top // bottom
    limit = int(differs.argmax()) if differs.any() else len(sizes)
    return size * top // bottom if scale % 1 == 0 or size < limit else _scaled(int(size), scale)


@op("GridSample", folds=False)
def grid_sample(
    x: Tensor, grid: Tensor, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Tensor:
    units = zip(x.shape[2:], reversed(grid.flatten(1, -2).unbind(-1)), strict=True)
    places = [(unit + 1) / 2 * (size - 1) if align_corners else ((unit + 1) * size - 1) / 2 for size, unit in units]
    result = sample(x, places, mode.removeprefix("bi"), padding_mode, margin=0 if align_corners else 0.5)
    return result.reshape(*x.shape[:2], *grid.shape[1:-1])


def sample(x: Tensor, places: Sequence[Tensor], mode: str, padding_mode: str = "zeros", margin: float = 0) -> Tensor:
    """Samples [batch, channel, ...] at coordinates of [batch, sample]. A reflection is at `margin` past the edge."""
    sizes, per_axis = x.shape[2:], []
    for size, at in zip(sizes, places, strict=True):
        low, high = -margin, size - 1 + margin
        taps = [(at.round(), torch.ones_like(at))] if mode == "nearest" else _Filter(mode).taps(at)
        if padding_mode == "zeros":
            taps = [(pixel, torch.where((pixel < 0) | (pixel >= size), 0, weight)) for pixel, weight in taps]
        elif padding_mode == "reflection" and high > low:
            taps = [(_reflected(pixel, low, high), weight) for pixel, weight in taps]
        pixels, weights = (torch.stack(column, -1) for column in zip(*taps, strict=True))
        per_axis.append((pixels.clamp(0, size - 1).long().clamp(0, size - 1), weights))

    positions, weights = per_axis[0]
    for size, (pixels, factors) in zip(sizes[1:], per_axis[1:], strict=True):
        positions = (positions.unsqueeze(-1) * size + pixels.unsqueeze(-2)).flatten(-2)
        weights = (weights.unsqueeze(-1) * factors.unsqueeze(-2)).flatten(-2)
    read = x.flatten(2).gather(2, positions.flatten(1).unsqueeze(1).expand(-1, x.shape[1], -1))
    result: Tensor = (read.unflatten(2, positions.shape[1:]) * weights.unsqueeze(1)).sum(-1)
    return result.to(x.dtype)


def _reflected(at: Tensor, low: float, high: float) -> Tensor:
    period = 2 * (high - low)
    turns = ((at - low) / period).floor()
    return high - (at - low - turns * period - period / 2).abs()
