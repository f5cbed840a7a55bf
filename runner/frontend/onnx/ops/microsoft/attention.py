"""Translates ONNX Runtime's attention ops and its rotary embedding. Heads are [batch, head, position, feature]."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from runner.frontend.onnx.ops.matmul import matmul, matmul_add
from runner.frontend.onnx.ops.table import op
from runner.frontend.onnx.values import OnnxValue, Untranslatable
from runner.graph.ops.opaque import at_least, expanded, moved, narrowed, reshaped


@op("com.microsoft.Attention", folds=False)
def attention(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    score_bias: Tensor | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    **settings: Any,
) -> list[Tensor]:
    projected = matmul(x, weight) if bias is None else matmul_add(x, weight, bias)
    q, k, v = _parts(projected, qkv_hidden_sizes or [weight.shape[1] // 3] * 3)
    pasts = (None, None) if past is None else (past[0], past[1])
    result, *present = multi_head(q, k, v, None, mask, score_bias, *pasts, num_heads=num_heads, **settings)
    return [result, torch.stack(present)] if k.shape[-1] == v.shape[-1] else [result]


@op("com.microsoft.MultiHeadAttention", folds=False)
def multi_head(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    score_bias: Tensor | None = None,
    past_keys: Tensor | None = None,
    past_values: Tensor | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000,
    scale: float = 0,
    unidirectional: int = 0,
    **others: Any,
) -> list[Tensor]:
    _require_unset(others)
    if bias is not None:  # Keys and values that come as heads have had their bias already.
        biases = _parts(bias, [q.shape[-1], q.shape[-1], len(bias) - 2 * q.shape[-1]])
        q, k, v = (x + own if x.dim() == 3 else x for x, own in zip((q, k, v), biases, strict=True))
    q, k, v = (_heads(x, num_heads) if x.dim() == 3 else x for x in (q, k, v))
    if past_keys is not None and past_values is not None:
        k, v = torch.cat([past_keys, k], 2), torch.cat([past_values, v], 2)
    queries, keys, added = q.shape[2], k.shape[2], score_bias
    if mask is not None:
        penalty = torch.where(_visible(mask, q.shape[0], keys), 0, mask_filter_value).to(q.dtype)
        added = penalty if added is None else added + penalty
    if unidirectional:
        is_earlier = torch.arange(keys) <= torch.arange(queries)[:, None] + (keys - queries)
        added = is_earlier if added is None else torch.where(is_earlier, added, -math.inf)
    return [_merged(functional.scaled_dot_product_attention(q, k, v, added, scale=scale or None)), k, v]


@op("com.microsoft.GroupQueryAttention", folds=False)
def grouped(
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    past_keys: Tensor | None,
    past_values: Tensor | None,
    last_positions: Tensor,
    total_length: OnnxValue,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    position_ids: Tensor | None = None,
    score_bias: Tensor | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    local_window_size: int = -1,
    scale: float = 0,
    **others: Any,
) -> list[Tensor]:
    """Attends causally. Each sequence's new keys end at its last position, but a first prompt's begin at 0."""
    _require_unset(others)
    if k is None or v is None:
        features = q.shape[-1] // (num_heads + 2 * kv_num_heads)
        q, k, v = _parts(q, [heads * features for heads in (num_heads, kv_num_heads, kv_num_heads)])
    q, k, v, queries = _heads(q, num_heads), _heads(k, kv_num_heads), _heads(v, kv_num_heads), q.shape[1]
    last = reshaped(last_positions.long(), (-1, 1))
    starts = torch.where(total_length.tensor.reshape(()) == queries, 0, last + 1 - queries)
    positions = starts + torch.arange(queries)
    if do_rotary and cos is not None and sin is not None:
        own = positions if position_ids is None else position_ids
        q, k = (_rotated(x, own, cos, sin, rotary_interleaved) for x in (q, k))
    places = torch.arange(at_least(total_length.known.item(), 0 if past_keys is None else past_keys.shape[2]))
    k, v = (_written(past, new, starts, places) for past, new in ((past_keys, k), (past_values, v)))
    ends = torch.minimum(positions, last)[:, None, :, None]
    mask = places <= ends
    if local_window_size > 0:
        mask = mask & (places > ends - local_window_size)
    if score_bias is not None:
        mask = torch.where(mask, functional.pad(score_bias, (0, places.shape[0] - score_bias.shape[-1])), -math.inf)
    result = functional.scaled_dot_product_attention(q, k, v, mask, scale=scale or None, enable_gqa=True)
    return [_merged(result), k, v]


@op("com.microsoft.RotaryEmbedding", folds=False)
def rotary(
    x: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1,
    **others: Any,
) -> Tensor:
    """Rotates each head. A single position is that of the first token. ONNX Runtime ignores `scale`."""
    _require_unset(others)
    heads = x if x.dim() == 4 else _heads(x, num_heads or x.shape[-1] // (2 * cos.shape[1]))
    if positions.dim() < 2:
        positions = positions.reshape(1, 1) + torch.arange(heads.shape[2])
    pairs = rotary_embedding_dim // 2 or cos.shape[1]
    result = _rotated(heads, positions, cos[:, :pairs], sin[:, :pairs], interleaved)
    return result if x.dim() == 4 else _merged(result)


def _rotated(x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, interleaved: int) -> Tensor:
    cos, sin = (functional.embedding(positions, table)[:, None] for table in (cos, sin))
    pairs = cos.shape[-1]
    a, b = (narrowed(x, -1, n if interleaved else n * pairs, pairs, 1 + bool(interleaved)) for n in (0, 1))
    halves = [a * cos - b * sin, b * cos + a * sin]
    parts = [reshaped(torch.stack(halves, -1), (*x.shape[:3], -1))] if interleaved else halves
    rest = x.shape[-1] - 2 * pairs
    return torch.cat([*parts, narrowed(x, -1, 2 * pairs, rest)] if rest else parts, -1)


def _written(past: Tensor | None, new: Tensor, starts: Tensor, places: Tensor) -> Tensor:
    """Returns a cache that has the past before each sequence's start, then the new positions, and then zeros."""
    joined, length = new if past is None else torch.cat([past, new], 2), new.shape[2]
    sources = torch.where(places < starts, places, places - starts + (joined.shape[2] - length))
    is_used = places < starts + length
    sources = torch.where(is_used, sources, 0)[:, None, :, None]
    gathered = joined.gather(2, expanded(sources, (*new.shape[:2], 1, new.shape[3])))
    return torch.where(is_used[:, None, :, None], gathered, 0)


