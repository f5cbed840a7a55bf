"""Which ops are spelled out in simpler ones, and how."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from runner.graph.nodes import aten

# Whole, these become our kernels.
_KEPT = (aten.linear.default, aten.scaled_dot_product_attention.default)
# PyTorch leaves these whole, and IREE cannot lower them.
_ADDED = (aten.upsample_bilinear2d.vec, aten.upsample_bilinear2d.default)


def table(also: Sequence[str] = ()) -> dict[Any, Callable[..., Any]]:
    table = _defaults()
    for op in _KEPT:
        table.pop(op, None)
    table |= torch._decomp.get_decompositions(_ADDED)
    table[aten._native_batch_norm_legit_no_training.default] = _batch_norm
    table[aten.fmod.Scalar] = lambda x, divisor: aten.fmod.Tensor(
        x, x.new_full((), divisor, dtype=torch.result_type(x, divisor))
    )
    if also:
        ops = [operator.attrgetter(name)(torch.ops) for name in also]
        table |= _primitives() | {op: _not_within_itself(of_pytorch(op)) for op in ops}
    return table


def of_pytorch(op: Any) -> Any:
    """PyTorch's decomposition of an op, or None. A view has none that is simpler."""
    if getattr(op, "is_view", True):
        return None
    return torch._decomp.decomposition_table.get(op) or _defaults().get(op)


def _defaults() -> dict[Any, Callable[..., Any]]:
    return torch.export.default_decompositions().materialize()


def _primitives() -> dict[Any, Callable[..., Any]]:
    """PyTorch's references bottom out in `prims`, of which IREE has few. Each has a twin in ATen."""
    packets = (getattr(torch.ops.prims, name) for name in torch.ops.prims)
    return {packet.default: _not_within_itself(packet.impl_aten) for packet in packets if hasattr(packet, "impl_aten")}


def _not_within_itself(decomposition: Callable[..., Any]) -> Callable[..., Any]:
    """An op's reference may lead back to the op by way of a primitive, and is then left as it is."""
    is_running = False

    def guarded(*args: Any, **kwargs: Any) -> Any:
        nonlocal is_running
        if is_running:
            return NotImplemented
        is_running = True
        try:
            return decomposition(*args, **kwargs)
        finally:
            is_running = False

    return guarded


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
