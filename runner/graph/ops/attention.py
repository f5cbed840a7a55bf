"""Defines scaled dot-product attention, with masks, causality and grouped heads."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch.fx import Graph, Node
from torch.nn import functional

from runner.graph.edit import apply, emit, permute, reshape, with_rank
from runner.graph.nodes import Shape, arguments, aten, is_constant, is_float32, operand, shape
from runner.graph.ops import masks
from runner.graph.ops.fused import FusedOp
from runner.graph.sizes import Size, fixed, formulas_in, product
from runner.graph.views import View, as_view

MAX_FEATURES = 1792
"""A key and a value may have this many features together at most, so that a tile of queries stays in cache."""
FILL = -1e30
"""Adding this or less to a finite score leaves nothing of the score."""


@dataclass(frozen=True)
class Attention(FusedOp):
    """Reads [batch, head, position, feature] views and writes [batch, position, head, feature].

    The views let it read a fused projection in place, and the result is in the order that the
    output projection wants, so no transpose runs on either side. The mask is added to the scores,
    and is seen as [batch, head, key, query]. A query that may see no key gets zeros, as in PyTorch.
    """

    query: View
    key: View
    value: View
    mask: View | None
    scale: float
    causal: bool
    fills: bool = False
    """If true, a mask value of `FILL` or less replaces its score, as in `masked_fill`, and so hides a NaN."""
    is_guarded: bool = False
    """If true, a query whose softmax is NaN gets zeros."""
    skips_padding: bool = False
    """If true, the last operand has each sequence's length. No query before that position may see a key after it, and
    the results from it on are undefined."""
    past: Size = 0
    """Under `causal`, this many keys come before the first query's own, as the keys in a cache do."""

    @property
    def shape(self) -> Shape:
        batch, heads, queries, _ = self.query.shape
        return batch, queries, heads, self.value.shape[-1]

    @property
    def flops(self) -> Size:
        scores = product(self.query.shape[:3]) * self.key.shape[2]
        return 2 * scores * (self.key.shape[-1] + self.value.shape[-1])

    def reference(self, *operands: torch.Tensor) -> torch.Tensor:
        q, k, v = self.query.read(operands[0]), self.key.read(operands[1]), self.value.read(operands[2])
        mask = self.mask.read(operands[3]).transpose(2, 3) if self.mask else q.new_zeros(q.shape[2], k.shape[2])
        if self.causal:
            mask = mask + torch.full_like(mask, -math.inf).triu(1 + fixed(self.past))
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        return written_out(q, k, v, mask, self.scale, self.fills or self.causal, self.is_guarded).transpose(1, 2)


@dataclass(frozen=True)
class Bfloat16Attention(Attention):
    """Rounds the queries, the keys, the values and the softmax's weights to bfloat16 for its two products."""


def written_out(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor | None,
    scale: float,
    fills: bool,
    is_guarded: bool,
) -> torch.Tensor:
    """Computes attention that a model wrote op by op. It is the target of that node until `fuse` replaces it.

    It differs from PyTorch's own function only where a score is not finite. See `Attention` for the two flags.
    """
    if not fills and not is_guarded:
        return functional.scaled_dot_product_attention(q, k, v, mask, scale=scale)
    scores = q @ k.mT * scale
    if mask is not None:
        mask = torch.where(mask, 0.0, -math.inf) if mask.dtype == torch.bool else mask
        scores = (scores.masked_fill(mask <= FILL, 0) if fills else scores) + mask
    weights = scores.softmax(-1)
    return weights.masked_fill(weights.isnan() if is_guarded else scores.isneginf().all(-1, keepdim=True), 0) @ v


def fuse(graph: Graph) -> None:
    apply(graph, {aten.scaled_dot_product_attention.default}, _from_pytorch)
    apply(graph, {written_out}, lambda node: _fuse(node, *node.args))  # type: ignore[arg-type]


def _from_pytorch(node: Node) -> Node | None:
    q, k, v, mask, _, is_causal, scale, _ = arguments(node).values()
    return _fuse(node, q, k, v, mask, scale, is_causal=is_causal)


def _fuse(
    node: Node,
    q: Node,
    k: Node,
    v: Node,
    mask: Node | None,
    scale: float | None,
    fills: bool = False,
    is_guarded: bool = False,
    *,
    is_causal: bool = False,
) -> Node | None:
    if is_constant(node) or not is_float32(q, k, v) or len(shape(node)) > 4:
        return None
    features = shape(k)[-1] + shape(v)[-1]
    if not isinstance(features, int) or features > MAX_FEATURES or formulas_in(scale):
        return None
    batch, heads, queries, _ = shape(with_rank(node, 4))
    q, k, v = with_rank(q, 4), _without_repeated_heads(with_rank(k, 4)), _without_repeated_heads(with_rank(v, 4))
    keys = shape(k)[2]

    buffers, views = [], []
    for tensor, head_count in ((q, heads), (k, shape(k)[1]), (v, shape(v)[1])):
        buffer, view = as_view(tensor)
        buffers.append(buffer)
        views.append(view.broadcast((batch, head_count, *view.shape[2:])))

    mask, past = (None, 0 if is_causal else None) if mask is None else masks.separate(mask, queries, keys)
    mask_view = None
    if mask is not None:
        buffers.append(masks.additive(mask))
        mask_view = View.dense(shape(buffers[-1])).broadcast((batch, heads, keys, queries))

    scale = fixed(shape(q)[-1]) ** -0.5 if scale is None else scale
    fills, causal = fills and mask is not None, past is not None
    op = Attention(views[0], views[1], views[2], mask_view, scale, causal, fills, is_guarded, past=past or 0)
    return reshape(permute(emit(op, *buffers), (0, 2, 1, 3)), shape(node))


def _without_repeated_heads(node: Node) -> Node:
    """Undoes the expand and reshape with which a model gives each query head a copy of its key head."""
    if node.target is not aten.reshape.default or operand(node).target is not aten.expand.default:
        return node
    expanded, (batch, _, positions, features) = operand(node), shape(node)
    groups = shape(expanded)[1] if len(shape(expanded)) == 5 else 0
    if shape(operand(expanded)) != (batch, groups, 1, positions, features) or shape(expanded)[3:] != shape(node)[2:]:
        return node
    return reshape(operand(expanded), (batch, groups, positions, features)) if shape(expanded)[0] == batch else node
