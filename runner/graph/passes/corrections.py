"""Rewrites the unfused ops that IREE lacks, or gets wrong on values that an example seldom holds.

Verification would miss such errors, so these ops are always replaced. The pass runs after fusion, so that patterns and
epilogues see the ops as the model wrote them.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._guards import detect_fake_mode
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate, map_arg
from torch.utils._python_dispatch import TorchDispatchMode

from runner.graph import edit
from runner.graph.nodes import arguments, aten, is_constant, is_tensor, shape, value
from runner.graph.passes import views
from runner.graph.passes.decompositions.registry import COMPLEX, LATE, Decomposition
from runner.graph.sizes import SYMBOLIC, as_symbolic, size_of

_Table = Mapping[Any, Decomposition]

# int8 is widened too, because IREE cannot combine it with a Python number.
_SIGNED = {torch.int8: torch.int32, torch.uint8: torch.int32, torch.uint16: torch.int32, torch.uint32: torch.int64}
# IREE handles booleans correctly in these ops. In the others it reads true as -1, and true plus true is false.
_BINARY_LOGICAL = {aten.logical_and, aten.logical_or, aten.logical_xor}
_LOGICAL = {*_BINARY_LOGICAL, aten.logical_not, aten.bitwise_not, aten.where, aten.any}
_BITWISE = {aten.bitwise_and.Tensor, aten.bitwise_or.Tensor, aten.bitwise_xor.Tensor}
_ARITHMETIC = {torch.Tag.pointwise, torch.Tag.reduction}
_UNTAGGED = {
    aten.constant_pad_nd.default,
    aten.max_pool2d_with_indices.default,
    aten.cumsum.default,
    aten.sort.default,
    aten.sort.stable,
    aten.topk.default,
    aten.mm.default,
    aten.bmm.default,
    aten.median.dim,
    aten.kthvalue.default,
    aten.searchsorted.Tensor,
    aten.scatter_add.default,
    aten.scatter_reduce.two,
}
_WITH_SCALAR_SLICES = {aten.select_scatter.default, aten.diagonal_scatter.default}
# These ops write a Python number. Each maps to the position of that argument.
_FILLS = {
    aten.scalar_tensor.default: 0,
    aten.full.default: 1,
    aten.full_like.default: 1,
    aten.constant_pad_nd.default: 2,
    aten.scatter.value: 3,
}


def correct(graph: Graph) -> None:
    edit.apply(graph, _FILLS, _normalize_bool_fill)
    for rule in (_scalars_as_vectors, _widened, _promoted, _decomposed, _broadcast):
        edit.apply(graph, {node.target for node in graph.nodes}, rule)
    views.canonicalize(graph)


def decompose_with(graph: Graph, table: _Table) -> None:
    """Replaces each call on real numbers that has a decomposition in the table."""
    edit.apply(graph, {*table, operator.getitem}, functools.partial(_decomposed, real=table, complexes={}))
    views.canonicalize(graph)


def _normalize_bool_fill(node: Node) -> None:
    """Converts a number that fills booleans to a bool. IREE would keep its lowest bit, which makes 2 false."""
    position = _FILLS[node.target]  # type: ignore[index]
    if value(node).dtype == torch.bool and position < len(node.args) and type(node.args[position]) in (int, float):
        node.update_arg(position, bool(node.args[position]))


def _scalars_as_vectors(node: Node) -> Node | None:
    """Reshapes the scalar operands of an op with a `dim` to vectors, because IREE rejects axis 0 of a scalar."""
    call, _ = _call_of(node)
    if not _is_left_to_iree(node) or call.target in _WITH_SCALAR_SLICES:
        return None
    scalars = [x for x in call.all_input_nodes if not shape(x)]
    if not scalars or not {"dim", "dims"} & arguments(call).keys():
        return None
    return edit.reshape(_with_operands(node, {x: edit.reshape(x, (1,)) for x in scalars}), shape(node))


def _widened(node: Node) -> Node | None:
    """Widens unsigned and boolean operands. IREE mostly reads their top bit as a sign, so 200 / 255 is negative."""
    call, _ = _call_of(node)
    if not _is_left_to_iree(node) or not (_has_tag(call, *_ARITHMETIC) or call.target in _UNTAGGED):
        return None
    dtypes = {x: value(x).dtype for x in call.all_input_nodes}
    is_logical = _overload_packet(call) in _LOGICAL or (call.target in _BITWISE and {*dtypes.values()} == {torch.bool})
    signed = _SIGNED if is_logical else _SIGNED | {torch.bool: torch.int32}
    wide = {x: edit.cast(x, signed[dtype]) for x, dtype in dtypes.items() if dtype in signed}
    return edit.cast(_with_operands(node, wide), value(node).dtype) if wide else None


def _promoted(node: Node) -> Node | None:
    """Casts the integer operands of an elementwise op with a float result, such as `sqrt`. IREE often fails on them."""
    if not _is_left_to_iree(node) or not _has_tag(node, torch.Tag.pointwise) or not value(node).is_floating_point():
        return None
    signed = [x for x in node.all_input_nodes if value(x).dtype.is_signed]
    integers = [x for x in signed if not (value(x).is_floating_point() or value(x).is_complex())]
    return _with_operands(node, {x: edit.cast(x, value(node).dtype) for x in integers}) if integers else None


def _broadcast(node: Node) -> Node | None:
    """Broadcasts the operands of a logical op, because IREE gives its result the shape of the first operand."""
    if _overload_packet(node) not in _BINARY_LOGICAL or all(shape(x) == shape(node) for x in node.all_input_nodes):
        return None
    return _with_operands(node, {x: edit.emit(aten.expand.default, x, list(shape(node))) for x in node.all_input_nodes})


def _decomposed(node: Node, real: _Table = LATE, complexes: _Table = COMPLEX) -> Node | None:
    """Applies the op's decomposition. Each result is decomposed separately, and duplicates are merged afterwards."""
    call, _ = _call_of(node)
    is_complex = any(is_tensor(x) and value(x).is_complex() for x in (node, *call.all_input_nodes))
    decomposition = (complexes if is_complex else real).get(call.target)
    if not decomposition or not is_tensor(node) or is_constant(node):
        return None
    return traced(node, decomposition, call.args, call.kwargs)


