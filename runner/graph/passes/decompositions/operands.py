"""Applies PyTorch's type promotion to the operands of an op."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def promoted(a: Any, b: Any) -> tuple[Tensor, Tensor]:
    """Returns both operands as tensors of the dtype that PyTorch computes them in."""
    dtype = torch.result_type(a, b)
    first, second = (x.to(dtype) if isinstance(x, Tensor) else torch.full((), x, dtype=dtype) for x in (a, b))
    return first, second


def floating(x: Tensor) -> Tensor:
    return x if x.is_floating_point() or x.is_complex() else x.float()
