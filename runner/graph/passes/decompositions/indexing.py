"""Decomposes writes through masks, and the forms of gather and scatter that IREE lacks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from runner.graph.nodes import aten
from runner.graph.passes.decompositions.registry import replaces


@replaces(aten.index_put.default)
def _put_under_mask(x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False) -> Any:
    """Writes through a mask with `where`. IREE can mistake a mask for indices, and write outside the tensor."""
    *skipped, mask = indices
    if mask is None or mask.dtype != torch.bool or any(index is not None for index in skipped):
        return NotImplemented
    axis, trailing = len(skipped), x.dim() - len(skipped) - mask.dim()
    values = values.reshape((1,) * (axis + 1 + trailing - values.dim()) + values.shape).to(x.dtype)
    if statically_known_true(values.shape[axis] == 1):
        values = values.unflatten(axis, (1,) * mask.dim())
    elif statically_known_true(values.shape[axis] == 0):
        return x.clone()
    else:  # The nth selected element takes the nth value.
        aten._assert_async.msg(mask.sum() == values.shape[axis], "a mask does not select one element for each value")
        values = values.index_select(axis, (mask.flatten().cumsum(0) - 1).clamp(min=0)).unflatten(axis, mask.shape)
    return torch.where(mask.reshape(mask.shape + (1,) * trailing), x + values if accumulate else values, x)


@replaces(aten.scatter.reduce, aten.scatter.value_reduce)
def _scatter(x: Tensor, dim: int, index: Tensor, source: Tensor | float, *, reduce: str) -> Tensor:
    values = source if isinstance(source, Tensor) else x.new_full(index.shape, source)
    return x.scatter_reduce(dim, index.long(), values, {"add": "sum", "multiply": "prod"}[reduce])


@replaces(aten.index_reduce.default)
def _index_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    rows, source = torch.atleast_1d(x, source)
    positions = index.long().view(-1, *[1] * (rows.dim() - 1 - dim % rows.dim())).expand(source.shape)
    reduced: Tensor = rows.scatter_reduce(dim, positions, source, reduce, include_self=include_self)
    return reduced.reshape(x.shape)


@replaces(aten.take.default)
def _take(x: Tensor, index: Tensor) -> Tensor:
    """Indexes with a vector. PyTorch's decomposition turns a scalar index into a number, which cannot be traced."""
    return x.reshape(-1)[index.reshape(-1)].reshape(index.shape)


@replaces(aten.put.default)
def _put(x: Tensor, index: Tensor, values: Tensor, accumulate: bool = False) -> Tensor:
    return x.reshape(-1).index_put((index.reshape(-1),), values.reshape(-1), accumulate).reshape(x.shape)


@replaces(aten.masked_scatter.default)
def _masked_scatter(x: Tensor, mask: Tensor, values: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    if not values.numel():
        return x.clone()
    positions = (mask.reshape(-1).cumsum(0) - 1).clamp(0, values.numel() - 1)
    return torch.where(mask, values.reshape(-1)[positions].reshape(x.shape), x)


@replaces(aten.diagonal_scatter.default)
def _diagonal_scatter(x: Tensor, values: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    return _put(x, _flat_positions(x).diagonal(offset, dim1, dim2), values)


@replaces(aten.as_strided_scatter.default)
def _as_strided_scatter(x: Tensor, values: Tensor, *layout: Any) -> Any:
    if not x.is_contiguous() or x.storage_offset():
        return NotImplemented
    return _put(x, _flat_positions(x).as_strided(*layout), values)


def _flat_positions(x: Tensor) -> Tensor:
    """Returns each element's position in row-major order."""
    return torch.arange(x.numel()).view(x.shape)


@replaces(aten.nonzero_static.default)
def _nonzero_static(x: Tensor, *, size: int, fill_value: int = -1) -> Any:
    if not x.numel() or not x.dim():
        return torch.full((size, x.dim()), fill_value)
    is_set = x.reshape(-1) != 0
    # The zeros, and the nonzeros beyond the first `size`, all go to an extra row, which is dropped.
    rows = torch.where(is_set, is_set.cumsum(0) - 1, size).clamp(max=size)
    positions = torch.full((size + 1,), -1).index_put((rows,), _flat_positions(is_set))[:size]
    coordinates = [positions // math.prod(x.shape[axis + 1 :]) % x.shape[axis] for axis in range(x.dim())]
    return torch.where(positions[:, None] < 0, fill_value, torch.stack(coordinates, 1))


@replaces(aten.histc.default)
def _histogram(x: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    """Counts the elements in each bin. Equal bounds mean the data's range, which is widened if it is a point."""
    x = x.reshape(-1)
    low, high = (x.amin(), x.amax()) if min == max and x.numel() else (x.new_full((), min), x.new_full((), max))
    low, high = torch.where(low == high, low - 1, low), torch.where(low == high, high + 1, high)
    is_within = (x >= low) & (x <= high)
    positions = torch.where(is_within, (x - low) * bins / (high - low), 0).long().clamp(max=bins - 1)
    return torch.zeros(bins, dtype=torch.int64).index_put((positions,), is_within.long(), accumulate=True).to(x.dtype)
