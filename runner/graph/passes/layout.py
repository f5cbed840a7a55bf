"""Keeps images and sequences channels-last between convolutions.

Each fused convolution ends by permuting back to PyTorch's layout. This pass moves those permutes
down through the ops that work in any layout, until they meet the next convolution's and cancel.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from runner.graph.edit import emit, permute, prune, replace, reshape, with_rank
from runner.graph.nodes import arguments, aten, is_constant, is_tensor, numel, operand, shape, value
from runner.graph.views import VIEW_OPS, dense_source, view_sources


def sink_permutes(graph: Graph) -> None:
    for node in list(graph.nodes):
        if is_tensor(node) and node.users and any(map(_is_permuted, node.all_input_nodes)):
            replace(node, _sink)
    prune(graph)


def _to_last(rank: int) -> tuple[int, ...]:
    return 0, *range(2, rank), 1


def _to_first(node: Node) -> Node:
    rank = len(shape(node))
    return permute(node, (0, rank - 1, *range(1, rank - 1)))


def _is_permuted(node: Node) -> bool:
    """Tells whether the node is a channels-first view of a whole tensor that is stored channels-last."""
    if node.target not in VIEW_OPS or is_constant(node) or (rank := len(shape(node))) not in (3, 4):
        return False
    views = [view for _, view in view_sources(node)[1:]]
    is_written_so = node.target is aten.permute.default and node.args[1] == [0, rank - 1, *range(1, rank - 1)]
    if is_written_so and rank == 3 and _is_permuted(operand(node)):
        return False  # This permute undoes the other, as where a transformer follows a convolution.
    return is_written_so or any(
        not view.is_whole_buffer and view.permute(_to_last(rank)).is_whole_buffer for view in views
    )


def _unpermuted(node: Node, rank: int) -> Node:
    if not shape(node):
        return node
    last = permute(with_rank(node, rank), _to_last(rank))
    return reshape(dense_source(last), shape(last)) if numel(last) else last


def _sink(node: Node) -> Node | None:
    target: Any = node.target
    if not isinstance(target, torch._ops.OpOverload):
        return None
    named, first = arguments(node), next(filter(_is_permuted, node.all_input_nodes))
    rank = len(shape(first))

    def moved(axis: int) -> int:
        return _to_last(rank).index(axis % rank)

    if target in (aten.mean.dim, aten.sum.dim_IntList, aten.amax.default) and named["dim"]:
        dtype = {"dtype": named["dtype"]} if "dtype" in named else {}
        reduced = emit(target, _unpermuted(first, rank), [*map(moved, named["dim"])], True, **dtype)
        return reshape(_to_first(reduced), shape(node))
    if len(shape(node)) != rank:
        return None
    if torch.Tag.pointwise in target.tags or target is aten._to_copy.default:
        # If the operands differ in layout, one has to be transposed either way, unless the permuted one is broadcast.
        if not any(_is_permuted(source) and shape(source) == shape(node) for source in node.all_input_nodes):
            return None
        args, kwargs = map_arg((node.args, node.kwargs), lambda source: _unpermuted(source, rank))
        return _to_first(emit(target, *args, **kwargs))
    if target is aten.cat.default and all(len(shape(part)) == rank for part in named["tensors"]):
        return _to_first(emit(target, [_unpermuted(part, rank) for part in named["tensors"]], moved(named["dim"])))
    if target is aten.slice.Tensor:
        part = emit(target, _unpermuted(first, rank), moved(named["dim"]), named["start"], named["end"], named["step"])
        with value(node).fake_mode:  # type: ignore[attr-defined]
            part.meta["val"] = value(node).new_empty([value(node).shape[axis] for axis in _to_last(rank)])
        return _to_first(part)
    if target is aten.flip.default:
        return _to_first(emit(target, _unpermuted(first, rank), [*map(moved, named["dims"])]))
    if target is aten.constant_pad_nd.default:
        pairs = [*zip(named["pad"][::2], named["pad"][1::2], strict=True), *[(0, 0)] * rank][:rank][::-1]
        sides = [side for axis in reversed(_to_last(rank)) for side in pairs[axis]]
        return _to_first(emit(target, _unpermuted(first, rank), sides, named["value"]))
    if target is aten.index.Tensor and first is named["self"]:
        *before, index = named["indices"]
        if not any(before) and len(shape(index)) == 1 and value(index).dtype != torch.bool:
            return _to_first(emit(target, _unpermuted(first, rank), [*[None] * moved(len(before)), index]))
    return None
