"""Decomposes the grouped matmul of a mixture of experts."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from runner.graph.nodes import aten
from runner.graph.passes.decompositions.registry import FOREIGN, replaces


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
