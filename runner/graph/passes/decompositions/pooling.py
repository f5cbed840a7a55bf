"""Decomposes pooling. IREE's gets `ceil_mode`, 3-D windows and indices wrong, and pads an image to any window size."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from runner.graph.nodes import aten
from runner.graph.passes.decompositions.convolution import is_one_short_window
from runner.graph.passes.decompositions.reductions import SHORT, widened
from runner.graph.passes.decompositions.registry import ALWAYS, FALLBACKS, LATE, replaces


@dataclass(frozen=True)
class _PoolAxis:
    """Describes how a window slides along one axis. Pooling is separable, so each axis is pooled on its own."""

    axis: int
    size: int
    taps: int
    stride: int
    padding: int
    dilation: int
    ceil_mode: bool

    @property
    def starts(self) -> Tensor:
        slack = self.size + 2 * self.padding - self.dilation * (self.taps - 1) - 1
        last = slack // self.stride
        if self.ceil_mode:  # No window may start past the image.
            last_inside = (self.size + self.padding - 1) // self.stride
            last = torch.sym_min((slack + self.stride - 1) // self.stride, last_inside)
        return torch.arange(last + 1) * self.stride - self.padding

    @property
    def spans_all(self) -> bool:
        return self.padding == 0 and statically_known_true(self.taps >= self.size)

    @property
    def stops_short(self) -> bool:
        return is_one_short_window(self.size + 2 * self.padding, self.taps, self.stride, self.dilation)

    @property
    def positions(self) -> Tensor:
        return self.starts[:, None] + torch.arange(self.taps) * self.dilation


def _windows(x: Tensor, axis: int, positions: Tensor, fill: float) -> Tensor:
    """Gathers each window along a new last axis. `positions` has a row per window, and may point outside `x`."""
    size = x.shape[axis]
    picked = x.movedim(axis, -1)[..., positions.clamp(0, size - 1)]
    return torch.where((positions >= 0) & (positions < size), picked, fill).movedim(-2, axis - 1)


def _adaptive_positions(size: int, count: int) -> Tensor:
    """Returns the positions in each of `count` windows that cover an axis. Shorter windows are padded with -1."""
    numbers = torch.arange(count)[:, None]
    starts, stops = numbers * size // count, ((numbers + 1) * size + count - 1) // count
    positions = starts + torch.arange((size + count - 1) // count + 1)
    return torch.where(positions < stops, positions, -1)


def _pool_axes(x: Tensor, rank: int, ceil_mode: bool, *geometry: Sequence[int] | int) -> Iterator[_PoolAxis]:
    """Yields the axes, last first. `geometry` is the size, stride, padding and dilation, each per axis or for all."""
    lists = [[values] if isinstance(values, int) else values for values in geometry]
    for axis in range(-1, -rank - 1, -1):
        taps, stride, padding, dilation = (values[axis % len(values)] for values in lists)
        yield _PoolAxis(axis, x.shape[axis], taps, stride, padding, dilation, ceil_mode)


def _average(
    rank: int,
    x: Tensor,
    size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] | int = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    axes = list(_pool_axes(x, rank, ceil_mode, size, stride or size, padding, 1))
    if x.is_floating_point() and not divisor_override:
        if all(pool.spans_all for pool in axes):
            return _mean(rank, x)
        is_plain = (rank, x.dim()) == (2, 4) and not ceil_mode and count_include_pad
        is_small = statically_known_true(math.prod(pool.taps for pool in axes) <= SHORT)  # IREE adds serially.
        if is_plain and is_small and not any(pool.stops_short for pool in axes):
            return NotImplemented
    total = widened(x) if x.is_floating_point() else x
    divisor = torch.ones((), dtype=torch.int64)
    for pool in axes:
        total = _windows(total, pool.axis, pool.positions, 0).sum(-1)
        margin = pool.padding if count_include_pad else 0
        counts = (pool.starts + pool.taps).clamp(max=pool.size + margin) - pool.starts.clamp(min=-margin)
        divisor = divisor * counts.view(-1, *[1] * (-pool.axis - 1))
    by = divisor_override or divisor
    return (total / by if x.is_floating_point() else total.div(by, rounding_mode="trunc")).to(x.dtype).contiguous()


def _adaptive_average(rank: int, x: Tensor, size: Sequence[int]) -> Any:
    """Avoids PyTorch's own decomposition, whose `as_strided` IREE cannot compile at dynamic sizes."""
    if all(statically_known_true(length == 1) for length in size):
        return _mean(rank, x)
    if rank == 2 and statically_known_true(x.shape[-2] * x.shape[-1] <= SHORT * size[0] * size[1]):
        return aten._adaptive_avg_pool2d(x, size)
    total = widened(x)
    for axis in range(-rank, 0):
        if isinstance(x.shape[axis], int) and statically_known_true(x.shape[axis] % size[axis] == 0):
            total = total.unflatten(axis, (size[axis], -1)).mean(axis)
            continue
        positions = _adaptive_positions(x.shape[axis], size[axis])
        total = _windows(total, axis, positions, 0).sum(-1) / (positions >= 0).sum(1).view(-1, *[1] * (-axis - 1))
    return total.to(x.dtype).contiguous()


