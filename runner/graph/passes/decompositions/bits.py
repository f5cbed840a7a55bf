"""Decomposes ops into integer ops on a float's bits, which see the denormals that IREE's CPU code flushes to zero."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from runner.graph.nodes import aten
from runner.graph.passes.decompositions.operands import promoted
from runner.graph.passes.decompositions.registry import LATE, replaces

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def _bits(x: Tensor) -> Tensor:
    return _viewed(x, _INTEGERS[x.itemsize])


def _viewed(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Reinterprets the bits as another dtype. It flattens first, because IREE's compiler crashes on a scalar here."""
    return x.reshape(-1).view(dtype).reshape(x.shape)


@replaces(aten.nextafter.default, table=LATE)
def _next_after(x: Tensor, target: Tensor) -> Any:
    """Adds or subtracts 1 from the bits, since floats of one sign are ordered like their bit patterns."""
    x, target = promoted(x, target)
    own, other, sign = _bits(x), _bits(target), torch.iinfo(_INTEGERS[x.itemsize]).min
    magnitude, target_magnitude = own & ~sign, other & ~sign
    moved = torch.where((magnitude < target_magnitude) & ((own ^ other) >= 0), own + 1, own - 1)
    moved = torch.where(magnitude == 0, (other & sign) + 1, moved)
    moved = torch.where((own == other) | ((magnitude | target_magnitude) == 0), other, moved)
    return torch.where(x.isnan() | target.isnan(), math.nan, _viewed(moved, x.dtype))


@replaces(aten.frexp.Tensor, table=LATE)
def _frexp(x: Tensor) -> tuple[Tensor, Tensor]:
    limits = torch.finfo(x.dtype)
    unit, half = round(1 / limits.eps), _bits(torch.full((), 0.5, dtype=x.dtype))
    field = _bits(x) & _bits(torch.full((), math.inf, dtype=x.dtype))
    fraction, exponent = _viewed(_bits(x) - field + half, x.dtype), (field - half).div(unit, rounding_mode="trunc")
    is_ordinary = (x.abs() >= limits.tiny) & (x.abs() < math.inf)
    return torch.where(is_ordinary, fraction, x), torch.where(is_ordinary, exponent, 0).int()
