"""Recognises attention that is written out op by op, as a matmul, scales, masks, a softmax and a second matmul."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, Node

from runner.graph.edit import apply, emit, permute, reshape, scalar
from runner.graph.nodes import Shape, arguments, aten, is_float32, is_tensor, operand, shape, sole_user, value
from runner.graph.ops import masks
from runner.graph.ops.attention import FILL, MAX_FEATURES, written_out
from runner.graph.passes import views

_SCALINGS = {aten.mul.Tensor: 1, aten.mul.Scalar: 1, aten.div.Tensor: -1, aten.div.Scalar: -1}


@dataclass(frozen=True)
class _Masking:
    """Describes `scores + term` or, given a fill, `where(term, scores, fill)`, whose branches `hides` swaps."""

    shape: Shape
    term: Node
    fill: float | None = None
    hides: bool = False


@dataclass(frozen=True)
class _Scores:
    matmul: Node
    scale: float = 1.0
    maskings: list[_Masking] = field(default_factory=list)


def recognize(graph: Graph) -> None:
    apply(graph, {aten.bmm.default}, _recognize)
    views.simplify(graph)


def _recognize(node: Node) -> Node | None:
    softmax, is_guarded = _softmax_behind(node)
    scores = _scores(operand(softmax)) if softmax else None
    if scores is None or not is_float32(*node.all_input_nodes, *scores.matmul.all_input_nodes):
        return None
    q, q_scale = _unscaled(operand(scores.matmul))
    k, k_scale = _keys(operand(scores.matmul, 1))
    v, scale = operand(node, 1), scores.scale * q_scale * k_scale
    (_, queries, keys), features = shape(scores.matmul), shape(operand(scores.matmul))[2]
    widths = features + shape(v)[2]
    if not isinstance(widths, int) or widths > MAX_FEATURES or not 0 < scale < math.inf:
        return None
    # The batch and the heads are kept apart where they were, so that the kernel can read each tensor in place.
    batches = {masking.shape[:-2] for masking in scores.maskings}
    is_unmerged = len(shape(q)) == 4 and shape(q)[2:] == (queries, features)
    batch, *others = batches or [shape(q)[:2] if is_unmerged else shape(node)[:1]]
    if others or len(batch) > 2:
        return None
    result = emit(
        written_out,
        reshape(q, (*batch, queries, features)),
        reshape(k, (*batch, keys, features)),
        reshape(views.before_reshapes(v), (*batch, *shape(v)[1:])),
        _mask(scores.maskings, is_guarded) if scores.maskings else None,
        scale,
        any(masking.fill is not None for masking in scores.maskings),
        is_guarded,
    )
    return reshape(result, shape(node))


def _softmax_behind(matmul: Node) -> tuple[Node | None, bool]:
    """Returns the softmax that only this matmul uses, if any, and whether its NaNs are replaced by zeros."""
    node, users = operand(matmul), {matmul}
    while sole_user(node) and _keeps_matrices(node):
        node, users = operand(node), {node}
    is_guarded = node.target is aten.where.self and bool(sole_user(node)) and _number(node.args[1]) == 0
    if is_guarded:
        test, node, users = operand(node), operand(node, 2), {operand(node), node}
        if test.target is not aten.isnan.default or operand(test) is not node:
            return None, False
    is_softmax = node.target is aten._softmax.default and node.args[1] in (-1, len(shape(node)) - 1)
    is_private = node.users.keys() == users and operand(matmul, 1) is not node
    return node if is_softmax and is_private and shape(node)[-2:] == shape(operand(matmul))[1:] else None, is_guarded


def _scores(node: Node) -> _Scores | None:
    """Follows the softmax's operand back to a matmul, through ops whose results nothing else needs."""
    if not sole_user(node):
        return None
    if node.target is aten.bmm.default:
        return _Scores(node)
    if _keeps_matrices(node):
        return _scores(operand(node))
    if (factor := _factor(node)) is not None:
        before = _scores(operand(node))
        return _Scores(before.matmul, before.scale * factor) if before and not before.maskings else None
    for source, masking in _as_maskings(node):
        if shape(source) == shape(node) and source is not masking.term and (before := _scores(source)):
            return _Scores(before.matmul, before.scale, [*before.maskings, masking])
    return None


