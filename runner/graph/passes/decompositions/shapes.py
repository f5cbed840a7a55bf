"""Decomposes padding, concatenation, resizing and the distances between rows."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from runner.graph.nodes import aten
from runner.graph.passes.decompositions.registry import LATE, replaces


@replaces(aten.constant_pad_nd.default)
def _pad_or_crop(x: Tensor, pads: Sequence[int], value: float = 0) -> Any:
    """Turns negative padding, which IREE does not accept, into slices."""
    crops = [-pad if isinstance(pad, int) and pad < 0 else 0 for pad in pads]
    if not any(crops):
        return NotImplemented
    x = aten.constant_pad_nd(x, [pad + crop for pad, crop in zip(pads, crops, strict=True)], value)
    for axis, (before, after) in enumerate(zip(crops[::2], crops[1::2], strict=True), start=1):
        x = x.narrow(-axis, before, x.shape[-axis] - before - after)
    return x.clone(memory_format=torch.contiguous_format)


@replaces(aten.cat.default, table=LATE)
def _cat(parts: Sequence[Tensor], dim: int = 0) -> Any:
    """Promotes the operands to one dtype first, because IREE's own conversion treats uint8 as signed."""
    dtype = functools.reduce(torch.promote_types, (part.dtype for part in parts))
    if all(part.dtype == dtype for part in parts):
        return NotImplemented
    return torch.cat([part.to(dtype) for part in parts], dim)


@replaces(aten._cdist_forward.default)
def _cdist(a: Tensor, b: Tensor, order: float, compute_mode: int | None) -> Any:
    return torch.linalg.vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), order, dim=-1)


@replaces(aten._pdist_forward.default)
def _pdist(x: Tensor, order: float = 2) -> Any:
    first, second = torch.triu_indices(len(x), len(x), 1)
    return torch.linalg.vector_norm(x[first] - x[second], order, dim=-1)


@replaces(aten.resize.default)
def _resized(x: Tensor, size: Sequence[int], *, memory_format: Any = None) -> Any:
    """Resizes a tensor and fills any new elements, which PyTorch leaves undefined, with zeros."""
    return aten.constant_pad_nd(x.reshape(-1), [0, math.prod(size) - x.numel()]).reshape(size)


@replaces(aten.resize_as.default)
def _resized_as(x: Tensor, other: Tensor, *, memory_format: Any = None) -> Any:
    return _resized(x, other.shape)
