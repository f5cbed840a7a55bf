"""Translates quantization, and the integer matmuls and convolutions. The suffix `_zp` means zero point.

A layer with a stored weight is traced in float32, on operands that are marked with the file's own scales. On the CPU,
`graph.passes.prequantized` then gives it an integer kernel.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from runner.frontend.onnx.fusions import OWN_DOMAIN
from runner.frontend.onnx.ops.matmul import matmul, matmul_add
from runner.frontend.onnx.ops.table import op
from runner.frontend.onnx.ops.windows import conv
from runner.frontend.onnx.values import FOUR_BIT, OnnxValue, carrier_of, torch_dtype
from runner.graph.ops import markers

_MIDDLE = {torch.uint8: 128, torch.int8: 0, **dict.fromkeys(FOUR_BIT, 0)}
"""A weight's codes fit a signed byte once this is subtracted."""


@dataclass(frozen=True, eq=False, kw_only=True)
class _FreshCodes(OnnxValue):
    """Holds a quantized tensor together with what it was quantized from."""

    source: Tensor
    steps: Tensor
    """These are the codes as floats, before they saturate. Dequantizing them needs no tensor of integers."""
    scale: OnnxValue
    zero_point: OnnxValue | None


@op("QuantizeLinear", "com.microsoft.QuantizeLinear", folds=False)
def quantize(
    x: Tensor,
    scale: OnnxValue,
    zero_point: OnnxValue | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
    precision: int = 0,
) -> OnnxValue:
    dtype = zero_point.dtype if zero_point else torch_dtype(output_dtype) if output_dtype else torch.uint8
    steps = (x / broadcast(scale.tensor, x, axis, block_size)).round().float()
    steps = steps + broadcast(zero_point.tensor, x, axis, block_size).int() if zero_point else steps
    return _FreshCodes(
        dtype, traced=_saturated(steps, dtype), source=x, steps=steps, scale=scale, zero_point=zero_point
    )


@op("DynamicQuantizeLinear", folds=False)
def quantize_by_range(x: Tensor) -> tuple[OnnxValue, OnnxValue, OnnxValue]:
    rows = torch.atleast_2d(x)
    low, high = rows.amin(-1).amin().clamp(max=0), rows.amax(-1).amax().clamp(min=0)
    scale = OnnxValue.of_tensor(torch.where(high == low, 1, (high - low) / 255))
    zero_point = OnnxValue.of_tensor(_saturated((-low / scale.tensor).round(), torch.uint8))
    return quantize(x, scale, zero_point), scale, zero_point