def _visible(mask: Tensor, batch: int, keys: int) -> Tensor:
    """Returns which keys each query sees. A mask of one axis has each sequence's end, and may then have its start."""
    if mask.dim() > 3:
        raise Untranslatable("a mask of four axes has no translation")
    if mask.dim() > 1:
        return (mask > 0)[:, None] if mask.dim() == 3 else (mask > 0)[:, None, None]
    bounds, places = reshaped(mask, (-1, batch, 1, 1, 1)), torch.arange(keys)
    return places < bounds[0] if bounds.shape[0] == 1 else (places < bounds[0]) & (places >= bounds[1])


def _parts(x: Tensor, sizes: Sequence[int]) -> list[Tensor]:
    return [narrowed(x, -1, sum(sizes[:n]), size) for n, size in enumerate(sizes)]


def _heads(x: Tensor, count: int) -> Tensor:
    return moved(reshaped(x, (*x.shape[:2], count, x.shape[2] // count)), 2, 1)


def _merged(heads: Tensor) -> Tensor:
    batch, count, length, features = heads.shape
    return reshaped(moved(heads, 1, 2), (batch, length, count * features))


def _require_unset(attributes: dict[str, Any]) -> None:
    """Raises on an attribute that asks for a variant without a translation. Exporters write those as 0 or -1 too."""
    if unknown := [name for name, value in attributes.items() if value not in (0, -1)]:
        raise Untranslatable(f"the attribute `{unknown[0]}` has no translation")
