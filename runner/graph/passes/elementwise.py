"""Fuses the elementwise ops and the data movement between kernels into kernels of their own.

On cuda, IREE gives such work a thread block for every 64 or 128 elements, so that its time goes into starting blocks.
On the CPU, it seldom vectorises such work if a size is dynamic. It also makes a separate copy of each strided slice and
of each part of a concatenation.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from functools import partial

import torch
from torch.fx import Graph, Node

from runner.graph.edit import emit, prune, replace, reshape
from runner.graph.nodes import Shape, arguments, aten, is_constant, is_float32, is_tensor, numel, operand, shape, value
from runner.graph.ops.elementwise import COLUMN, INSIDE, ROW, Elementwise, ElementwiseStep, Term
from runner.graph.ops.fused import FusedOp
from runner.graph.passes.epilogues import as_calls, runs_on_gpus
from runner.graph.passes.precision import SIXTEEN_BIT
from runner.graph.sizes import Size, formulas_in, product
from runner.graph.views import VIEW_OPS, View, start_along

_JOINS = (aten.cat.default, aten.constant_pad_nd.default)
_UNFUSED_BY_IREE = (*_JOINS, aten.slice.Tensor, aten.select.int)
# IREE passes a kernel at most 16 buffers and 64 constants.
_MAX_OPERANDS = 15
_MAX_DYNAMIC_SIZES = 48
_MAX_STEPS = 250
_MAX_OPS = 64
_MIN_COLUMNS = 8

Place = tuple[Term, ...]
"""A place is an element's coordinate along each axis of a tensor."""


class _TooLargeError(Exception):
    pass


def fuse(graph: Graph, *, on_cpu: bool) -> None:
    # Going backwards, an op that a group leaves out then feeds a kernel, and so ends a group of its own.
    for node in reversed(list(graph.nodes)):
        if node.users and _can_fuse(node, on_cpu) and is_float32(node) and not _is_free(node) and _feeds_a_kernel(node):
            replace(node, partial(_fuse, on_cpu=on_cpu))
    prune(graph)


