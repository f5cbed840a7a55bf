"""Decomposes `grid_sample`. PyTorch has a decomposition only in 2-D, which mishandles coordinates that are not finite.

Such coordinates give what PyTorch's CPU kernels give, although those for 2-D and 3-D do not agree with each other.
"""

from __future__ import annotations

import itertools
import math

import torch
from torch import Tensor

from runner.graph.nodes import aten
from runner.graph.passes.decompositions.registry import replaces

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


@replaces(aten.grid_sampler_2d.default)
def _sample_image(x: Tensor, grid: Tensor, interpolation: int, padding: int, align_corners: bool) -> Tensor:
    decomposition = torch._decomp.decomposition_table[aten.grid_sampler_2d.default]
    result: Tensor = decomposition(x, _defined(grid, padding, -1), interpolation, padding, align_corners)
    gives_nan = interpolation == _CUBIC or (interpolation, padding) == (_LINEAR, _ZEROS)
    return torch.where(grid.isfinite().all(-1)[:, None], result, math.nan) if gives_nan else result


def _defined(grid: Tensor, padding: int, edge: int) -> Tensor:
    """Moves the coordinates that the padding cannot place onto one edge of the image."""
    if padding == _ZEROS:
        return grid
    return torch.where(grid.isnan() if padding == _BORDER else ~grid.isfinite(), edge, grid)


@replaces(aten.grid_sampler_3d.default)
def _sample_volume(x: Tensor, grid: Tensor, interpolation: int, padding: int, align_corners: bool) -> Tensor:
    """Computes each result as a weighted sum of the voxels around its point. The grid lists the last axis first."""
    points, sizes = _defined(grid, padding, 1).flatten(1, 3)[:, None], x.shape[2:]
    taps = [_taps(points[..., 2 - axis], sizes[axis], interpolation, padding, align_corners) for axis in range(3)]
    total = x.new_zeros(())
    for corner in itertools.product(*taps):
        positions, weights = zip(*corner, strict=True)
        index, is_inside = torch.zeros((), dtype=torch.int64), torch.ones((), dtype=torch.bool)
        for position, size in zip(positions, sizes, strict=True):
            is_within = (position >= 0) & (position < size)
            index, is_inside = index * size + torch.where(is_within, position, 0).long(), is_inside & is_within
        voxels = x.flatten(2).gather(2, index.expand(-1, x.shape[1], -1))
        total = total + torch.where(is_inside, voxels * math.prod(weights), 0)
    return total.reshape(*x.shape[:2], *grid.shape[1:4])


def _taps(point: Tensor, size: int, interpolation: int, padding: int, align_corners: bool) -> list[tuple[Tensor, ...]]:
    """Returns the positions along one axis that a coordinate between -1 and 1 reads, each with its weight."""
    low, span = (0.0, size - 1) if align_corners else (-0.5, size)
    position = (point + 1) / 2 * span
    if padding == _REFLECTION and span:
        position = span - (position.abs() % (2 * span) - span).abs()
    position = position + low if padding == _ZEROS else (position + low).clamp(0, size - 1)
    if interpolation == _NEAREST:
        return [(position.round(), position.new_ones(()))]
    below = position.floor()
    return [(below, below + 1 - position), (below + 1, position - below)]
