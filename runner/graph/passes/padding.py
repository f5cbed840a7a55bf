"""Makes linear layers, norms and attention skip the padding of a batch, wherever that cannot change an output.

A backward analysis finds the tensors whose padded positions nothing reads. Attention does not read masked keys, pooling
multiplies the padding by zero or takes the first token, and an op on single tokens reads only what its users do.

No input is assumed to be a padding mask. When the program runs, each sequence's length is computed from the very masks
that the analysis relied on, as the end of the last position that any of them lets through. So a mask with holes, or
with its padding on the left, saves less time and still gives the right answer.

Tensors keep their padded shapes, and the kernels leave the padded rows unwritten.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TypeAlias

import torch
from torch.fx import Graph, Node

from runner.graph import edit
from runner.graph.edit import cast, emit, emit_beside, reshape, with_rank
from runner.graph.evaluate import ancestors
from runner.graph.nodes import arguments, aten, is_constant, is_tensor, operand, shape, value
from runner.graph.ops.attention import FILL, Attention
from runner.graph.ops.fused import FusedOp
from runner.graph.ops.int16 import Int16Linear, Int16Rows
from runner.graph.ops.integer import IntegerProduct
from runner.graph.ops.linear import Linear
from runner.graph.ops.normalization import LayerNorm
from runner.graph.ops.quantized import Quantize
from runner.graph.ops.rotary import Rotary
from runner.graph.ops.tokens import ValidRows
from runner.graph.sizes import fixed
from runner.graph.tokens import Axes, PaddedBatch, TokenLayout
from runner.graph.views import VIEW_OPS, View

# Each of these ops keeps its operands' axes in place, and mixes elements only along an axis whose size it changes.
_ALONG_AN_AXIS = {aten.cat.default, aten.sum.dim_IntList, aten.mean.dim, aten.amax.default, aten.amin.default}

_RowKernel: TypeAlias = Linear | LayerNorm | Quantize | IntegerProduct | Int16Rows | Int16Linear
_Reads = list[tuple[Node, TokenLayout | None]]
"""This pairs each operand of an op with the layout of the padding that the op ignores, or None if it reads all."""


def skip(graph: Graph) -> None:
    attentions = (node.target for node in graph.nodes if isinstance(node.target, Attention))
    for tokens in dict.fromkeys(PaddedBatch(*op.shape[:2]) for op in attentions if op.mask and op.shape[1] != 1):
        _rewrite(graph, _Analysis(graph, tokens))


@dataclass(frozen=True)
class _Gate:
    """Describes an op that lets `x` through only where `mask` is nonzero, or with `is_inverted` where it is zero."""

    node: Node
    x: Node
    mask: Node
    is_inverted: bool = False


class _Analysis:
    """Finds the kernels that may skip the padding, and the masks that say where it is."""

    def __init__(self, graph: Graph, tokens: PaddedBatch) -> None:
        self.tokens = tokens
        self.row_kernels: dict[Node, bool] = {}
        """This maps each linear layer and norm to whether its rows have the batch first."""
        self.attentions: list[Node] = []
        self.key_masks: list[Node] = []
        self.gates: list[_Gate] = []
        self._after_kernels: set[Node] = set()
        for node in graph.nodes:
            if isinstance(node.target, FusedOp) or not self._after_kernels.isdisjoint(node.all_input_nodes):
                self._after_kernels.add(node)

        ignored: dict[Node, set[TokenLayout | None]] = {node: set() for node in graph.nodes}
        for node in reversed(graph.nodes):
            layout = next(iter(ignored[node])) if len(ignored[node]) == 1 else None
            reads = self._reads(node, layout) if node in self._after_kernels and is_tensor(node) else []
            for source in node.all_input_nodes:
                ignored[source] |= {own for other, own in reads if other is source} or {None}

    def _reads(self, node: Node, layout: TokenLayout | None) -> _Reads:
        """Says what the node ignores in its operands, if its users ignore the padding with this layout in it."""
        op, tokens = node.target, self.tokens
        if layout is None:
            return self._pooling(node)
        if op is aten.reshape.default:
            return [(operand(node), layout)]
        if isinstance(op, _RowKernel):
            return self._row_kernel(node, op, layout)
        if isinstance(op, Attention):
            return self._attention(node, op, layout)
        axes = tokens.axes(shape(node), layout)
        if isinstance(op, Rotary) and axes:
            return [(operand(node), tokens.behind(op.x, axes)), (operand(node, 1), None), (operand(node, 2), None)]
        if op in VIEW_OPS and axes and (view := View.dense(shape(operand(node))).after(node)):
            own = tokens.strides_in(view, axes)
            return [(operand(node), own if own and tokens.axes(shape(operand(node)), own) else None)]
        if _is_harmless_on_garbage(node):
            return [(x, self._aligned(x, node, layout, axes)) for x in node.all_input_nodes]
        return []

    def _aligned(self, x: Node, user: Node, layout: TokenLayout, axes: Axes | None) -> TokenLayout | None:
        """Returns the layout of an operand whose axes line up with its user's, as they do in broadcasting."""
        sizes, result = shape(x), shape(user)
        if sizes == result:
            return layout
        if not axes or (user.target in _ALONG_AN_AXIS and len(sizes) != len(result)):
            return None
        return self.tokens.layout((1,) * (len(result) - len(sizes)) + sizes, axes)

    def _row_kernel(self, node: Node, op: _RowKernel, layout: TokenLayout) -> _Reads:
        tokens, K, N = self.tokens, fixed(shape(operand(node))[-1]), fixed(op.shape[-1])
        codes = op.result if isinstance(op, Quantize) else op.source if isinstance(op, IntegerProduct) else None
        if codes and (codes.image != (1, 1) or codes.border != (0, 0) or getattr(op, "has_qparams", False)):
            return []
        for is_batch_first in (True, False):
            is_by_token = layout == tokens.in_rows(N, is_batch_first=is_batch_first)
            if is_by_token and op.shape[0] == tokens.batch * tokens.length and not op.skips_padding:
                self.row_kernels[node] = is_batch_first
                return [(operand(node), tokens.in_rows(K, is_batch_first=is_batch_first))]
        return []

    def _attention(self, node: Node, op: Attention, layout: TokenLayout) -> _Reads:
        tokens = self.tokens
        is_over_itself = op.shape[:2] == (tokens.batch, tokens.length) and op.key.shape[2] == tokens.length
        if not is_over_itself or layout != tokens.layout(op.shape, (0, 1)) or op.skips_padding:
            return []
        if not op.causal:  # A causal query never sees the positions after it, whatever the mask holds.
            if not op.mask or op.mask.strides[2] == 0 or operand(node, 3) in self._after_kernels:
                return []
            self.key_masks.append(operand(node, 3))
        self.attentions.append(node)
        layouts = [tokens.behind(view, (0, 2)) for view in (op.query, op.key, op.value)]
        return [(operand(node, n), own) for n, own in enumerate([*layouts, None][: len(node.args)])]

    def _pooling(self, node: Node) -> _Reads:
        """Handles an op whose whole result is needed, and which may still ignore the padding of an operand."""
        tokens = self.tokens
        if (axis := _axis_of_first_token(node)) is not None:
            return [(operand(node), tokens.layout(shape(operand(node)), (1 - axis, axis)))]
        for gate in _gates(node):
            sizes = (1,) * (len(shape(node)) - len(shape(gate.mask))) + shape(gate.mask)
            is_by_token = sizes[:2] == (tokens.batch, tokens.length) and shape(gate.x) == shape(node)
            is_known_early = gate.mask not in self._after_kernels and not is_constant(gate.mask)
            if is_by_token and is_known_early and gate.x in self._after_kernels:
                self.gates.append(gate)
                return [(gate.x, tokens.layout(shape(node), (0, 1)))]
        return []