def _as_maskings(node: Node) -> list[tuple[Node, _Masking]]:
    """Returns each way to read the node as masking one of its operands."""
    if node.target is aten.add.Tensor and arguments(node)["alpha"] == 1 and is_tensor(node.args[1]):
        a, b = operand(node, 0), operand(node, 1)
        return [(a, _Masking(shape(node), b)), (b, _Masking(shape(node), a))] if is_float32(a, b) else []
    if node.target is not aten.where.self:
        return []
    return [
        (operand(node, 3 - side), _Masking(shape(node), operand(node), fill, hides=side == 1))
        for side in (1, 2)
        if (fill := _number(node.args[side])) is not None and fill <= FILL
    ]


def _mask(maskings: list[_Masking], is_guarded: bool) -> Node:
    """Combines the maskings into one mask.

    The fused op gives zeros for a query that sees no key. Written-out attention gives NaN unless it is guarded, so the
    mask is then NaN for such a query.
    """
    queries, keys = maskings[0].shape[-2:]
    visible = _as_booleans(maskings[0]) if len(maskings) == 1 else None
    if visible and (is_guarded or masks.separate(visible, queries, keys) in ((None, None), (None, 0))):
        return visible
    mask = None
    for masking in maskings:
        if masking.fill is None:
            mask = masking.term if mask is None else emit(aten.add.Tensor, mask, masking.term)
        else:
            kept = mask or scalar(masking.term, 0.0, torch.float32)
            sides = [kept, scalar(masking.term, masking.fill, torch.float32)]
            mask = emit(aten.where.self, masking.term, *sides[:: -1 if masking.hides else 1])
    assert mask is not None
    mask = reshape(mask, (1, 1, *shape(mask))[-max(2, len(shape(mask))) :])
    if is_guarded:
        return mask
    is_blind = emit(aten.eq.Scalar, emit(aten.amax.default, mask, [-1], True), -math.inf)
    return emit(aten.where.self, is_blind, scalar(mask, math.nan, torch.float32), mask)


def _as_booleans(masking: _Masking) -> Node | None:
    """Returns a masking that only hides keys as booleans, which can be recognised as causal or all true, or None."""
    term = masking.term
    if len(shape(term)) < 2:
        return None
    if masking.fill == -math.inf:
        return emit(aten.logical_not.default, term) if masking.hides else term
    if masking.fill is None and term.target is aten.where.self and shape(operand(term)) == shape(term):
        return operand(term) if (_number(term.args[1]), _number(term.args[2])) == (0, -math.inf) else None
    return None


def _keys(transposed: Node) -> tuple[Node, float]:
    """Returns the keys with their features last, and the constant factor that was taken out of them."""
    node, scale = _unscaled(transposed)
    if len(shape(node)) < 2 or shape(node)[-2:] != shape(transposed)[1:]:
        node, scale = transposed, 1.0
    rank = len(shape(node))
    swap = [*range(rank - 2), rank - 1, rank - 2]
    if node.target is aten.permute.default and [axis % rank for axis in arguments(node)["dims"]] == swap:
        keys, inner = _unscaled(operand(node))
        return keys, scale * inner
    return permute(node, swap), scale


def _unscaled(node: Node) -> tuple[Node, float]:
    """Strips reshapes and constant factors from a tensor, and returns what remains with the factors' product."""
    node = views.before_reshapes(node)
    if (factor := _factor(node)) is None or value(operand(node)).dtype != value(node).dtype:
        return node, 1.0
    source, scale = _unscaled(operand(node))
    return source, scale * factor


def _keeps_matrices(node: Node) -> bool:
    return node.target is aten.reshape.default and shape(node)[-2:] == shape(operand(node))[-2:]


def _factor(node: Node) -> float | None:
    if node.target not in _SCALINGS or not is_tensor(node.args[0]) or shape(operand(node)) != shape(node):
        return None
    number = _number(node.args[1])
    return float(number ** _SCALINGS[node.target]) if number else None


def _number(argument: Any) -> float | None:
    """Returns the literal that the argument is or is filled with, or else None."""
    if isinstance(argument, Node) and argument.target in (aten.full.default, aten.full_like.default):
        argument = argument.args[1] if value(argument).is_floating_point() else None
    elif isinstance(argument, Node) and argument.target is aten.scalar_tensor.default:
        argument = argument.args[0] if value(argument).is_floating_point() else None
    return float(argument) if isinstance(argument, int | float) else None