def _fuse(root: Node, on_cpu: bool) -> Node | None:
    group = _group_of(root, on_cpu) if not on_cpu or _gains_on_cpu(root) else []
    while group and not _is_fused_by_iree(group, on_cpu):
        try:
            return _ProgramBuilder(group).emit_for(root)
        except _TooLargeError:
            group = group[: len(group) // 2]
    return None


def _gains_on_cpu(root: Node) -> bool:
    """Tells whether the result is dynamic, where IREE's loops are poor, and its rows are long enough for vectors."""
    columns = next((size for size in reversed(shape(root)) if size != 1), 1)
    is_wide = not isinstance(columns, int) or columns >= _MIN_COLUMNS
    return is_wide and bool(formulas_in(shape(root)))


def _group_of(root: Node, on_cpu: bool) -> list[Node]:
    """Returns the root and the ops to compute with it, last first. Arithmetic that others need too is left out."""
    group, pending = {root: None}, set(root.all_input_nodes)

    def is_private(node: Node) -> bool:
        return all(user in group and (user is root or not _is_view(user) or is_private(user)) for user in node.users)

    while pending and len(group) < _MAX_OPS:
        pending.remove(node := max(pending))
        is_readable = not on_cpu or all(map(is_float32, node.all_input_nodes)) if _can_fuse(node, on_cpu) else False
        if is_readable and (_is_view(node) or is_private(node)):
            group[node] = None
            pending.update(node.all_input_nodes)
    return list(group)


def _can_fuse(node: Node, on_cpu: bool) -> bool:
    if node.op != "call_function" or not is_tensor(node) or is_constant(node) or not (on_cpu or runs_on_gpus(node)):
        return False
    if node.target is aten._to_copy.default:
        return is_float32(node) and value(operand(node)).dtype in SIXTEEN_BIT
    if node.target in VIEW_OPS:
        is_float = value(node).dtype in (torch.float32, *SIXTEEN_BIT) and 0 not in shape(node)
        return is_float and (node.target is aten.reshape.default or _view_of_operand(node) is not None)
    if not isinstance(node.target, torch._ops.OpOverload) or not node.all_input_nodes:
        return False
    if not all(map(is_tensor, node.all_input_nodes)) or not is_float32(node, *node.all_input_nodes):
        return False
    if node.target in _JOINS:
        return not formulas_in(arguments(node).get("value"))
    return isinstance(node.args[0], Node) and not formulas_in((node.args, node.kwargs)) and bool(as_calls(node))


def _view_of_operand(node: Node) -> View | None:
    return View.dense(shape(operand(node))).after(node)


def _is_view(node: Node) -> bool:
    """Tells whether the node only says how to read its operand. A load widens a 16-bit element at no cost."""
    return node.target in VIEW_OPS or node.target is aten._to_copy.default


def _is_free(node: Node) -> bool:
    """Tells whether a kernel can read the node without a copy, as a run of its operand's elements."""
    if node.target in (aten.reshape.default, aten._to_copy.default):
        return value(node).dtype in (torch.float32, *SIXTEEN_BIT)
    view = _view_of_operand(node) if node.target in VIEW_OPS else None
    return view is not None and view.strides == View.dense(view.shape).strides


def _feeds_a_kernel(node: Node) -> bool:
    """Tells whether the node has to be stored, as a kernel's operand or as one of the model's results."""
    return any(
        user.op == "output" or isinstance(user.target, FusedOp) or (_is_free(user) and _feeds_a_kernel(user))
        for user in node.users
    )


def _is_fused_by_iree(group: Sequence[Node], on_cpu: bool) -> bool:
    """Tells whether IREE would do the group's work in the dispatch that computes one of its operands."""
    sources = {source for node in group for source in node.all_input_nodes} - set(group)
    return not any(node.target in _UNFUSED_BY_IREE for node in group) and any(
        source.op == "call_function"
        and not (is_constant(source) or isinstance(source.target, FusedOp) or _can_fuse(source, on_cpu))
        and numel(source) == numel(group[0])
        for source in sources
    )


class _ProgramBuilder:
    """Writes the instructions that compute one element of a group's result, by asking each op for one of its own."""

    def __init__(self, group: Container[Node]) -> None:
        self._group, self._arithmetic = group, 0
        self._operands: dict[Node, str] = {}
        self._steps: list[ElementwiseStep] = []
        self._names: dict[str, str] = {}
        self._elements: dict[tuple[Node, Place, Term], Term] = {}

    def emit_for(self, root: Node) -> Node:
        sizes = shape(root)
        split = max((axis for axis, size in enumerate(sizes) if size != 1), default=0)
        place = (*self._unravel(ROW, sizes[:split]), *self._unravel(COLUMN, sizes[split:]))
        result = self._element(root, place, INSIDE)
        assert result == f"step{len(self._steps) - 1}"
        operands, steps = list(self._operands), tuple(self._steps)
        if len(operands) > _MAX_OPERANDS or len(set(formulas_in(steps))) > _MAX_DYNAMIC_SIZES:
            raise _TooLargeError
        matrix = product(sizes[:split]), product(sizes[split:])
        op = Elementwise(*matrix, tuple(map(numel, operands)), steps, self._arithmetic)
        return reshape(emit(op, *operands), sizes)

    def _element(self, node: Node, place: Place, mask: Term) -> Term:
        """Returns the node's element at a place. Where the mask is false, the place may be outside the tensor."""
        place = tuple(0 if size == 1 else at for size, at in zip(shape(node), place, strict=True))
        if (key := (node, place, mask)) not in self._elements:
            self._elements[key] = self._compute(*key) if node in self._group else self._load(*key)
        return self._elements[key]

    def _load(self, node: Node, place: Place, mask: Term) -> Term:
        buffer = self._operands.setdefault(node, f"operand{len(self._operands)}")
        return self._step("load", buffer, self._ravel(place, shape(node)), mask)

    def _compute(self, node: Node, place: Place, mask: Term) -> Term:
        if node.target is aten.cat.default:
            return self._concatenated(node, place, mask)
        if node.target is aten.constant_pad_nd.default:
            return self._padded(node, place, mask)
        if _is_view(node):
            return self._element(operand(node), self._before_view(node, place), mask)
        result: Term = 0.0
        for function, *items in as_calls(node):
            terms = [result if item is None else self._broadcast(item, place, mask) for item in items]
            result, self._arithmetic = self._step(function, *terms), self._arithmetic + 1
        return result

    def _broadcast(self, item: Node | float, place: Place, mask: Term) -> Term:
        if not isinstance(item, Node):
            return float(item)
        return self._element(item, place[len(place) - len(shape(item)) :], mask)

    def _concatenated(self, node: Node, place: Place, mask: Term) -> Term:
        parts, axis = arguments(node).values()
        starts: list[Size] = [0]
        for part in parts:
            starts.append(starts[-1] + shape(part)[axis])
        result = None
        for part, start, stop in zip(parts, starts, starts[1:], strict=False):
            own = list(place)
            own[axis] = self._sum(place[axis], 0 - start)
            is_here = self._within(mask, place[axis], start, stop, starts[-1])
            element = self._element(part, tuple(own), is_here)
            result = element if result is None else self._step("where", is_here, element, result)
        assert result is not None
        return result

    def _padded(self, node: Node, place: Place, mask: Term) -> Term:
        source, sides, fill = arguments(node).values()
        own = list(place)
        for n, before in enumerate(sides[::2], 1):
            mask = self._within(mask, place[-n], before, before + shape(source)[-n], shape(node)[-n])
            own[-n] = self._sum(place[-n], 0 - before)
        return self._step("where", mask, self._element(source, tuple(own), mask), float(fill))

    def _within(self, mask: Term, at: Term, start: Size, stop: Size, length: Size) -> Term:
        """Narrows the mask to the coordinates from `start` to `stop`, along an axis of this length."""
        if start != 0:
            mask = self._step("both", mask, self._step("not_less", at, start))
        return mask if stop == length else self._step("both", mask, self._step("less", at, stop))

    def _before_view(self, node: Node, place: Place) -> Place:
        """Returns the place in a view's operand that holds the view's element at `place`."""
        named, before = arguments(node), shape(operand(node))
        if node.target is aten.reshape.default:
            return self._before_reshape(place, shape(node), before)
        if node.target is aten.permute.default:
            by_axis = {axis % len(place): at for axis, at in zip(named["dims"], place, strict=True)}
            return tuple(by_axis[axis] for axis in range(len(place)))
        if node.target in (aten.expand.default, aten._to_copy.default):
            return place[len(place) - len(before) :]
        axis = named["dim"] % len(before)
        start = start_along(before[axis], named.get("index") or named.get("start"))
        assert start is not None
        if node.target is aten.select.int:
            return (*place[:axis], start, *place[axis:])
        return (*place[:axis], self._sum(self._scaled(place[axis], named["step"]), start), *place[axis + 1 :])

    def _before_reshape(self, place: Place, after: Shape, before: Shape) -> Place:
        """Converts the smallest runs of axes apart, so that an axis which the reshape keeps costs no division."""
        for kept in range(len(after) - 1, 0, -1):
            for start in range(len(before) - 1, 0, -1):
                if product(after[kept:]) == product(before[start:]):
                    inner = self._unravel(self._ravel(place[kept:], after[kept:]), before[start:])
                    return (*self._before_reshape(place[:kept], after[:kept], before[:start]), *inner)
        return self._unravel(self._ravel(place, after), before)

    def _ravel(self, place: Place, sizes: Shape) -> Term:
        offset: Term = 0
        for at, size in zip(place, sizes, strict=True):
            offset = self._sum(self._scaled(offset, size), at)
        return offset

    def _unravel(self, offset: Term, sizes: Shape) -> Place:
        place: list[Term] = []
        for axis, size in reversed(list(enumerate(sizes))):
            if size == 1 or offset == 0:
                place.insert(0, 0)
            elif product(sizes[:axis]) == 1:
                place.insert(0, offset)
            else:
                place.insert(0, self._step("remainder", offset, size))
                offset = self._step("quotient", offset, size)
        return tuple(place)

    def _sum(self, a: Term, b: Term) -> Term:
        return a if b == 0 else b if a == 0 else self._step("add", a, b)

    def _scaled(self, a: Term, factor: Size) -> Term:
        return a if a == 0 or factor == 1 else self._step("mul", a, factor)

    def _step(self, function: str, *terms: Term) -> str:
        step = ElementwiseStep(function, terms)
        if repr(step) not in self._names:  # As text, 0.0 differs from -0.0.
            if len(self._steps) == _MAX_STEPS:
                raise _TooLargeError
            self._names[repr(step)] = f"step{len(self._steps)}"
            self._steps.append(step)
        return self._names[repr(step)]
