"""Expands the ops that the ONNX standard defines in terms of other ops. The onnx library provides their bodies."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import onnx
from onnx import AttributeProto, FunctionProto, NodeProto, helper

from runner.frontend.onnx.schedule import all_nodes
from runner.frontend.onnx.values import OnnxValue, element_type


def body_of(node: NodeProto, inputs: Sequence[OnnxValue | None], opsets: Mapping[str, int]) -> FunctionProto | None:
    """Returns the function that defines the node's op, with the node's attributes filled in, or None."""
    opset = opsets.get(node.domain, 0)
    if not onnx.defs.has(node.op_type, opset, node.domain):
        return None
    schema = onnx.defs.get_schema(node.op_type, opset, node.domain)
    # A body may exist only for a later opset than the op's own, and then it names the opset that it is written in.
    if versions := schema.context_dependent_function_opset_versions:  # type: ignore[attr-defined]
        text = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
            _nearest(versions, opset), node.SerializeToString(), [_type_of(value) for value in inputs]
        )
    elif versions := schema.function_opset_versions:  # type: ignore[attr-defined]
        text = schema.get_function_with_opset_version(_nearest(versions, opset))  # type: ignore[attr-defined]
    else:
        return None
    function = FunctionProto.FromString(text)
    defaults = {name: item.default_value for name, item in schema.attributes.items() if item.default_value.type}
    _substitute(function, defaults | {item.name: item for item in node.attribute})
    return function if function.node else None


def _nearest(versions: Sequence[int], opset: int) -> int:
    return max((version for version in versions if version <= opset), default=min(versions))


def _type_of(value: OnnxValue | None) -> bytes:
    if value is None:
        return b""
    shape = [size if isinstance(size, int) else None for size in value.shape]
    return bytes(helper.make_tensor_type_proto(element_type(value.dtype), shape).SerializeToString())


def _substitute(function: FunctionProto, given: Mapping[str, AttributeProto]) -> None:
    for node in all_nodes(function.node):
        for attribute in [item for item in node.attribute if item.ref_attr_name]:
            if (source := given.get(attribute.ref_attr_name)) is None:
                node.attribute.remove(attribute)
            else:
                name = attribute.name
                attribute.CopyFrom(source)
                attribute.name = name
