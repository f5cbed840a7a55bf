"""Decomposes the ops that IREE or PyTorch's decompositions get right only for floats."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from runner.graph.nodes import aten
from runner.graph.passes.decompositions.registry import LATE, replaces


@replaces(aten.addmm.default, aten.addbmm.default, table=LATE)
def _addmm(bias: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Any:
    if a.is_floating_point():
        return NotImplemented
    matmul = a @ b if a.dim() == 2 else (a @ b).sum(0)
    return bias * int(beta) + matmul * int(alpha)


@replaces(aten.linspace.Tensor_Tensor, aten.linspace.Tensor_Scalar, aten.linspace.Scalar_Tensor)
def _linspace(start: Any, end: Any, steps: int, *, dtype: torch.dtype | None = None, **named: Any) -> Any:
    """Computes integers in float64 from the nearer end, as PyTorch does. Any other way can be off by one."""
    if dtype is None or dtype.is_floating_point or dtype.is_complex or steps < 2:
        return torch._decomp.decomposition_table[aten.linspace.default](start, end, steps, dtype=dtype, **named)
    start, end = (x.to(dtype).double() if isinstance(x, Tensor) else float(int(x)) for x in (start, end))
    step, numbers = (end - start) / (steps - 1), torch.arange(steps, dtype=torch.float64)
    return torch.where(numbers < steps // 2, start + step * numbers, end - step * (steps - 1 - numbers)).to(dtype)


@replaces(aten.scatter_reduce.two, table=LATE)
def _scatter_mean(x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True) -> Any:
    """Rounds an integer mean down, as PyTorch does. IREE would round it towards zero."""
    if reduce != "mean" or x.is_floating_point():
        return NotImplemented
    total = x.scatter_reduce(dim, index, source, "sum", include_self=include_self)
    count = (x * 0 + int(include_self)).scatter_add(dim, index, torch.ones_like(source))
    return LATE[aten.div.Tensor_mode](total, count.clamp(min=1), rounding_mode="floor")


@replaces(aten.index_put.default, table=LATE)
def _put_booleans(x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False) -> Any:
    """Accumulates booleans as integers, because in IREE true plus true is false."""
    if x.dtype != torch.bool or not accumulate:
        return NotImplemented
    return aten.index_put(x.int(), indices, values.int(), True)
