"""Decomposes max, min and sorting. PyTorch ranks NaN above every number, while IREE leaves it wherever it is."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor

from runner.graph.nodes import aten
from runner.graph.passes.decompositions.operands import promoted
from runner.graph.passes.decompositions.registry import LATE, replaces

# IREE's sort keeps a row's keys and indices on a stack of 32 KiB.
_MAX_SORT_LENGTH = 1024


def _extreme(reduce: Any, x: Tensor, dim: int, keepdim: bool = False) -> Any:
    """Returns the extreme value and its first index. IREE's argmax also fails to compile along a dynamic axis."""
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
    """Sorts by comparing all pairs, for rows too long or too dynamic for IREE's sort. That is quadratic too."""
    positions = torch.arange(key.shape[-1])
    own, other = key[..., :, None], key[..., None, :]
    is_before = (other > own if descending else other < own) | ((other == own) & (positions < positions[:, None]))
    return torch.where(is_before.sum(-1)[..., None, :] == positions[:, None], positions, 0).sum(-1)


@replaces(aten.sort.stable, table=LATE)
def _stable_sort(x: Tensor, *, stable: bool | None, dim: int = -1, descending: bool = False) -> Any:
    """Uses the plain sort. IREE's only sort is stable, but IREE does not know this overload."""
    return _sort(x, dim, descending)


@replaces(aten.topk.default, table=LATE)
def _topk(x: Tensor, count: int, dim: int = -1, largest: bool = True, is_sorted: bool = True) -> Any:
    return tuple(result.narrow(dim, 0, count) for result in _sort(x, dim, largest)) if x.dim() else NotImplemented


@replaces(aten.kthvalue.default, table=LATE)
def _kthvalue(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Any:
    return _picked(x, dim, _sort(x, dim)[1].narrow(dim, k - 1, 1), keepdim)


@replaces(aten.median.dim, table=LATE)
def _median(x: Tensor, dim: int, keepdim: bool = False) -> Any:
    """Returns the lower of the two middle elements, or a NaN if there is one."""
    values, order = _sort(x, dim)
    last, middle = x.shape[dim] - 1, (x.shape[dim] - 1) // 2
    has_nan = values.narrow(dim, last, 1).isnan() if x.is_floating_point() else torch.zeros((), dtype=torch.bool)
    index = torch.where(has_nan, _extreme(torch.amax, x, dim, True)[1], order.narrow(dim, middle, 1))
    return _picked(x, dim, index, keepdim)


@replaces(aten.nanmedian.dim, table=LATE)
def _nanmedian(x: Tensor, dim: int, keepdim: bool = False) -> Any:
    """Returns the median of the elements that are not NaN, which a sort puts first."""
    if not x.is_floating_point():
        return _median(x, dim, keepdim)
    middle = ((~x.isnan()).long().sum(dim, keepdim=True) - 1).clamp(min=0).div(2, rounding_mode="trunc")
    return _picked(x, dim, _sort(x, dim)[1].gather(dim, middle), keepdim)


LATE[aten.median.default] = lambda x: _median(x.reshape(-1), 0)[0]
LATE[aten.nanmedian.default] = lambda x: _nanmedian(x.reshape(-1), 0)[0]


def _picked(x: Tensor, dim: int, index: Tensor, keepdim: bool) -> tuple[Tensor, ...]:
    """Returns the values at the given indices along an axis, and those indices."""
    return tuple(result if keepdim else result.squeeze(dim) for result in (x.gather(dim, index), index))


@replaces(aten.bucketize.Tensor, aten.bucketize.Scalar)
def _bucketize(x: Tensor | float, boundaries: Tensor, **named: Any) -> Tensor:
    return torch.searchsorted(boundaries, x, **named)


@replaces(aten.searchsorted.Tensor, aten.searchsorted.Scalar)
def _search_sorted_rows(rows: Tensor, x: Tensor | float, *, sorter: Tensor | None = None, **named: Any) -> Any:
    """Applies the sorter early, so that its indices get a range check like all others."""
    return aten.searchsorted.Tensor(*promoted(rows if sorter is None else rows.gather(-1, sorter), x), **named)


@replaces(aten.searchsorted.Tensor, table=LATE)
def _search(rows: Tensor, x: Tensor, *, right: bool = False, side: str | None = None, **named: Any) -> Tensor:
    """Bisects exactly as PyTorch does, and so agrees with it even on the unsorted rows that verification generates."""
    is_after = torch.gt if right or side == "right" else torch.ge
    wanted, length = x.reshape(-1) if rows.dim() == 1 else x, rows.shape[-1]
    if not isinstance(length, int):  # A bisection would need a dynamic number of steps, so count instead.
        return (~is_after(rows.unsqueeze(-2), wanted.unsqueeze(-1))).long().sum(-1).reshape(x.shape)
    # The intervals that the search can reach are constants. `path` is the number of the one that it has reached.
    path, starts, stops = torch.zeros(wanted.shape, dtype=torch.int64), torch.full((1,), 0), torch.full((1,), length)
    for _ in range(length.bit_length()):
        middles = (starts + stops) // 2
        pivots = rows.index_select(-1, middles.clamp(max=length - 1))
        path = 2 * path + (~is_after(pivots.gather(-1, path), wanted)).long()
        starts = torch.stack([starts, torch.minimum(middles + 1, stops)], 1).flatten()
        stops = torch.stack([middles, stops], 1).flatten()
    return starts[path].reshape(x.shape)
