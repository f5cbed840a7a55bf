"""Guards the integer divisions in a model that IREE imports, where a divisor of 0 would kill the process."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from runner.core.interface.signature import Guard
from runner.frontend.onnx.schedule import subgraphs


def guard(graph: GraphProto) -> tuple[Guard, ...]:
    """Makes each division that would trap divide by 1. Returns the guards, and adds a graph output for each.

    Raises NotImplementedError for a division that cannot be made safe.
    """
    guards, nodes = list[Guard](), list[NodeProto]()
    risky = {node.output[0]: dtype for node, dtype in _risky_divisions(graph, {})}
    for node in graph.node:
        if dtype := risky.pop(node.output[0], None):
            guards += _protect(node, dtype, nodes, graph)
        nodes.append(node)
    if risky:
        raise NotImplementedError("it cannot check an integer divisor inside a loop or a branch")
    copies = [NodeProto.FromString(node.SerializeToString()) for node in nodes]
    del graph.node[:]
    graph.node.extend(copies)
    return tuple(guards)


def _risky_divisions(graph: GraphProto, outer: dict[str, TensorProto]) -> Iterator[tuple[NodeProto, np.dtype[Any]]]:
    """Yields the signed integer divisions, in subgraphs too, whose divisor is not known to be positive."""
    types = {item.name: item.type.tensor_type.elem_type for item in (*graph.input, *graph.value_info, *graph.output)}
    constants = outer | {item.name: item for item in graph.initializer}
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute[0].HasField("t"):
            constants[node.output[0]] = node.attribute[0].t
        for inner in subgraphs(node):
            yield from _risky_divisions(inner, constants)
        if node.op_type in ("Div", "Mod") and types.get(node.output[0]):
            dtype, divisor = helper.tensor_dtype_to_np_dtype(types[node.output[0]]), constants.get(node.input[1])
            if dtype.kind == "u":  # IREE reads the top bit as a sign, which verifying on small numbers would miss.
                raise NotImplementedError("it divides unsigned integers wrongly")
            if dtype.kind == "i" and (divisor is None or not (numpy_helper.to_array(divisor) > 0).all()):
                yield node, dtype


def _protect(division: NodeProto, dtype: np.dtype[Any], nodes: list[NodeProto], graph: GraphProto) -> list[Guard]:
    def add(op: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(op, inputs, [f"tankrun.guard{len(nodes)}"], **attributes))
        return str(nodes[-1].output[0])

    def constant(value: Any, dtype: Any = dtype) -> str:
        return add("Constant", value=numpy_helper.from_array(np.array(value, dtype)))

    def forbid(condition: str, failure: str) -> Guard:
        flat = add("Reshape", add("Cast", add("Not", condition), to=TensorProto.INT64), constant([-1], np.int64))
        graph.output.append(helper.make_tensor_value_info(add("ReduceMin", flat), TensorProto.INT64, [1]))
        return Guard(division.name, None, failure)

    (dividend, divisor), least = division.input, np.iinfo(dtype).min
    is_zero = add("Equal", divisor, constant(0))
    overflows = add("And", add("Equal", dividend, constant(least)), add("Equal", divisor, constant(-1)))
    division.input[1] = add("Where", add("Or", is_zero, overflows), constant(1), divisor)
    guards = [forbid(is_zero, "an integer is divided by zero")]
    if division.op_type == "Div":
        guards.append(forbid(overflows, f"{least} is divided by -1, which overflows"))
    return guards
