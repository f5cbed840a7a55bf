"""Attention masks, in the form that the kernels read and less the parts known at build time.

A model spells causality, and even the absence of a mask, as booleans computed from positions.
Recognised, they cost no memory, and a causal kernel skips half of its work.
"""

from __future__ import annotations

import math

import torch
from torch.fx import Node

from runner.graph.edit import cast, emit, narrow, permute, with_rank
from runner.graph.evaluate import ancestors, evaluate
from runner.graph.nodes import aten, is_constant, operand, shape, value
from runner.graph.views import as_view

_CONJUNCTIONS = (aten.bitwise_and.Tensor, aten.logical_and.default)


def separate(mask: Node, queries: int, keys: int) -> tuple[Node | None, bool]:
    """Splits a mask into what is left to apply, and whether it is causal besides."""
    if value(mask).dtype != torch.bool:
        return mask, False
    rest, causal = None, False
    for term in _conjuncts(mask):
        known = _literal_value(term)
        if known is not None and known.all():
            continue
        if known is not None and (known == torch.ones(queries, keys, dtype=torch.bool).tril()).all():
            causal = True
        else:
            rest = term if rest is None else emit(aten.bitwise_and.Tensor, rest, term)
    return rest, causal


def additive(mask: Node) -> Node:
    """The mask as floats to add, in [batch, head, key, query] order. Axes that only repeat get size 1."""
    mask = with_rank(mask, 4)
    for axis, stride in enumerate(as_view(mask)[1].strides):
        if stride == 0 and shape(mask)[axis] > 1:
            mask = narrow(mask, axis, 0, 1)
    mask = permute(mask, (0, 1, 3, 2))
    if value(mask).dtype != torch.bool:
        return cast(mask, torch.float32)
    zeros = emit(aten.full_like.default, mask, 0.0, dtype=torch.float32)
    return emit(aten.where.self, mask, zeros, emit(aten.full_like.default, zeros, -math.inf))


def _conjuncts(mask: Node) -> list[Node]:
    if mask.target is aten.expand.default:
        return _conjuncts(operand(mask))
    if mask.target in _CONJUNCTIONS and all(value(term).dtype == torch.bool for term in mask.all_input_nodes):
        return [*_conjuncts(operand(mask, 0)), *_conjuncts(operand(mask, 1))]
    return [mask]


def _literal_value(node: Node) -> torch.Tensor | None:
    """The node's value if no weight goes into it: the program must stay right for any weights."""
    if not is_constant(node) or any(source.op == "placeholder" for source in ancestors([node])):
        return None
    return evaluate([node], {})[0]
