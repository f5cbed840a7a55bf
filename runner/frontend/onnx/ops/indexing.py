"""Translates the ops that read or write at a tensor of indices. ONNX counts a negative index from the end."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from runner.frontend.onnx.ops.movement import along
from runner.frontend.onnx.ops.table import op
from runner.frontend.onnx.values import OnnxValue, Untranslatable
from runner.graph.ops.opaque import expanded, narrowed, reshaped

_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}


@op("Gather")
def gather(x: Tensor, indices: OnnxValue, *, axis: int = 0) -> Tensor:
    if (position := indices.number()) is not None:
        return x.select(axis, position)
    # PyTorch reads an index with no axes as a Python number, which cannot be traced.
    index, axis = indices.tensor.long(), axis % x.dim()
    return along(x, axis, index) if index.dim() else along(x, axis, index.reshape(1)).squeeze(axis)


@op("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return x.gather(axis, _wrapped(indices, x.shape[axis]))


@op("GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    indexed = batch_dims + indices.shape[-1]
    matrix = reshaped(x, (math.prod(x.shape[:indexed]), math.prod(x.shape[indexed:])))
    result = matrix.index_select(0, _flat_indices(indices, x.shape[:indexed], batch_dims))
    return reshaped(result, (*indices.shape[:-1], *x.shape[indexed:]))


@op("ScatterElements", "Scatter")
def scatter_elements(x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none") -> Tensor:
    indices = _wrapped(indices, x.shape[axis])
    if reduction == "none":
        return x.scatter(axis, indices, updates)
    if reduction not in _REDUCTIONS:
        raise Untranslatable(f"the reduction `{reduction}`")
    return x.scatter_reduce(axis, indices, updates, _REDUCTIONS[reduction])


@op("ScatterND")
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    rank = indices.shape[-1]
    rows = _flat_indices(indices, x.shape[:rank], 0)
    matrix = reshaped(x, (math.prod(x.shape[:rank]), math.prod(x.shape[rank:])))
    updates = reshaped(updates, (rows.shape[0], matrix.shape[1]))
    rows = expanded(reshaped(rows, (-1, 1)), updates.shape)
    return reshaped(scatter_elements(matrix, rows, updates, reduction=reduction), x.shape)


@op("ReverseSequence")
def reverse_sequence(x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0) -> Tensor:
    x = x.transpose(0, time_axis)
    times = torch.arange(x.shape[0]).unsqueeze(1)
    sources = torch.where(times < lengths, lengths - 1 - times, times)
    return x[sources, torch.arange(x.shape[1])].transpose(0, time_axis)


@op("TopK")
def top_k(x: Tensor, k: int, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Tensor, Tensor]:
    """Uses a sort, which in PyTorch and IREE keeps ties in order as ONNX requires. `torch.topk` does not."""
    values, indices = torch.sort(x, dim=axis, descending=bool(largest))
    torch._check(k <= x.shape[axis])
    return narrowed(values, axis, 0, k), narrowed(indices, axis, 0, k)


def _wrapped(indices: Tensor, size: int) -> Tensor:
    indices = indices.long()
    return torch.where(indices < 0, indices + size, indices)


def _flat_indices(indices: Tensor, sizes: Sequence[int], batch_dims: int) -> Tensor:
    """Flattens each tuple of indices into one index, because IREE cannot take several if sizes are dynamic."""
    batches, count = math.prod(sizes[:batch_dims]), math.prod(indices.shape[batch_dims:-1])
    rows, is_valid = torch.arange(batches).unsqueeze(1), torch.ones((), dtype=torch.bool)
    for index, size in zip(
        reshaped(indices, (batches, count, indices.shape[-1])).unbind(2), sizes[batch_dims:], strict=True
    ):
        rows, is_valid = rows * size + _wrapped(index, size), is_valid & (index >= -size) & (index < size)
    # An index beyond its own axis could still name a row. It must fail the range check instead.
    return reshaped(torch.where(is_valid, rows, math.prod(sizes)), [-1])
