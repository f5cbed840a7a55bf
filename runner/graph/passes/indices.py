"""Adds range checks for indices. IREE has none, so a bad index would read the wrong row or crash.

An index that is a model input is checked before the call. One that the model computes is clamped, so that the access is
safe, and its minimum and maximum become an extra result that is checked after the call.
"""

from __future__ import annotations

from collections.abc import Container, Iterator
from dataclasses import dataclass

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from runner.core.interface.signature import Guard, IndexRange
from runner.graph.edit import apply, cast, emit, permute, replace, reshape
from runner.graph.evaluate import outputs_of
from runner.graph.nodes import arguments, aten, describe, is_constant, numel, operand, shape, value
from runner.graph.ops import blocks
from runner.graph.positions import iota_view
from runner.graph.sizes import Size, as_symbolic, formulas_in, product
from runner.graph.views import dense_source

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
    """Maps the position of each input that is used as an index to its valid range."""
    guards: tuple[Guard, ...]
    """There is one guard for each result that was appended to the model's own."""


def guard(graph: Graph, state: Container[int | None] = ()) -> IndexChecks:
    """The inputs at the positions in `state` stay on the device, so the program must check them itself."""
    inputs = [node for node in graph.find_nodes(op="placeholder") if not is_constant(node)]
    ranges: dict[int, IndexRange] = {}
    guards: dict[Node, Guard] = {}

    def protect(node: Node) -> None:
        for index, start, stop in list(_indices_of(node)):
            if is_constant(index) or not numel(index) or _is_arange(index, stop) or _is_clamped(index, stop):
                continue
            source = dense_source(index)
            valid = IndexRange(start, stop) if isinstance(start, int) and isinstance(stop, int) else None
            if valid and source in inputs and inputs.index(source) not in state:
                ranges[inputs.index(source)] = valid.within(ranges.get(inputs.index(source), valid))
                continue
            flat = reshape(cast(index, torch.int64), (numel(index),))
            parts = [emit(op, flat, [0], True) for op in (aten.amin.default, aten.amax.default)]
            parts += [] if valid else [emit(aten.full_like.default, parts[0], bound) for bound in (start, stop)]
            guards[emit(aten.cat.default, parts)] = Guard(describe(node), valid)
            node.replace_input_with(index, emit(aten.clamp.default, index, start, stop - 1))

    for node in list(graph.nodes):
        replace(node, protect)
    graph.output_node().args = ((*outputs_of(graph), *guards),)
    for node in graph.find_nodes(op="call_function", target=aten.index_put.default):
        replace(node, _wrap_negative_indices)
    apply(graph, {aten.index.Tensor}, _with_one_index)
    return IndexChecks(ranges, tuple(guards.values()))


def only_if(node: Node, is_reached: Node) -> None:
    """Makes the indices of an op in a branch of `torch.cond` valid whenever the branch is not taken."""
    for index, _, _ in list(_indices_of(node)):
        node.replace_input_with(index, emit(aten.mul.Tensor, index, cast(is_reached, value(index).dtype)))


def _wrap_negative_indices(node: Node) -> None:
    """Wraps the negative indices of an `index_put`, which IREE would take as addresses before the tensor."""
    indices, sizes = list(arguments(node)["indices"]), (stop for *_, stop in _indices_of(node))
    for n, index in enumerate(indices):
        if index is not None and value(index).dtype != torch.bool:
            indices[n] = _wrapped(index, next(sizes))
    node.update_arg(1, indices)


def _wrapped(index: Node, size: Size) -> Node:
    return emit(aten.where.self, emit(aten.lt.Scalar, index, 0), emit(aten.add.Tensor, index, size), index)


def _with_one_index(node: Node) -> Node | None:
    """Merges several indices into one flat index, because IREE cannot broadcast them if their sizes are dynamic."""
    x, indices = arguments(node).values()
    axes, sizes = [axis for axis, index in enumerate(indices) if index is not None], shape(x)
    if len(axes) < 2 or not formulas_in([shape(indices[axis]) for axis in axes]):
        return None
    merged = _wrapped(cast(indices[axes[0]], torch.int64), sizes[axes[0]])
    for axis in axes[1:]:
        scaled = emit(aten.mul.Tensor, merged, sizes[axis])
        merged = emit(aten.add.Tensor, scaled, _wrapped(indices[axis], sizes[axis]))
    # As in NumPy, the indices' axes replace the indexed axes if those are adjacent, and otherwise come first.
    position = axes[0] if axes[-1] - axes[0] < len(axes) else 0
    others = [axis for axis in range(len(sizes)) if axis not in axes]
    before, after = [sizes[axis] for axis in others[:position]], [sizes[axis] for axis in others[position:]]
    x = permute(x, [*others[:position], *axes, *others[position:]])
    x = reshape(x, [*before, product([sizes[axis] for axis in axes]), *after])
    return emit(aten.index.Tensor, x, [*[None] * position, merged])


def _indices_of(node: Node) -> Iterator[tuple[Node, Size, Size]]:
    """Yields each index that the op takes, with the start and the stop of its valid range."""
    if node.target is aten.embedding.default:
        named = arguments(node)
        yield named["indices"], 0, shape(named["weight"])[0]
    elif node.target is blocks.lookup:
        yield operand(node, 3), 0, shape(operand(node))[0]
    elif node.target in _ALONG_ONE_AXIS:
        named = arguments(node)
        yield named["index"], 0, (shape(named["self"]) or (1,))[named["dim"]]
    elif node.target in (aten.index.Tensor, aten.index_put.default):
        named = arguments(node)
        sizes, axis = shape(named["self"]), 0
        for index in named["indices"]:
            is_mask = index is not None and value(index).dtype == torch.bool
            if index is not None and not is_mask:
                yield index, 0 - sizes[axis], sizes[axis]
            axis += len(shape(index)) if is_mask else 1


def _is_arange(index: Node, stop: Size) -> bool:
    view = iota_view(index)
    if view is None or view.offset != 0:
        return False
    return [(size, stride) for size, stride in zip(view.shape, view.strides, strict=True) if stride] == [(stop, 1)]


def _is_clamped(index: Node, stop: Size) -> bool:
    """Tells whether the model itself clamps the index to an axis that cannot be empty."""
    source = dense_source(index)
    is_clamped = source.target is aten.clamp.default and source.args[1:] == (0, stop - 1)
    return is_clamped and statically_known_true(as_symbolic(stop) > 0)
