"""Defines linear layers in 8-bit floats, for Hopper's tensor cores. Each row of either operand has its own scale."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch.fx import Node
from torch.nn import functional

from runner.graph.edit import emit, reshape
from runner.graph.nodes import Shape, aten, operand, shape
from runner.graph.ops.epilogue import EpilogueOp
from runner.graph.ops.fused import FusedOp
from runner.graph.sizes import Size, fixed, product

E4M3 = torch.float8_e4m3fn
MAX_VALUE = 448.0
MIN_SCALE = 1e-30
K_MULTIPLE = 32
"""A row's length must be a multiple of this. This many bytes also follow it, and the first four hold its scale."""


def fake_quantize(x: torch.Tensor) -> torch.Tensor:
    """Quantizes and dequantizes a layer's input or weight. As a graph node, it marks the layer as float8."""
    return _codes(x).to(x.dtype) * _scales(x)


@dataclass(frozen=True)
class Float8Rows(FusedOp):
    """Quantizes each row, and appends its scale. A row that is not all finite gets a scale of NaN."""

    M: Size
    K: int
    dtype: ClassVar[torch.dtype] = torch.int8

    @property
    def shape(self) -> Shape:
        return self.M, self.K + K_MULTIPLE

    @property
    def flops(self) -> Size:
        return 3 * self.M * self.K

    def reference(self, *operands: torch.Tensor) -> torch.Tensor:
        x = operands[0].float()
        return torch.cat([_bytes(x), functional.pad(_scales(x).view(torch.int8), (0, K_MULTIPLE - 4))], 1)


@dataclass(frozen=True)
class Float8Linear(EpilogueOp):
    """Multiplies the result of `Float8Rows` by a weight's codes, [N, K]. The epilogue applies the weight's scales."""

    M: Size
    N: int
    K: int
    dtype: ClassVar[torch.dtype] = torch.float32

    @property
    def shape(self) -> Shape:
        return self.M, self.N

    @property
    def flops(self) -> Size:
        return 2 * self.size * self.K

    def reference(self, *operands: torch.Tensor) -> torch.Tensor:
        quantized, weight, *extra = operands
        x, scales = quantized[:, : self.K].view(E4M3), quantized[:, self.K :].view(torch.float32)[:, :1]
        return self.epilogue.reference(x.float() @ weight.view(E4M3).float().T * scales, extra)


def multiply(marker: Node, weight: Node) -> Node:
    """Emits the ops of a float8 layer. `marker` is the `fake_quantize` node that is the layer's input."""
    x, (N, K) = operand(marker), map(fixed, shape(weight))
    M = product(shape(x)[:-1])
    quantized = emit(Float8Rows(M, K), reshape(x, (M, K)))
    result = emit(Float8Linear(M, N, K), quantized, emit(_bytes, weight))
    return emit(aten.mul.Tensor, result, reshape(emit(_scales, weight), (N,)))


def _scales(x: torch.Tensor) -> torch.Tensor:
    return (x.abs().amax(-1, True) / MAX_VALUE).clamp_min(MIN_SCALE) + (x * 0).sum(-1, True)


def _codes(x: torch.Tensor) -> torch.Tensor:
    return (x / _scales(x)).clamp(-MAX_VALUE, MAX_VALUE).to(E4M3)


def _bytes(x: torch.Tensor) -> torch.Tensor:
    return _codes(x).view(torch.int8)