def _mean(rank: int, x: Tensor) -> Tensor:
    return x.mean(list(range(-1, -rank - 1, -1)), keepdim=True)


def _maximum(
    rank: int,
    x: Tensor,
    size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] | int = 0,
    dilation: Sequence[int] | int = 1,
    ceil_mode: bool = False,
) -> tuple[Tensor, Tensor]:
    axes = _pool_axes(x, rank, ceil_mode, size, stride or size, padding, dilation)
    return _max_with_indices(x, [pool.positions for pool in axes])


@replaces(aten.max_pool2d_with_indices.default, table=LATE)
def _max_pool2d(
    x: Tensor,
    size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> tuple[Tensor, Tensor]:
    """Decomposes a 2-D max pool, but keeps IREE's op for the values of a plain one, where it is right and faster."""
    values, indices = _maximum(2, x, size, stride, padding, dilation, ceil_mode)
    is_plain = x.dim() == 4 and x.is_floating_point() and not ceil_mode and {*dilation} == {1}
    if is_plain and not any(pool.stops_short for pool in _pool_axes(x, 2, False, size, stride or size, padding, 1)):
        pairs = ([*numbers] * (2 // len(numbers)) for numbers in (size, stride or size, padding))
        values = aten.max_pool2d_with_indices(x, *pairs)[0]
    return values, indices


def _adaptive_maximum(rank: int, x: Tensor, size: Sequence[int]) -> tuple[Tensor, Tensor]:
    return _max_with_indices(x, [_adaptive_positions(x.shape[axis], size[axis]) for axis in range(-1, -rank - 1, -1)])


def _max_with_indices(x: Tensor, positions: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Returns each window's maximum and its index in the image. `positions` is given from the last axis back."""
    image = x.shape[-len(positions) :]
    pixels, lowest = math.prod(image), -math.inf if x.is_floating_point() else torch.iinfo(x.dtype).min
    indices = torch.arange(pixels).view(image).expand(x.shape)
    for back, along in enumerate(positions, start=1):
        windows = _windows(x, -back, along, lowest)
        x = windows.amax(-1)
        is_best = (windows == x[..., None]) | windows.isnan()
        indices = torch.where(is_best, _windows(indices, -back, along, pixels), pixels).amin(-1)
    return x.contiguous(), indices.contiguous()


for _rank in (2, 3):
    ALWAYS[getattr(aten, f"avg_pool{_rank}d").default] = functools.partial(_average, _rank)
    ALWAYS[getattr(aten, f"adaptive_avg_pool{_rank}d").default] = functools.partial(_adaptive_average, _rank)
    ALWAYS[getattr(aten, f"adaptive_max_pool{_rank}d").default] = functools.partial(_adaptive_maximum, _rank)
ALWAYS[aten.max_pool3d_with_indices.default] = functools.partial(_maximum, 3)
FALLBACKS[aten.max_pool2d_with_indices.default] = functools.partial(_maximum, 2)
