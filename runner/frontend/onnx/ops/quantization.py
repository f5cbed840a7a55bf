"""Eight-bit tensors, and the integer products on them."""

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
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
) -> Tensor:
    if zero is None:
        zero = torch.zeros((), dtype=torch_dtype(output_dtype) if output_dtype else torch.uint8)
    return _saturated(x / _spread(scale, x, axis, block_size), _spread(zero, x, axis, block_size))


@op("DequantizeLinear")
def dequantize(
    x: Tensor, scale: Tensor, zero: Tensor | None = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Tensor:
    result = _centred(x, zero, axis, block_size).to(scale.dtype) * _spread(scale, x, axis, block_size)
    return result.to(torch_dtype(output_dtype)) if output_dtype else result


@op("MatMulInteger")
def matmul_integer(a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None) -> Tensor:
    return _centred(a, a_zero, -2) @ _centred(b, b_zero, -1)


@op("ConvInteger")
def conv_integer(
    x: Tensor, weight: Tensor, x_zero: Tensor | None = None, weight_zero: Tensor | None = None, **geometry: Any
) -> Tensor:
    """PyTorch convolves integers only in some geometries, and float64 holds every such sum exactly."""
    return conv(_centred(x, x_zero, 1).double(), _centred(weight, weight_zero, 0).double(), **geometry).int()


@op("QLinearMatMul")
def quantized_matmul(
    a: Tensor, a_scale: Tensor, a_zero: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor, scale: Tensor, zero: Tensor
) -> Tensor:
    factor = _spread(a_scale, a, -2).float() * _spread(b_scale, b, -1).float() / scale.float()
    return _saturated(matmul_integer(a, b, a_zero, b_zero).float() * factor, zero)


@op("QLinearConv")
def quantized_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    weight_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    bias: Tensor | None = None,
    **geometry: Any,
) -> Tensor:
    sums = conv_integer(x, weight, x_zero, weight_zero, **geometry)
    if bias is not None:
        sums = sums + _spread(bias, sums, 1)
    return _saturated(sums.float() * _spread(x_scale * weight_scale / scale, sums, 1), zero)


def _spread(parameter: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """A scale or a zero point, which is for the whole tensor, an axis or a block, made to broadcast against x."""
    if parameter.numel() == 1:
        return parameter.reshape(())
    if block_size:
        return parameter.index_select(axis, torch.arange(x.shape[axis]) // block_size)
    return parameter.reshape(-1, *[1] * (x.dim() - 1 - axis % x.dim())) if parameter.dim() == 1 else parameter


def _centred(x: Tensor, zero: Tensor | None, axis: int, block_size: int = 0) -> Tensor:
    return x.int() if zero is None else x.int() - _spread(zero, x, axis, block_size).int()


def _saturated(x: Tensor, zero: Tensor) -> Tensor:
    limits = torch.iinfo(zero.dtype)
    return (x.round() + zero.to(x.dtype)).clamp(limits.min, limits.max).int().to(zero.dtype)