def _is_harmless_on_garbage(node: Node) -> bool:
    """Tells whether the op works token by token, and cannot trap on undefined values, as an integer division may."""
    is_elementwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    dtype = value(node).dtype
    return (is_elementwise or node.target in _ALONG_AN_AXIS) and (dtype.is_floating_point or dtype == torch.bool)


def _axis_of_first_token(node: Node) -> int | None:
    """Returns the axis, 0 or 1, of which the op takes only the first index. That position is always computed."""
    if node.target not in (aten.select.int, aten.slice.Tensor) or (rank := len(shape(operand(node)))) < 2:
        return None
    named = arguments(node)
    is_first = named["index"] == 0 if "index" in named else named["start"] in (None, 0) and named["end"] == 1
    return named["dim"] % rank if is_first and named["dim"] % rank < 2 else None


def _gates(node: Node) -> Iterator[_Gate]:
    if node.target is aten.mul.Tensor and len(factors := node.all_input_nodes) == 2:
        yield from (_Gate(node, x, mask) for x, mask in (factors, factors[::-1]) if value(x).is_floating_point())
    elif node.target is aten.where.self and len(node.all_input_nodes) == 3:
        yield from (_Gate(node, operand(node, n), operand(node), is_inverted=n == 2) for n in (1, 2))


