"""Extremes and sorting. PyTorch ranks NaN above every number, and IREE leaves it wherever it happens to be."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor

from runner.graph.nodes import aten
from runner.graph.passes.decompositions.operands import promoted
from runner.graph.passes.decompositions.registry import LATE, replaces

# IREE's sort keeps a row's keys and places on a stack of 32 KiB.
_MAX_SORT_LENGTH = 1024


def _extreme(reduce: Any, x: Tensor, dim: int, keepdim: bool = False) -> Any:
    """The value, and the first place that holds it. IREE's search also fails to compile along a dynamic axis."""
    if not x.dim() or x.dtype == torch.bool:
        return NotImplemented
    best, size = reduce(x, dim, keepdim=True), x.shape[dim]
    positions = torch.arange(size).view(size, *[1] * (x.dim() - 1 - dim % x.dim()))
    is_best = (x == best) | x.isnan() if x.is_floating_point() else x == best
    return best if keepdim else best.squeeze(dim), torch.where(is_best, positions, 2**62).amin(dim, keepdim)


def _arg_extreme(reduce: Any, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim is None:
        return _extreme(reduce, x.reshape(-1), 0)[1].view([1] * x.dim() * keepdim)
    return _extreme(reduce, x, dim, keepdim)[1] if x.dim() else NotImplemented


for _reduce, _both, _arg in ((torch.amax, aten.max, aten.argmax), (torch.amin, aten.min, aten.argmin)):
    LATE[_both.dim] = functools.partial(_extreme, _reduce)
    LATE[_arg.default] = functools.partial(_arg_extreme, _reduce)


@replaces(aten.sort.default, table=LATE)
def _sort(x: Tensor, dim: int = -1, descending: bool = False) -> Any:
    key = x
    if x.is_floating_point():
        key = torch.where(x.isnan(), math.inf, x.double().clamp(max=torch.finfo(torch.float64).max))
    if all(isinstance(size, int) for size in x.shape) and x.shape[dim] <= _MAX_SORT_LENGTH:
        order = aten.sort.default(key, dim, descending)[1]
    else:
        order = _order_by_counting(key.movedim(dim, -1), descending).movedim(-1, dim)
    return x.gather(dim, order), order


def _order_by_counting(key: Tensor, descending: bool) -> Tensor:
    """For rows that are too long for IREE's sort, or of a dynamic size. Both ways take quadratic time."""
    positions = torch.arange(key.shape[-1])
    own, other = key[..., :, None], key[..., None, :]
    is_before = (other > own if descending else other < own) | ((other == own) & (positions < positions[:, None]))
    return torch.where(is_before.sum(-1)[..., None, :] == positions[:, None], positions, 0).sum(-1)


@replaces(aten.sort.stable, table=LATE)
def _stable_sort(x: Tensor, *, stable: bool | None, dim: int = -1, descending: bool = False) -> Any:
    """IREE's only sort is stable, though it does not know this name for it."""
    return _sort(x, dim, descending)


@replaces(aten.topk.default, table=LATE)
def _topk(x: Tensor, count: int, dim: int = -1, largest: bool = True, is_sorted: bool = True) -> Any:
    return tuple(result.narrow(dim, 0, count) for result in _sort(x, dim, largest)) if x.dim() else NotImplemented


@replaces(aten.kthvalue.default, table=LATE)
def _kthvalue(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Any:
    return _picked(x, dim, _sort(x, dim)[1].narrow(dim, k - 1, 1), keepdim)


@replaces(aten.median.dim, table=LATE)
def _median(x: Tensor, dim: int, keepdim: bool = False) -> Any:
    """The lower of the middle two, or a NaN if there is one."""
    values, order = _sort(x, dim)
    last, middle = x.shape[dim] - 1, (x.shape[dim] - 1) // 2
    has_nan = values.narrow(dim, last, 1).isnan() if x.is_floating_point() else torch.zeros((), dtype=torch.bool)
    index = torch.where(has_nan, _extreme(torch.amax, x, dim, True)[1], order.narrow(dim, middle, 1))
    return _picked(x, dim, index, keepdim)


@replaces(aten.nanmedian.dim, table=LATE)
def _nanmedian(x: Tensor, dim: int, keepdim: bool = False) -> Any:
    """The median of the elements that are not NaN. A sort puts those first."""
    if not x.is_floating_point():
        return _median(x, dim, keepdim)
    middle = ((~x.isnan()).long().sum(dim, keepdim=True) - 1).clamp(min=0).div(2, rounding_mode="trunc")
    return _picked(x, dim, _sort(x, dim)[1].gather(dim, middle), keepdim)


def _of_all(median: Any, x: Tensor) -> Any:
    return median(x.reshape(-1), 0)[0]


LATE[aten.median.default] = functools.partial(_of_all, _median)
LATE[aten.nanmedian.default] = functools.partial(_of_all, _nanmedian)


def _picked(x: Tensor, dim: int, index: Tensor, keepdim: bool) -> tuple[Tensor, ...]:
    """The values at the given places along an axis, and those places."""
    return tuple(result if keepdim else result.squeeze(dim) for result in (x.gather(dim, index), index))


@replaces(aten.bucketize.Tensor, aten.bucketize.Scalar)
def _bucketize(x: Tensor | float, boundaries: Tensor, **named: Any) -> Tensor:
    return torch.searchsorted(boundaries, x, **named)


@replaces(aten.searchsorted.Tensor, aten.searchsorted.Scalar)
def _search_sorted_rows(rows: Tensor, x: Tensor | float, *, sorter: Tensor | None = None, **named: Any) -> Any:
    """The sorter is applied here, before the range of every index is checked."""
    return aten.searchsorted.Tensor(*promoted(rows if sorter is None else rows.gather(-1, sorter), x), **named)


@replaces(aten.searchsorted.Tensor, table=LATE)
def _search(rows: Tensor, x: Tensor, *, right: bool = False, side: str | None = None, **named: Any) -> Tensor:
    """It bisects just as PyTorch does, and so agrees with it even on the unsorted rows that verification draws."""
    is_after = torch.gt if right or side == "right" else torch.ge
    wanted, length = x.reshape(-1) if rows.dim() == 1 else x, rows.shape[-1]
    if not isinstance(length, int):  # The number of steps would be dynamic, so it counts the elements before each.
        return (~is_after(rows.unsqueeze(-2), wanted.unsqueeze(-1))).long().sum(-1).reshape(x.shape)
    # Every interval that the search can have reached is a constant. `path` is the number of the one that it has.
    path, starts, stops = torch.zeros(wanted.shape, dtype=torch.int64), torch.full((1,), 0), torch.full((1,), length)
    for _ in range(length.bit_length()):
        middles = (starts + stops) // 2
        pivots = rows.index_select(-1, middles.clamp(max=length - 1))
        path = 2 * path + (~is_after(pivots.gather(-1, path), wanted)).long()
        starts = torch.stack([starts, torch.minimum(middles + 1, stops)], 1).flatten()
        stops = torch.stack([middles, stops], 1).flatten()
    return starts[path].reshape(x.shape)
