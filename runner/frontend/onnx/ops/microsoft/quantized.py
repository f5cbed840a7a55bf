"""Translates ONNX Runtime's quantized ops. Most dequantize their inputs, compute in float32 and quantize the result."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from runner.frontend.onnx.ops import elementwise, normalization, windows
from runner.frontend.onnx.ops.matmul import gemm
from runner.frontend.onnx.ops.microsoft.attention import attention
from runner.frontend.onnx.ops.microsoft.fused import embed
from runner.frontend.onnx.ops.movement import along
from runner.frontend.onnx.ops.quantization import broadcast, dequantize, matmul_of_codes, quantize, quantize_by_range
from runner.frontend.onnx.ops.table import op
from runner.frontend.onnx.values import OnnxValue, Untranslatable
from runner.graph.ops.opaque import moved


def _on_codes(function: Callable[..., Tensor], operands: int) -> Callable[..., OnnxValue]:
    """Translates an op whose inputs are each operand with its scale and zero point, and then those of the result."""

    def translation(*inputs: OnnxValue | None, channels_last: int = 0, **settings: Any) -> OnnxValue:
        given: list[Any] = [*inputs, None]
        values = [dequantize(*given[3 * n : 3 * n + 3]) for n in range(operands)]
        result = function(*(moved(x, -1, 1) if channels_last else x for x in values), **settings)
        scale, zero_point = given[3 * operands : 3 * operands + 2]
        return quantize(moved(result, 1, -1) if channels_last else result, scale, zero_point or _zero(given[0]))

    return translation


_ON_CODES: dict[str, tuple[Callable[..., Tensor], int]] = {
    "Add": (torch.add, 2),
    "Mul": (torch.mul, 2),
    "Sigmoid": (torch.sigmoid, 1),
    "Softmax": (lambda x, axis=-1, **settings: normalization.softmax(x, axis=axis, **settings), 1),
    "LeakyRelu": (elementwise.leaky_relu, 1),
    "AveragePool": (windows.average_pool, 1),
    "GlobalAveragePool": (lambda x: x.mean([*range(2, x.dim())], keepdim=True), 1),
}
for _name, _entry in _ON_CODES.items():
    op(f"com.microsoft.QLinear{_name}", folds=False)(_on_codes(*_entry))


@op("com.microsoft.QLinearConcat", folds=False)
def quantized_concat(scale: OnnxValue, zero_point: OnnxValue, *inputs: OnnxValue, axis: int) -> OnnxValue:
    return _on_codes(lambda *parts: torch.cat(parts, axis), len(inputs) // 3)(*inputs, scale, zero_point)


@op("com.microsoft.QLinearWhere", folds=False)
def quantized_where(condition: Tensor, *inputs: OnnxValue) -> OnnxValue:
    return _on_codes(lambda a, b: torch.where(condition, a, b), 2)(*inputs)


@op("com.microsoft.QGemm", folds=False)
def quantized_gemm(
    a: OnnxValue,
    a_scale: OnnxValue,
    a_zp: OnnxValue,
    b: OnnxValue,
    b_scale: OnnxValue,
    b_zp: OnnxValue,
    bias: Tensor | None = None,
    scale: OnnxValue | None = None,
    zero_point: OnnxValue | None = None,
    **settings: Any,
) -> Tensor | OnnxValue:
    weight = dequantize(b, b_scale, b_zp, axis=0 if settings.get("transB") else 1)
    added = None if bias is None else bias * (a_scale.tensor * b_scale.tensor * settings.get("alpha", 1))
    result = gemm(dequantize(a, a_scale, a_zp), weight, added, **settings)
    return quantize(result, scale, zero_point) if scale else result


@op("com.microsoft.DynamicQuantizeMatMul", folds=False)
def dynamically_quantized_matmul(
    a: Tensor, b: OnnxValue, b_scale: OnnxValue, b_zp: OnnxValue | None = None, bias: Tensor | None = None
) -> Tensor:
    codes, scale, zero_point = quantize_by_range(a)
    return matmul_of_codes(codes, b, scale, b_scale, zero_point, b_zp, bias)


@op("com.microsoft.QAttention", folds=False)
def quantized_attention(
    x: OnnxValue,
    weight: OnnxValue,
    bias: Tensor,
    x_scale: OnnxValue,
    weight_scale: OnnxValue,
    mask: Tensor | None = None,
    x_zp: OnnxValue | None = None,
    weight_zp: OnnxValue | None = None,
    past: Tensor | None = None,
    **settings: Any,
) -> list[Tensor]:
    operands = dequantize(x, x_scale, x_zp), dequantize(weight, weight_scale, weight_zp)
    return attention(*operands, bias, mask, past, **settings)


@op("com.microsoft.QEmbedLayerNormalization", folds=False)
def quantized_embed(ids: Tensor, segment_ids: Tensor | None, *inputs: OnnxValue | None, **settings: Any) -> Any:
    """After the ids come five quantized tensors, the mask, and then the five scales and the five zero points."""
    given: Any = inputs
    tables: Any = [
        x and dequantize(x, scale, zp) for x, scale, zp in zip(given[:5], given[6:11], given[11:], strict=True)
    ]
    return embed(ids, segment_ids, *tables, mask=given[5] and given[5].tensor, **settings)  # type: ignore[misc]


@op("com.microsoft.MatMulNBits", folds=False)
def matmul_of_blocks(
    x: Tensor,
    packed: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    bits: int = 4,
    block_size: int,
    accuracy_level: int = 0,
) -> Tensor:
    scales, blocks = scales.reshape(N, -1), torch.arange(K) // block_size if groups is None else groups[:K].long()
    codes = _unpacked(packed.reshape(N, -1), bits)[:, :K]
    if zero_points is not None:
        zero_points = zero_points.reshape(N, -1)
        zero_points = zero_points if zero_points.is_floating_point() else _unpacked(zero_points, bits)
    steps = codes - (2 ** (bits - 1) if zero_points is None else zero_points[:, blocks])
    return functional.linear(x, steps.to(x.dtype) * scales[:, blocks], bias)


@op("com.microsoft.GatherBlockQuantized", folds=False)
def gather_of_blocks(
    table: OnnxValue,
    indices: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    codes, middle = table.tensor.int(), 0
    if table.dtype == torch.uint8:
        codes, middle = _unpacked(table.tensor, bits), 2 ** (bits - 1)
        zero_points = None if zero_points is None else _unpacked(zero_points, bits)
    steps = codes - (middle if zero_points is None else broadcast(zero_points.int(), codes, quantize_axis, block_size))
    return along(steps.to(scales.dtype) * broadcast(scales, codes, quantize_axis, block_size), gather_axis, indices)


def _unpacked(packed: Tensor, bits: int) -> Tensor:
    """Splits each byte along the last axis into codes, from its lowest bits up."""
    if 8 % bits:
        raise Untranslatable(f"codes of {bits} bits have no translation")
    return torch.stack([(packed.int() >> shift) & (2**bits - 1) for shift in range(0, 8, bits)], -1).flatten(-2)


def _zero(like: OnnxValue) -> OnnxValue:
    return OnnxValue.of_tensor(like.tensor.new_zeros(()))
