"""Translates 8-bit quantization and the integer matmuls and convolutions. The suffix `_zp` means zero point."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from runner.frontend.onnx.ops.table import op
from runner.frontend.onnx.ops.windows import conv
from runner.frontend.onnx.values import torch_dtype


@op("QuantizeLinear")
def quantize(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
) -> Tensor:
    if zero_point is None:
        zero_point = torch.zeros((), dtype=torch_dtype(output_dtype) if output_dtype else torch.uint8)
    return _saturated(x / _broadcast(scale, x, axis, block_size), _broadcast(zero_point, x, axis, block_size))


@op("DequantizeLinear")
def dequantize(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    result = _centred(x, zero_point, axis, block_size).to(scale.dtype) * _broadcast(scale, x, axis, block_size)
    return result.to(torch_dtype(output_dtype)) if output_dtype else result


@op("MatMulInteger")
def matmul_integer(a: Tensor, b: Tensor, a_zp: Tensor | None = None, b_zp: Tensor | None = None) -> Tensor:
    return _centred(a, a_zp, -2) @ _centred(b, b_zp, -1)


@op("ConvInteger")
def conv_integer(
    x: Tensor, weight: Tensor, x_zp: Tensor | None = None, weight_zp: Tensor | None = None, **geometry: Any
) -> Tensor:
    """Convolves in float64, which holds every such sum exactly. PyTorch convolves integers only in some geometries."""
    return conv(_centred(x, x_zp, 1).double(), _centred(weight, weight_zp, 0).double(), **geometry).int()


@op("QLinearMatMul")
def quantized_matmul(
    a: Tensor, a_scale: Tensor, a_zp: Tensor, b: Tensor, b_scale: Tensor, b_zp: Tensor, y_scale: Tensor, y_zp: Tensor
) -> Tensor:
    factor = _broadcast(a_scale, a, -2).float() * _broadcast(b_scale, b, -1).float() / y_scale.float()
    return _saturated(matmul_integer(a, b, a_zp, b_zp).float() * factor, y_zp)


@op("QLinearConv")
def quantized_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zp: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    weight_zp: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    bias: Tensor | None = None,
    **geometry: Any,
) -> Tensor:
    accumulators = conv_integer(x, weight, x_zp, weight_zp, **geometry)
    if bias is not None:
        accumulators = accumulators + _broadcast(bias, accumulators, 1)
    return _saturated(accumulators.float() * _broadcast(x_scale * weight_scale / scale, accumulators, 1), zero_point)


def _broadcast(parameter: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """Reshapes a per-tensor, per-axis or per-block scale or zero point so that it broadcasts against x."""
    if parameter.numel() == 1:
        return parameter.reshape(())
    if block_size:
        return parameter.index_select(axis, torch.arange(x.shape[axis]) // block_size)
    return parameter.reshape(-1, *[1] * (x.dim() - 1 - axis % x.dim())) if parameter.dim() == 1 else parameter


def _centred(x: Tensor, zero_point: Tensor | None, axis: int, block_size: int = 0) -> Tensor:
    return x.int() if zero_point is None else x.int() - _broadcast(zero_point, x, axis, block_size).int()


def _saturated(x: Tensor, zero_point: Tensor) -> Tensor:
    limits = torch.iinfo(zero_point.dtype)
    return (x.round() + zero_point.to(x.dtype)).clamp(limits.min, limits.max).int().to(zero_point.dtype)
