"""What a mixture of experts routes its tokens with."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from runner.graph.nodes import aten
from runner.graph.passes.decompositions.registry import FOREIGN, replaces


@replaces(aten.histc.default)
def _histogram(x: Tensor, bins: int = 100, low: float = 0, high: float = 0) -> Any:
    if low == high:  # The range is then the data's.
        return NotImplemented
    x = x.reshape(-1, 1)
    places = ((x - low) * bins / (high - low)).floor().clamp(max=bins - 1)
    return ((places == torch.arange(bins)) & (x <= high)).sum(0).to(x.dtype)


@replaces("transformers.grouped_mm_fallback", table=FOREIGN)
@replaces(aten._grouped_mm.default)
def _grouped_product(x: Tensor, matrices: Tensor, ends: Tensor | None = None, *others: Any) -> Any:
    """Each matrix times its own run of rows. The runs depend on the data, so every matrix takes every row."""
    if (x.dim(), matrices.dim()) != (2, 3) or ends is None or any(other is not None for other in others):
        return NotImplemented
    rows, result = torch.arange(x.shape[0])[:, None], x.new_zeros(())
    for group in reversed(range(matrices.shape[0])):
        result = torch.where(rows < ends[group], x @ matrices[group], result)
    return result