def traced(node: Node, function: Callable[..., Any], args: Sequence[Any], kwargs: Any = None) -> Node | None:
    """Traces PyTorch code into nodes that can replace `node`. Returns None if the code returns NotImplemented."""
    recorder, position = _Recorder(node), _call_of(node)[1]
    args, kwargs = map_arg(as_symbolic((args, kwargs or {})), functools.cache(recorder.fake_for))
    mode = detect_fake_mode(value(node))
    assert mode and mode.shape_env
    with mode, mode.shape_env.suppress_guards(), recorder:
        result = function(*args, **kwargs)
    if result is NotImplemented:
        return None
    return edit.cast(recorder.node_of(result if position is None else result[position]), value(node).dtype)


def _call_of(node: Node) -> tuple[Node, int | None]:
    """Returns the call that computes a node and, if that call has several results, the node's index among them."""
    arguments: Any = node.args
    return (arguments[0], arguments[1]) if node.target is operator.getitem else (node, None)


def _with_operands(node: Node, substitutes: Mapping[Node, Node]) -> Node:
    """Emits the node's op again with some of its operands replaced, and returns the corresponding result."""
    call, position = _call_of(node)
    assert callable(call.target)
    args, kwargs = map_arg((call.args, call.kwargs), lambda x: substitutes.get(x, x))
    result = edit.emit(call.target, *args, **kwargs)
    return result if position is None else edit.emit(operator.getitem, result, position)


def _is_left_to_iree(node: Node) -> bool:
    return isinstance(_call_of(node)[0].target, torch._ops.OpOverload) and is_tensor(node) and not is_constant(node)


def _has_tag(call: Node, *tags: torch.Tag) -> bool:
    return any(tag in getattr(call.target, "tags", ()) for tag in tags)


def _overload_packet(call: Node) -> Any:
    return getattr(call.target, "overloadpacket", None)


class _Recorder(TorchDispatchMode):
    """Turns plain PyTorch code into nodes at the graph's insertion point."""

    def __init__(self, neighbour: Node) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._neighbour = neighbour
        self._nodes: dict[int, tuple[Node, torch.Tensor]] = {}

    def fake_for(self, node: Node) -> torch.Tensor:
        """Returns a new fake tensor for the node. Its own would not identify it, because nodes may share one."""
        with value(node).fake_mode:  # type: ignore[attr-defined]
            tensor = value(node).new_empty(value(node).shape)
        self._nodes[id(tensor)] = node, tensor
        return tensor

    def node_of(self, argument: Any) -> Any:
        if isinstance(argument, torch.Tensor):
            return self._nodes[id(argument)][0]
        return size_of(argument) if isinstance(argument, SYMBOLIC) else argument

    def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if not isinstance(op._schema.returns[0].type, torch.TensorType):
            return op(*args, **kwargs or {})
        if op is aten.detach.default:
            return self.fake_for(self.node_of(args[0]))
        operands, keywords = map_aggregate((tuple(args), kwargs or {}), self.node_of)
        # Our graph has no strides, so what PyTorch dispatches as a view must be recorded as a reshape.
        target = aten.reshape.default if op is aten.view.default else op
        node = edit.emit_beside(self._neighbour, target, *operands, **keywords)
        if isinstance(node.meta["val"], torch.Tensor):
            return self.fake_for(node)
        return tuple(self.fake_for(edit.emit(operator.getitem, node, n)) for n in range(len(node.meta["val"])))