@op("DequantizeLinear", "com.microsoft.DequantizeLinear", folds=False)
def dequantize(
    x: OnnxValue,
    scale: OnnxValue,
    zero_point: OnnxValue | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    scales = broadcast(scale.tensor, x.tensor, axis, block_size)
    if isinstance(x, _FreshCodes) and x.dtype.itemsize < 4:
        zeros = broadcast(zero_point.tensor, x.steps, axis, block_size).int() if zero_point else 0
        result = (x.steps.clamp(*_range_of(x.dtype)) - zeros).to(scale.dtype) * scales
    else:
        result = centred(x.tensor, _optional(zero_point), axis, block_size).to(scale.dtype) * scales
    if output_dtype and torch_dtype(output_dtype) != scale.dtype:
        return result.to(torch_dtype(output_dtype))
    if block_size or scale.dtype != torch.float32 or x.dtype not in _MIDDLE or len(scale.shape) > 1:
        return result
    if x.numbers is not None:
        return _as_weight(result, x, scale, zero_point, axis)
    offsets = zero_point.tensor.float() if zero_point else scales.new_zeros(())
    if scales.dim() or offsets.numel() > 1 or x.dtype in FOUR_BIT:
        return result
    is_undone = isinstance(x, _FreshCodes) and _are_same(x.scale, scale) and _are_same(x.zero_point, zero_point)
    source = x.source if isinstance(x, _FreshCodes) and is_undone and x.source.dtype == torch.float32 else result
    return markers.mark_activation(result, source, torch.stack([scales, offsets.reshape(()) + 128 - _MIDDLE[x.dtype]]))


@op("MatMulInteger")
def matmul_integer(a: Tensor, b: Tensor, a_zp: Tensor | None = None, b_zp: Tensor | None = None) -> Tensor:
    return centred(a, a_zp, -2) @ centred(b, b_zp, -1)


@op("ConvInteger")
def conv_integer(
    x: Tensor, weight: Tensor, x_zp: Tensor | None = None, weight_zp: Tensor | None = None, **geometry: Any
) -> Tensor:
    """Convolves in float64, which holds every such sum exactly. PyTorch convolves integers only in some geometries."""
    return conv(centred(x, x_zp, 1).double(), centred(weight, weight_zp, 0).double(), **geometry).int()


@op("com.microsoft.MatMulIntegerToFloat", folds=False)
def matmul_of_codes(
    a: OnnxValue,
    b: OnnxValue,
    a_scale: OnnxValue,
    b_scale: OnnxValue,
    a_zp: OnnxValue | None = None,
    b_zp: OnnxValue | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    if b.numbers is None:
        sums = matmul_integer(a.tensor, b.tensor, _optional(a_zp), _optional(b_zp)).float()
        result = sums * (broadcast(a_scale.tensor, a.tensor, -2).float() * b_scale.tensor.float())
        return result if bias is None else result + bias
    x, weight = dequantize(a, a_scale, a_zp, axis=-2).float(), dequantize(b, b_scale, b_zp, axis=-1).float()
    return matmul(x, weight) if bias is None else matmul_add(x, weight, bias)


@op(f"{OWN_DOMAIN}.ScaledMatMulInteger", folds=False)
def scaled_matmul_integer(
    a: OnnxValue,
    b: OnnxValue,
    a_zp: OnnxValue | None,
    b_zp: OnnxValue | None,
    a_scale: OnnxValue,
    b_scale: OnnxValue,
    bias: Tensor | None = None,
) -> Tensor:
    if len(b.shape) == 2 and b_scale.shape in ((), (1,), b.shape[1:]):
        return matmul_of_codes(a, b, a_scale, b_scale, a_zp, b_zp, bias)
    sums = matmul_integer(a.tensor, b.tensor, _optional(a_zp), _optional(b_zp)).float()
    return sums * (a_scale.tensor * b_scale.tensor) + (0 if bias is None else bias)


@op(f"{OWN_DOMAIN}.ScaledConvInteger", folds=False)
def scaled_conv_integer(
    x: OnnxValue,
    weight: OnnxValue,
    x_zp: OnnxValue | None,
    weight_zp: OnnxValue | None,
    x_scale: OnnxValue,
    weight_scale: OnnxValue,
    **geometry: Any,
) -> Tensor:
    if weight.numbers is not None and weight_scale.shape in ((), (1,)):
        return conv(dequantize(x, x_scale, x_zp), dequantize(weight, weight_scale, weight_zp, axis=0), **geometry)
    sums = conv_integer(x.tensor, weight.tensor, _optional(x_zp), _optional(weight_zp), **geometry)
    return sums.float() * (x_scale.tensor * weight_scale.tensor)


@op("QLinearMatMul", folds=False)
def quantized_matmul(
    a: OnnxValue,
    a_scale: OnnxValue,
    a_zp: OnnxValue,
    b: OnnxValue,
    b_scale: OnnxValue,
    b_zp: OnnxValue,
    scale: OnnxValue,
    zero_point: OnnxValue,
) -> OnnxValue:
    return quantize(matmul_of_codes(a, b, a_scale, b_scale, a_zp, b_zp), scale, zero_point, axis=-2)


@op("QLinearConv", folds=False)
def quantized_conv(
    x: OnnxValue,
    x_scale: OnnxValue,
    x_zp: OnnxValue,
    weight: OnnxValue,
    weight_scale: OnnxValue,
    weight_zp: OnnxValue,
    scale: OnnxValue,
    zero_point: OnnxValue,
    bias: Tensor | None = None,
    **geometry: Any,
) -> OnnxValue:
    steps = x_scale.tensor * weight_scale.tensor
    if weight.numbers is not None:
        operands = dequantize(x, x_scale, x_zp), dequantize(weight, weight_scale, weight_zp, axis=0)
        return quantize(conv(*operands, None if bias is None else bias * steps, **geometry), scale, zero_point)
    sums = conv_integer(x.tensor, weight.tensor, x_zp.tensor, weight_zp.tensor, **geometry)
    sums = sums if bias is None else sums + broadcast(bias, sums, 1)
    return quantize(sums.float() * broadcast(steps, sums, 1), scale, zero_point)


def broadcast(parameter: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """Reshapes a per-tensor, per-axis or per-block scale or zero point so that it broadcasts against x."""
    if parameter.numel() == 1:
        return parameter.reshape(())
    if block_size:
        return parameter.index_select(axis, torch.arange(x.shape[axis]) // block_size)
    return parameter.reshape(-1, *[1] * (x.dim() - 1 - axis % x.dim())) if parameter.dim() == 1 else parameter


def centred(x: Tensor, zero_point: Tensor | None, axis: int, block_size: int = 0) -> Tensor:
    return x.int() if zero_point is None else x.int() - broadcast(zero_point.int(), x, axis, block_size)


def _optional(value: OnnxValue | None) -> Tensor | None:
    return value.tensor if value else None


def _saturated(codes: Tensor, dtype: torch.dtype) -> Tensor:
    return codes.clamp(*_range_of(dtype)).int().to(carrier_of(dtype))


def _range_of(dtype: torch.dtype) -> tuple[int, int]:
    return FOUR_BIT.get(dtype) or (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def _as_weight(weight: Tensor, codes: OnnxValue, scale: OnnxValue, zero_point: OnnxValue | None, axis: int) -> Tensor:
    """Marks a weight with its scales. If its codes minus their zero points overflow a byte, it has offsets too."""
    zeros = zero_point.numbers if zero_point else np.zeros(())
    if zeros is None or codes.numbers is None or len(codes.shape) < 2 or not codes.numbers.size or zeros.ndim > 1:
        return weight
    axis, middle = axis % len(codes.shape), _MIDDLE[codes.dtype]
    others = tuple(n for n in range(len(codes.shape)) if n != axis)
    low, high = (extreme(codes.numbers, others).astype(int) - zeros.astype(int) for extreme in (np.min, np.max))
    if low.min() >= -128 and high.max() <= 127:
        return markers.mark_weight(weight, scale.tensor, None, axis)
    offsets = middle - zero_point.tensor.float() if zero_point else torch.full((), float(middle))
    return markers.mark_weight(weight, scale.tensor, offsets, axis)


def _are_same(a: OnnxValue | None, b: OnnxValue | None) -> bool:
    if not a or not b:
        return a is b
    if a.numbers is None or b.numbers is None:
        return a.traced is not None and a.traced is b.traced
    return np.array_equal(a.numbers, b.numbers)
