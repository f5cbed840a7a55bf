"""Decomposes ops that contain a long sum into `sum`, `mm` and `bmm`, which `graph.passes.sums` then makes accurate.

This happens after fusion, and so only to ops that no kernel of tankrun's took. A call whose sums are short is kept.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from runner.graph.nodes import aten
from runner.graph.passes.decompositions.registry import AS_SUMS, replaces

SHORT = 64
"""A serial sum of up to this many terms is off by less than 1e-6, even where they all round the same way."""
SHORT_K = 1024
"""A matmul with K up to this may accumulate serially, which is about what a BLAS does."""


def axes_of(x: Tensor, dim: Sequence[int] | None) -> list[int]:
    """Returns the axes that a reduction's `dim` names, in ascending order."""
    return sorted(axis % x.dim() for axis in dim or range(x.dim())) if x.dim() else []


def is_short(x: Tensor, axes: Sequence[int]) -> bool:
    """Returns whether a sum over those axes is short at every size, or the tensor is empty."""
    return statically_known_true(_count(x, axes) <= SHORT) or statically_known_true(x.numel() == 0)


def widened(x: Tensor) -> Tensor:
    """Casts a 16-bit tensor to float32, which is the type that PyTorch accumulates it in."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _count(x: Tensor, axes: Sequence[int]) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def _moments(x: Tensor, axes: list[int], correction: float = 0) -> tuple[Tensor, Tensor]:
    """Returns the variance and the mean. The variance is taken about the mean, as E[x*x] - E[x]*E[x] would cancel.

    The mean is taken about the first element. That makes it exact for a constant, which a norm must turn into zeros.
    """
    first = x
    for axis in axes:
        first = first.narrow(axis, 0, 1)
    mean = first + (x - first).sum(axes, keepdim=True) / _count(x, axes)
    divisor = (torch.full((), _count(x, axes), dtype=x.dtype) - correction).clamp(min=0)
    return ((x - mean) * (x - mean)).sum(axes, keepdim=True) / divisor, mean


@replaces(aten.mean.default, aten.mean.dim, table=AS_SUMS)
def _mean(x: Tensor, dim: Sequence[int] | None = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    if is_short(x, axes := axes_of(x, dim)):
        return NotImplemented
    return widened(x.to(dtype or x.dtype)).sum(axes, keepdim) / _count(x, axes)


@replaces(aten.var_mean.correction, table=AS_SUMS)
def _variance_and_mean(
    x: Tensor, dim: Sequence[int] | None = None, *, correction: float | None = None, keepdim: bool = False
) -> Any:
    if is_short(x, axes := axes_of(x, dim)):
        return NotImplemented
    moments = _moments(widened(x), axes, 1 if correction is None else correction)
    return tuple(moment if keepdim else moment.squeeze(axes) for moment in moments)


@replaces(aten.var.correction, table=AS_SUMS)
def _variance(*arguments: Any, **named: Any) -> Any:
    moments = _variance_and_mean(*arguments, **named)
    return moments if moments is NotImplemented else moments[0]


@replaces(aten.linalg_vector_norm.default, table=AS_SUMS)
def _norm(
    x: Tensor, ord: float = 2, dim: Sequence[int] | None = None, keepdim: bool = False, *, dtype: Any = None
) -> Any:
    """Decomposes a long norm, and also a short one of a finite order other than 1 or 2, which IREE cannot compile."""
    if (is_short(x, axes := axes_of(x, dim)) and ord in (1, 2)) or math.isinf(ord):
        return NotImplemented
    x = widened(x.to(dtype or x.dtype))
    if ord in (0, 1):
        return (x.abs() if ord else (x != 0).to(x.dtype)).sum(axes, keepdim)
    return (x * x).sum(axes, keepdim).sqrt() if ord == 2 else (x.abs() ** ord).sum(axes, keepdim) ** (1 / ord)


def _softmax(is_logarithm: bool, x: Tensor, dim: int, half_to_float: bool) -> Any:
    if is_short(x, axes := axes_of(x, [dim])):
        return NotImplemented
    shifted = widened(x) - widened(x).amax(axes, keepdim=True)
    total = shifted.exp().sum(axes, keepdim=True)
    return shifted - total.log() if is_logarithm else shifted.exp() / total


AS_SUMS[aten._softmax.default] = functools.partial(_softmax, False)
AS_SUMS[aten._log_softmax.default] = functools.partial(_softmax, True)


@replaces(aten.native_layer_norm.default, table=AS_SUMS)
def _layer_norm(x: Tensor, sizes: Sequence[int], scale: Tensor | None, shift: Tensor | None, epsilon: float) -> Any:
    if is_short(x, axes := axes_of(x, range(-len(sizes), 0))):
        return NotImplemented
    variance, mean = _moments(widened(x), axes)
    factor = (variance + epsilon).rsqrt()
    return _affine((x - mean) * factor, scale, shift), mean, factor


@replaces(aten.native_group_norm.default, table=AS_SUMS)
def _group_norm(
    x: Tensor,
    scale: Tensor | None,
    shift: Tensor | None,
    batch: int,
    channels: int,
    pixels: int,
    groups: int,
    epsilon: float,
) -> Any:
    rows = x.reshape(batch, groups, channels // groups * pixels)
    if (results := _layer_norm(rows, rows.shape[2:], None, None, epsilon)) is NotImplemented:
        return NotImplemented
    per_channel = (None if item is None else item.view(-1, *[1] * (x.dim() - 2)) for item in (scale, shift))
    return _affine(results[0].reshape(x.shape), *per_channel), results[1].squeeze(2), results[2].squeeze(2)


def _affine(x: Tensor, scale: Tensor | None, shift: Tensor | None) -> Tensor:
    x = x if scale is None else x * scale
    return x if shift is None else x + shift


@replaces(aten.linear.default, table=AS_SUMS)
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if weight.dim() != 2 or statically_known_true(x.shape[-1] <= SHORT_K):
        return NotImplemented
    result = x.reshape(-1, x.shape[-1]).mm(weight.permute(1, 0))
    return _affine(result.reshape(*x.shape[:-1], weight.shape[0]), None, bias)


@replaces(aten.addmm.default, table=AS_SUMS)
def _addmm(addend: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Any:
    if statically_known_true(a.shape[-1] <= SHORT_K):
        return NotImplemented
    return a.mm(b) * alpha + addend * beta if beta else a.mm(b) * alpha


@replaces(aten.scaled_dot_product_attention.default, table=AS_SUMS)
def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """Decomposes long or masked attention. IREE's own fails to compile with some masks of lower rank.

    As in PyTorch, a boolean mask is added to the scores, and a query that may see no key gets zeros.
    """
    if attn_mask is None and statically_known_true(k.shape[-2] <= SHORT_K):
        return NotImplemented
    if enable_gqa:
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = widened(q) @ widened(k).mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        scores = torch.where(torch.arange(k.shape[-2]) <= torch.arange(q.shape[-2])[:, None], scores, -math.inf)
    if attn_mask is not None:
        scores = scores + (torch.where(attn_mask, 0.0, -math.inf) if attn_mask.dtype == torch.bool else attn_mask)
    weights = (scores - scores.amax(-1, keepdim=True).clamp(min=torch.finfo(scores.dtype).min)).exp()
    total = weights.sum(-1, keepdim=True)
    return weights / torch.where(total == 0, 1, total) @ widened(v)
