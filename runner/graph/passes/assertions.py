"""Preserves a model's assertions on its data, which IREE's importer would drop.

They stay in the graph as calls of `aten._assert_async` until `guard` turns them into extra results of the program,
which the runtime checks after each call.
"""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Graph, Node

from runner.core.interface.signature import Guard
from runner.graph.edit import cast, emit, replace, reshape, scalar
from runner.graph.evaluate import outputs_of
from runner.graph.nodes import ASSERTION, aten, is_tensor, module_of, operand, value

_TENSOR_OPS: Mapping[Any, Any] = {
    operator.add: aten.add.Tensor,
    operator.sub: aten.sub.Tensor,
    operator.mul: aten.mul.Tensor,
    operator.truediv: aten.div.Tensor,
    operator.neg: aten.neg.default,
    operator.abs: aten.abs.default,
    operator.eq: aten.eq.Tensor,
    operator.ne: aten.ne.Tensor,
    operator.lt: aten.lt.Tensor,
    operator.le: aten.le.Tensor,
    operator.gt: aten.gt.Tensor,
    operator.ge: aten.ge.Tensor,
    operator.and_: aten.bitwise_and.Tensor,
    operator.or_: aten.bitwise_or.Tensor,
    torch.sym_not: aten.logical_not.default,
    torch.sym_ite: aten.where.self,
    torch.sym_min: aten.minimum.default,
    torch.sym_max: aten.maximum.default,
    torch.sym_float: aten.clone.default,
}
# These dtypes match the types that Python computes in.
_DTYPES: Mapping[type, torch.dtype] = {
    **dict.fromkeys((bool, torch.SymBool), torch.bool),
    **dict.fromkeys((int, torch.SymInt), torch.int64),
    **dict.fromkeys((float, torch.SymFloat), torch.float64),
}


def keep_in_tensors(graph: Graph) -> None:
    """Rewrites the condition of each `torch._check(x.item() ...)` with tensor ops, so that it needs no `item()`.

    An `item()` that the model also uses for something else stays in the graph, and is refused later.
    """

    def as_tensor(number: Any) -> Node:
        dtype = _DTYPES[type(value(number) if isinstance(number, Node) else number)]
        if not _reads_data(number):
            return scalar(graph.find_nodes(op="placeholder")[0], number, dtype)
        if number.target is aten._local_scalar_dense.default:
            return cast(reshape(operand(number), ()), dtype)
        operands = [as_tensor(item) for item in number.args]
        if number.target is operator.mod:
            return emit(aten.remainder.Scalar, operands[0], number.args[1])
        if number.target is operator.floordiv:
            return emit(aten.div.Tensor_mode, operands[0], number.args[1], rounding_mode="floor")
        if dtype == torch.float64:
            operands = [item if value(item).dtype == torch.bool else cast(item, dtype) for item in operands]
        return emit(_TENSOR_OPS[number.target], *operands)

    def assert_on_tensors(check: Node) -> None:
        emit(ASSERTION, as_tensor(check.args[0]), "the condition of a torch._check is false")

    for check in graph.find_nodes(op="call_function", target=aten._assert_scalar.default):
        condition: Any = check.args[0]
        if _reads_data(condition) and _has_tensor_form(condition):
            replace(check, assert_on_tensors)
            graph.erase_node(check)
    for node in reversed(graph.nodes):
        if node.op == "call_function" and not node.users and _reads_data(node):
            graph.erase_node(node)


def only_if(assertion: Node, is_reached: Node) -> None:
    """Makes an assertion in a branch of `torch.cond` pass whenever the branch is not taken."""
    skipped = emit(aten.logical_not.default, is_reached)
    assertion.update_arg(0, emit(aten.logical_or.default, _condition(assertion), skipped))


def guard(graph: Graph) -> tuple[Guard, ...]:
    """Replaces the assertions by one result per module and message, which is 1 if all of those assertions hold."""
    results: dict[Guard, Node] = {}

    def add_result(assertion: Node) -> None:
        key, holds = Guard(module_of(assertion), None, str(assertion.args[1])), _condition(assertion)
        results[key] = emit(aten.logical_and.default, results[key], holds) if key in results else holds

    for assertion in graph.find_nodes(op="call_function", target=ASSERTION):
        replace(assertion, add_result)
        graph.erase_node(assertion)
    with graph.inserting_before(graph.output_node()):
        flags = [reshape(cast(holds, torch.int64), (1,)) for holds in results.values()]
    graph.output_node().args = ((*outputs_of(graph), *flags),)
    return tuple(results)


def _condition(assertion: Node) -> Node:
    """Returns an assertion's condition, which may be any tensor of one element, as a boolean scalar."""
    condition = reshape(operand(assertion), ())
    return condition if value(condition).dtype == torch.bool else emit(aten.ne.Scalar, condition, 0)


def _reads_data(number: Any) -> bool:
    """Returns whether a number comes from `item()`. Its symbolic value cannot tell, as a check may have fixed it."""
    if not isinstance(number, Node) or is_tensor(number) or number.target is aten._assert_scalar.default:
        return False
    return number.target is aten._local_scalar_dense.default or any(map(_reads_data, number.all_input_nodes))


def _has_tensor_form(number: Node) -> bool:
    if not _reads_data(number) or number.target is aten._local_scalar_dense.default:
        return True
    # Any other divisor would need a check of its own.
    is_division = number.target in (operator.mod, operator.floordiv) and isinstance(number.args[1], int)
    return (is_division or number.target in _TENSOR_OPS) and all(map(_has_tensor_form, number.all_input_nodes))
