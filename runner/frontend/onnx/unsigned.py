"""Runs ops on uint16, uint32 and uint64 tensors in int64, because PyTorch and IREE can do little but convert those."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import onnx
import torch
from onnx import NodeProto

from runner.frontend.onnx.values import OnnxSequence, OnnxValue

_DTYPES = (torch.uint16, torch.uint32, torch.uint64)
_CONVERSIONS = {"Cast", "QuantizeLinear", "DequantizeLinear", "Identity", "Shape", "Size", "If", "Loop", "Scan"}
# These ops give the same bits whether the top bit of a uint64 is a sign or not.
_SIGNLESS = {"Add", "Sub", "Mul", "Equal", "Where", "BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor"} | {
    *("Concat", "Expand", "Flatten", "Gather", "Reshape", "Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze")
}

Translation = Callable[[Sequence[OnnxValue | None]], list[OnnxValue]]


def call(translation: Translation, node: NodeProto, inputs: Sequence[OnnxValue | None], opset: int) -> list[OnnxValue]:
    positions = [n for n, x in enumerate(inputs) if x and x.dtype in _DTYPES and not isinstance(x, OnnxSequence)]
    if not positions or node.op_type in _CONVERSIONS or not onnx.defs.has(node.op_type, opset, node.domain):
        return translation(inputs)
    schema, widened, dtypes = onnx.defs.get_schema(node.op_type, opset, node.domain), [*inputs], {}
    for n in positions:
        value = inputs[n]
        assert value
        wide = value.tensor.view(torch.int64) if value.dtype == torch.uint64 else value.tensor.long()
        if value.dtype == torch.uint64 and node.op_type not in _SIGNLESS:
            torch._assert_async((wide >= 0).all(), f"{node.op_type} needs its uint64 operands to be below 2^63")
        widened[n] = OnnxValue.of_tensor(wide)
        dtypes[schema.inputs[min(n, len(schema.inputs) - 1)].type_str] = value.dtype
    results = translation(widened)
    for n, result in enumerate(results):
        if dtype := dtypes.get(schema.outputs[min(n, len(schema.outputs) - 1)].type_str):
            results[n] = OnnxValue.of_tensor(result.tensor.to(dtype))
    return results
