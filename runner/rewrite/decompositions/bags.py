"""`nn.EmbeddingBag`, as a lookup of every row and a scatter of the rows into their bags."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn import functional

from runner.graph.nodes import aten
from runner.rewrite.decompositions.registry import replaces

_SUM, _MEAN, _MAX = range(3)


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
    """The op's three other results serve only its gradient, and `functional.embedding_bag` drops them."""
    rows = functional.embedding(indices, table)
    rows = rows if per_sample_weights is None else rows * per_sample_weights[:, None]
    count, length = offsets.shape[0] - include_last_offset, indices.shape[0]
    # A row's bag is the last that starts at or before it.
    starts = _counts(offsets.long().clamp(0, length), length + 1)
    bags = starts.cumsum(0)[:length] - 1
    if padding_idx is not None:  # Padding goes to one more bag, as do the rows after a last offset.
        bags = torch.where(indices == padding_idx % table.shape[0], count, bags)
    sizes = _counts(bags, count + 1)[:, None]
    pooled = rows.new_full((count + 1, table.shape[1]), -math.inf if mode == _MAX else 0)
    if mode == _MAX:
        pooled = torch.where(sizes > 0, pooled.scatter_reduce(0, bags[:, None].expand(rows.shape), rows, "amax"), 0)
    else:
        pooled = pooled.index_put((bags,), rows, accumulate=True)
    pooled = pooled / sizes.clamp(min=1) if mode == _MEAN else pooled
    return pooled[:count].clone(), *(offsets.new_empty(0) for _ in range(3))


def _counts(places: Tensor, size: int) -> Tensor:
    """How often each place occurs."""
    return places.new_zeros(size).scatter_add(0, places, torch.ones_like(places))
