"""Converts attention masks to the form that the kernels read, and removes the parts that are known at build time.

A model spells causality, and even the absence of a mask, as booleans computed from positions. Once they are recognised
they cost no memory, and a causal kernel skips half of its work.
"""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from torch.fx import Node

from runner.graph.edit import cast, emit, narrow, permute, with_rank
from runner.graph.evaluate import ancestors, evaluate
from runner.graph.nodes import aten, is_constant, operand, shape, value
from runner.graph.positions import iota_sum
from runner.graph.sizes import Size, fixed, formulas_in, is_never_negative
from runner.graph.views import View, as_view

_CONJUNCTIONS = (aten.bitwise_and.Tensor, aten.logical_and.default)
# For each comparison, this gives the positions of its greater and lesser arguments, and their least difference.
_COMPARISONS = {
    overload: (order, margin)
    for op, order, margin in ((aten.ge, (0, 1), 0), (aten.gt, (0, 1), 1), (aten.le, (1, 0), 0), (aten.lt, (1, 0), 1))
    for overload in (op.Tensor, op.Scalar)
}


def separate(mask: Node, queries: Size, keys: Size) -> tuple[Node | None, Size | None]:
    """Returns the mask without its causal part, or None if nothing else remains.

    If it had such a part, the second result is the number of keys that come before the first query's own.
    """
    if value(mask).dtype != torch.bool:
        return mask, None
    rest, past = None, None
    for term in _conjuncts(mask):
        if _hides_nothing(term):
            continue
        if (found := _past_of(term, queries, keys)) is not None and past in (None, found):
            past = found
        else:
            rest = term if rest is None else emit(aten.bitwise_and.Tensor, rest, term)
    return rest, past


def additive(mask: Node) -> Node:
    """Returns the mask as floats to add, in [batch, head, key, query] order. Axes that only repeat get size 1."""
    mask = with_rank(mask, 4)
    for axis, stride in enumerate(as_view(mask)[1].strides):
        if stride == 0 and shape(mask)[axis] != 1:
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


def _hides_nothing(term: Node) -> bool:
    if (known := _literal_value(term)) is not None:
        return bool(known.all())
    if term.target in (aten.full.default, aten.full_like.default):
        return term.args[1] in (True, 1)
    if (slack := _slack(term)) is None or formulas_in(slack.strides):
        return False
    lowest = (min(fixed(stride), 0) * (size - 1) for size, stride in zip(slack.shape, slack.strides, strict=True))
    return is_never_negative(sum(lowest, slack.offset))


def _past_of(term: Node, queries: Size, keys: Size) -> Size | None:
    """Recognises a causal mask, whose queries are aligned with the first keys or with the last ones."""
    if (known := _literal_value(term)) is not None and isinstance(queries, int) and isinstance(keys, int):
        return 0 if (known == torch.ones(queries, keys, dtype=torch.bool).tril()).all() else None
    slack = _slack(term)
    if slack is None or slack.strides != (0,) * (len(slack.shape) - 2) + (1, -1):
        return None
    return slack.offset if slack.offset in (0, keys - queries) else None


def _slack(term: Node) -> View | None:
    """For a comparison of positions, returns a linear function of them that is at least 0 exactly where it holds."""
    if term.target not in _COMPARISONS:
        return None
    (greater, lesser), margin = _COMPARISONS[term.target]
    slack = iota_sum(term.args[greater], -1, term.args[lesser], shape(term))
    return slack and replace(slack, offset=slack.offset - margin)


def _literal_value(node: Node) -> torch.Tensor | None:
    """Returns the node's value if it depends on no weight or input. The program must stay right for any weights."""
    if not is_constant(node) or any(source.op == "placeholder" for source in ancestors([node])):
        return None
    return evaluate([node], {})[0]
