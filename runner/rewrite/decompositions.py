"""Which ops are spelled out in simpler ones, and how."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from runner.graph.nodes import aten

# Whole, these become our kernels.
_KEPT = (aten.linear.default, aten.scaled_dot_product_attention.default)
# PyTorch leaves these whole, and IREE cannot lower them.
_ADDED = (aten.upsample_bilinear2d.vec, aten.upsample_bilinear2d.default)


def table() -> dict[Any, Callable[..., Any]]:
    table: dict[Any, Callable[..., Any]] = torch.export.default_decompositions().materialize()
    for op in _KEPT:
        table.pop(op, None)
    table |= torch._decomp.get_decompositions(_ADDED)
    table[aten._native_batch_norm_legit_no_training.default] = _batch_norm
    table[aten.fmod.Scalar] = lambda x, divisor: aten.fmod.Tensor(
        x, x.new_full((), divisor, dtype=torch.result_type(x, divisor))
    )
    return table


def _batch_norm(
    x: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    mean: torch.Tensor,
    variance: torch.Tensor,
    momentum: float,
    epsilon: float,
) -> tuple[torch.Tensor, ...]:
    """One constant scale and one constant shift, the form that folds into a convolution."""
    wide = torch.promote_types(x.dtype, torch.float32)
    scale = torch.rsqrt(variance.to(wide) + epsilon) * (1 if weight is None else weight)
    shift = (0 if bias is None else bias) - mean * scale
    per_channel = (-1,) + (1,) * (x.dim() - 2)
    return (x * scale.view(per_channel) + shift.view(per_channel)).to(x.dtype), x.new_empty(0), x.new_empty(0)
