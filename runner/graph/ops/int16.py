"""Defines linear layers in 16-bit integers. Each row of either operand has its own scale.

The scale brings a row's Euclidean norm under the square root of 2**31. By the Cauchy-Schwarz inequality, no sum of
products can then overflow 32 bits, whatever K is.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch.fx import Node
from torch.nn import functional

from runner.graph.edit import emit, reshape
from runner.graph.nodes import Shape, aten, operand, shape
from runner.graph.ops import panels
from runner.graph.ops.epilogue import EpilogueOp
from runner.graph.ops.fused import FusedOp
from runner.graph.sizes import Size, fixed, product

MAX_CODE = 32767
SMALLEST_PEAK = 1e-30


def max_norm(K: int) -> float:
    """Returns the norm that a row's codes may have before they are rounded, which can move each by a half."""
    return float(46000 - K**0.5 / 2)


def words_in(K: int) -> int:
    return -(-K // 2)


def fake_quantize(x: torch.Tensor) -> torch.Tensor:
    """Quantizes and dequantizes a layer's input or weight. As a graph node, it marks the layer as int16."""
    return (x / (scales := _scales(x))).round() * scales


@dataclass(frozen=True)
class Int16Rows(FusedOp):
    """Quantizes each row to words of two codes, and appends its scale. That is NaN unless the row is all finite."""

    M: Size
    K: int
    skips_padding: bool = False
    """See `Linear`."""
    dtype = torch.int32

    @property
    def shape(self) -> Shape:
        return self.M, words_in(self.K) + 1

    @property
    def flops(self) -> Size:
        return 6 * self.M * self.K

    def reference(self, *operands: torch.Tensor) -> torch.Tensor:
        x = operands[0].float()
        return torch.cat([_words(x), _scales(x).view(torch.int32)], 1)


@dataclass(frozen=True)
class Int16Linear(EpilogueOp):
    """Multiplies the result of `Int16Rows` by a weight's codes, in panels. The epilogue applies the weight's scales."""

    M: Size
    N: int
    K: int
    skips_padding: bool = False
    """See `Linear`."""
    dtype = torch.float32

    @property
    def shape(self) -> Shape:
        return self.M, self.N

    @property
    def flops(self) -> Size:
        return 2 * self.size * self.K

    def reference(self, *operands: torch.Tensor) -> torch.Tensor:
        rows, packed, *extra = operands
        x, weight = (
            words.flatten().view(torch.int16).double() for words in (rows[:, :-1], panels.unpack(packed, self.N))
        )
        sums = x.reshape(len(rows), -1) @ weight.reshape(self.N, -1).T
        return self.epilogue.reference(sums.float() * rows[:, -1:].view(torch.float32), extra[self.skips_padding :])


def multiply(marker: Node, weight: Node) -> Node:
    """Emits the ops of an int16 layer. `marker` is the `fake_quantize` node that is the layer's input."""
    x, (N, K) = operand(marker), map(fixed, shape(weight))
    M = product(shape(x)[:-1])
    weight = _before_rounding(weight)
    packed = emit(panels.pack, reshape(emit(_words, weight), (1, N, words_in(K))), panels.Packing(torch.int32))
    result = emit(Int16Linear(M, N, K), emit(Int16Rows(M, K), reshape(x, (M, K))), packed)
    return emit(aten.mul.Tensor, result, reshape(emit(_scales, weight), (N,)))


def _before_rounding(weight: Node) -> Node:
    """Returns a marked weight as it was, also if it has been joined with its siblings since."""
    if weight.target is aten.cat.default:
        return emit(aten.cat.default, [*map(_before_rounding, weight.args[0])])  # type: ignore[arg-type]
    return operand(weight)


def _scales(x: torch.Tensor) -> torch.Tensor:
    peak = x.abs().amax(-1, True).clamp_min(SMALLEST_PEAK)
    norm = (x / peak).square().sum(-1, True).sqrt()
    return peak * (norm / max_norm(x.shape[-1])).clamp_min(1 / MAX_CODE)


def _words(x: torch.Tensor) -> torch.Tensor:
    codes = functional.pad((x / _scales(x)).round().nan_to_num(), (0, x.shape[1] % 2))
    return codes.to(torch.int16).flatten().view(torch.int32).reshape(len(x), -1)
