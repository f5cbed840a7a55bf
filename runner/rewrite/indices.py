"""Range checks for indices, because IREE makes none: a bad one reads the wrong row, or crashes.

An index that is a model input is checked before the call. One that the model computes is clamped,
so that the access is safe, and its extremes leave the program as an extra result to check after it.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch.fx import Graph, Node

from runner.graph.edit import cast, emit, replace, reshape
from runner.graph.evaluate import outputs_of
from runner.graph.nodes import arguments, aten, describe, is_constant, numel, shape, value
from runner.graph.positions import counting
from runner.graph.sizes import Size
from runner.graph.views import view_sources
from runner.interface.signature import Guard, IndexRange

_ALONG_ONE_AXIS = {
    aten.gather.default,
    aten.index_select.default,
    aten.scatter.src,
    aten.scatter.value,
    aten.scatter_add.default,
    aten.scatter_reduce.two,
}


@dataclass(frozen=True)
class IndexChecks:
    inputs: dict[int, IndexRange]
    """By the input's position."""
    guards: tuple[Guard, ...]
    """One for each result that was added after the model's own."""


def guard(graph: Graph) -> IndexChecks:
    inputs = [node for node in graph.find_nodes(op="placeholder") if not is_constant(node)]
    ranges: dict[int, IndexRange] = {}
    guards: dict[Node, Guard] = {}

    def protect(node: Node) -> None:
        for index, start, stop in list(_indices_of(node)):
            if is_constant(index) or not numel(index) or _counts_up_to(index, stop):
                continue
            source = _whole_source(index)
            valid = IndexRange(start, stop) if isinstance(start, int) and isinstance(stop, int) else None
            if valid and source in inputs:
                ranges[inputs.index(source)] = valid.within(ranges.get(inputs.index(source), valid))
                continue
            flat = reshape(cast(index, torch.int64), (numel(index),))
            parts = [emit(op, flat, [0], True) for op in (aten.amin.default, aten.amax.default)]
            parts += [] if valid else [emit(aten.full_like.default, parts[0], bound) for bound in (start, stop)]
            guards[emit(aten.cat.default, parts)] = Guard(describe(node), valid)
            node.replace_input_with(index, emit(aten.clamp.default, index, start, stop - 1))

    for node in list(graph.nodes):
        replace(node, protect)
    for node in graph.find_nodes(op="call_function", target=aten.index_put.default):
        replace(node, _count_from_start)
    graph.output_node().args = ((*outputs_of(graph), *guards),)
    return IndexChecks(ranges, tuple(guards.values()))


def _count_from_start(node: Node) -> None:
    """IREE's `index_put` takes a negative index as an address before the tensor."""
    indices, sizes = list(arguments(node)["indices"]), (stop for *_, stop in _indices_of(node))
    for n, index in enumerate(indices):
        if index is not None and value(index).dtype != torch.bool:
            wrapped = emit(aten.add.Tensor, index, next(sizes))
            indices[n] = emit(aten.where.self, emit(aten.lt.Scalar, index, 0), wrapped, index)
    node.update_arg(1, indices)


def _indices_of(node: Node) -> Iterator[tuple[Node, Size, Size]]:
    """Each index that the op takes, and the start and stop of its valid range."""
    if node.target is aten.embedding.default:
        named = arguments(node)
        yield named["indices"], 0, shape(named["weight"])[0]
    elif node.target in _ALONG_ONE_AXIS:
        named = arguments(node)
        yield named["index"], 0, (shape(named["self"]) or (1,))[named["dim"]]
    elif node.target in (aten.index.Tensor, aten.index_put.default):
        named = arguments(node)
        sizes = iter(shape(named["self"]))
        for index in named["indices"]:
            if index is not None and value(index).dtype == torch.bool:
                for _ in shape(index):
                    next(sizes)
            elif (size := next(sizes)) is not None and index is not None:
                yield index, 0 - size, size


def _counts_up_to(index: Node, stop: Size) -> bool:
    view = counting(index)
    if view is None or view.offset != 0:
        return False
    return [(size, stride) for size, stride in zip(view.shape, view.strides, strict=True) if stride] == [(stop, 1)]


def _whole_source(index: Node) -> Node:
    """The furthest node that holds just the index's values."""
    return next(source for source, view in reversed(view_sources(index)) if view.is_whole_buffer)
