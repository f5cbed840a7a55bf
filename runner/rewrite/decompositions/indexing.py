"""Writing through masks, and the spellings of scatter and search that IREE lacks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from runner.graph.nodes import aten
from runner.rewrite.decompositions.registry import replaces


@replaces(aten.index_put.default)
def _put_under_mask(x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False) -> Any:
    """IREE can take a mask for a list of addresses, and write outside the tensor."""
    *skipped, mask = indices
    if mask is None or mask.dtype != torch.bool or any(index is not None for index in skipped):
        return NotImplemented
    axis, trailing = len(skipped), x.dim() - len(skipped) - mask.dim()
    values = values.reshape((1,) * (axis + 1 + trailing - values.dim()) + values.shape).to(x.dtype)
    if statically_known_true(values.shape[axis] == 1):
        values = values.unflatten(axis, (1,) * mask.dim())
    elif statically_known_true(values.shape[axis] == 0):
        return x.clone()
    else:  # The nth selected place takes the nth value.
        aten._assert_async.msg(mask.sum() == values.shape[axis], "a mask does not select one place for each value")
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
    places = index.long().view(-1, *[1] * (x.dim() - 1 - dim % x.dim())).expand(source.shape)
    return x.scatter_reduce(dim, places, source, reduce, include_self=include_self)


@replaces(aten.searchsorted.Tensor)
def _search(
    rows: Tensor,
    x: Tensor,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    """A value's place is the number of elements before it, in whatever order they are stored."""
    rows, x = rows if rows.dim() == 1 else rows.unsqueeze(-2), x.unsqueeze(-1)
    is_after = rows > x if right or side == "right" else rows >= x
    return (~is_after).sum(-1, dtype=torch.int32 if out_int32 else torch.int64)
