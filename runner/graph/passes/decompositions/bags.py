"""Decomposes ops on runs of rows, as in `nn.EmbeddingBag` or a mixture of experts, and an embedding's `max_norm`."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from runner.graph.nodes import aten
from runner.graph.passes.decompositions.registry import FOREIGN, replaces

_SUM, _MEAN, _MAX = range(3)
_REDUCTIONS: dict[str, tuple[Any, float]] = {
    "sum": (torch.sum, 0),
    "mean": (torch.sum, 0),
    "prod": (torch.prod, 1),
    "max": (torch.amax, -math.inf),
    "min": (torch.amin, math.inf),
}


@replaces(aten.embedding_bag.default, aten.embedding_bag.padding_idx)
def _embedding_bag(
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> tuple[Tensor, ...]:
    """Looks up every row and scatters it into its bag. The last three results serve only gradients, and are empty."""
    rows = functional.embedding(indices, table)
    rows = rows if per_sample_weights is None else rows * per_sample_weights[:, None]
    count, length = offsets.shape[0] - include_last_offset, indices.shape[0]
    # A row's bag is the last that starts at or before it.
    starts = _bincount(offsets.long().clamp(0, length), length + 1)
    bags = starts.cumsum(0)[:length] - 1
    if padding_idx is not None:  # Padding goes to an extra bag, as do the rows after the last offset.
        bags = torch.where(indices == padding_idx % table.shape[0], count, bags)
    sizes = _bincount(bags, count + 1)[:, None]
    pooled = rows.new_full((count + 1, table.shape[1]), -math.inf if mode == _MAX else 0)
    if mode == _MAX:
        pooled = torch.where(sizes > 0, pooled.scatter_reduce(0, bags[:, None].expand(rows.shape), rows, "amax"), 0)
    else:
        pooled = pooled.index_put((bags,), rows, accumulate=True)
    pooled = pooled / sizes.clamp(min=1) if mode == _MEAN else pooled
    return pooled[:count].clone(), *(offsets.new_empty(0) for _ in range(3))


@replaces(aten.segment_reduce.default)
def _reduce_segments(
    x: Tensor,
    reduce: str,
    *,
    lengths: Tensor | None = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    initial: float | None = None,
    **named: Any,
) -> Tensor:
    """Masks the whole axis for each segment, so the work is the number of segments times the axis's length."""
    if lengths is not None:
        offsets = functional.pad(lengths.cumsum(-1), (1, 0))
    assert offsets is not None
    axis, positions = axis % x.dim(), torch.arange(x.shape[axis])
    is_member = (offsets[..., :-1, None] <= positions) & (positions < offsets[..., 1:, None])
    is_member = is_member.reshape(*is_member.shape, *[1] * (x.dim() - 1 - axis))
    reduction, neutral = _REDUCTIONS[reduce]
    members = torch.where(is_member, x.unsqueeze(axis), neutral)
    first = (0, 0) * (x.dim() - 1 - axis) + (1, 0)
    result: Tensor = reduction(functional.pad(members, first, value=neutral if initial is None else initial), axis + 1)
    if reduce != "mean":
        return result
    sizes = is_member.sum(axis + 1)
    return result / (sizes if initial is None else sizes.clamp(min=1))


def _bincount(positions: Tensor, size: int) -> Tensor:
    """Returns how often each position from 0 to size - 1 occurs."""
    return positions.new_zeros(size).scatter_add(0, positions, torch.ones_like(positions))


@replaces(aten.embedding_renorm.default)
def _embedding_renorm(table: Tensor, indices: Tensor, limit: float, order: float) -> Tensor:
    """Scales down the rows whose norm exceeds the limit, but only those that are looked up."""
    is_used = _bincount(indices.reshape(-1).long() % table.shape[0], table.shape[0])[:, None] > 0
    norms = torch.linalg.vector_norm(table, order, dim=1, keepdim=True)
    return torch.where(is_used & (norms > limit), table * (limit / (norms + 1e-7)), table)


@replaces("transformers.grouped_mm_fallback", table=FOREIGN)
@replaces(aten._grouped_mm.default)
def _grouped_mm(x: Tensor, matrices: Tensor, ends: Tensor | None = None, *others: Any) -> Any:
    """Multiplies each run of rows by its matrix. The runs depend on the data, so every matrix gets every row."""
    if (x.dim(), matrices.dim()) != (2, 3) or ends is None or any(other is not None for other in others):
        return NotImplemented
    rows, result = torch.arange(x.shape[0])[:, None], x.new_zeros(())
    for group in reversed(range(matrices.shape[0])):
        result = torch.where(rows < ends[group], x @ matrices[group], result)
    return result