def _rewrite(graph: Graph, found: _Analysis) -> None:
    if not found.attentions or not (found.key_masks or found.gates):
        return
    tokens, first = found.tokens, min([*found.row_kernels, *found.attentions])
    for node in ancestors([*found.key_masks, *(gate.mask for gate in found.gates)]):
        if node > first:
            first.prepend(node)
    with graph.inserting_before(first):
        lengths = _lengths(found)
        orders = dict.fromkeys(found.row_kernels.values())
        tables = {order: emit(ValidRows(tokens.batch, tokens.length, order), lengths) for order in orders}
    operands = {node: tables[order] for node, order in found.row_kernels.items()}
    for node, extra in (operands | dict.fromkeys(found.attentions, lengths)).items():
        assert isinstance(node.target, _RowKernel | Attention)
        edit.replace(node, functools.partial(_skipping, op=node.target, extra=extra))
    for gate in found.gates:
        if gate.node.target is aten.mul.Tensor:
            edit.replace(gate.node, functools.partial(_selecting_first, mask=gate.mask))


def _skipping(node: Node, op: _RowKernel | Attention, extra: Node) -> Node:
    at = 2 if isinstance(op, IntegerProduct) else len(node.args)
    return emit(replace(op, skips_padding=True), *node.args[:at], extra, *node.args[at:])


def _selecting_first(product: Node, mask: Node) -> Node:
    """Replaces the padding with zeros before it is multiplied by zero, since an undefined value may be NaN."""
    (x,) = (factor for factor in product.all_input_nodes if factor is not mask)
    zero = edit.scalar(x, 0, value(x).dtype)
    return emit(aten.mul.Tensor, emit(aten.where.self, cast(mask, torch.bool), x, zero), mask)


def _lengths(found: _Analysis) -> Node:
    """Emits the length of each sequence, which is at least 1."""
    tokens = found.tokens
    masks = [*map(_visible_keys, dict.fromkeys(found.key_masks)), *map(_open_positions, found.gates)]
    is_needed = functools.reduce(functools.partial(emit, aten.logical_or.default), masks)
    ends = emit_beside(is_needed, aten.arange.start_step, 1, tokens.length + 1, dtype=torch.int32)
    ends = emit(aten.where.self, is_needed, ends, edit.scalar(ends, 1, torch.int32))
    lengths = emit(aten.amax.default, ends, [1])
    return lengths if shape(lengths) == (tokens.batch,) else emit(aten.expand.default, lengths, [tokens.batch])


def _visible_keys(mask: Node) -> Node:
    """Emits [batch, key], which is true where a key may have any weight. The mask is [batch, head, key, query].

    If every key of a query has a large but finite negative added, the softmax weighs them all, padding included.
    """
    is_hidden = emit(aten.le.Scalar, _reduced(aten.amax.default, mask, 2), FILL)
    best = emit(aten.amax.default, mask, [2])
    is_blind = emit(aten.logical_and.default, emit(aten.le.Scalar, best, FILL), emit(aten.gt.Scalar, best, -math.inf))
    any_is_blind = reshape(_reduced(aten.any.dims, is_blind, 0), (shape(mask)[0], 1))
    return emit(aten.logical_or.default, emit(aten.logical_not.default, is_hidden), any_is_blind)


def _open_positions(gate: _Gate) -> Node:
    """Emits [batch, position], which is true where the gate lets any element through."""
    mask = cast(with_rank(gate.mask, len(shape(gate.node))), torch.bool)
    return _reduced(aten.any.dims, emit(aten.logical_not.default, mask) if gate.is_inverted else mask, 1)


def _reduced(op: Callable[..., object], x: Node, kept: int) -> Node:
    """Reduces every axis but the first and `kept`."""
    sizes = shape(x)
    others = [axis for axis, size in enumerate(sizes) if axis not in (0, kept) and size != 1]
    return reshape(emit(op, x, others) if others else x, [sizes[axis] for axis in sorted({0, kept})])
