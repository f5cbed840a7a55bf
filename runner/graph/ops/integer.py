"""Defines linear layers and convolutions in 8-bit integers.

An activation is (code - zero_point) * scale, with a code from 0 to 255. Weights are symmetric, with codes from -127 to
127 and a scale for each output channel. Four codes that are adjacent along K make a 32-bit word, and words are laid out
as float32 values would be. "qparams" are the quantization parameters: a scale and a zero point.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch.fx import Node
from torch.nn import functional

from runner.graph.edit import emit, reshape
from runner.graph.nodes import Shape, aten, operand, shape
from runner.graph.ops import panels
from runner.graph.ops.epilogue import EpilogueOp
from runner.graph.ops.fused import FusedOp
from runner.graph.ops.window import CHANNELS_FIRST, Pair, Window
from runner.graph.sizes import Size, fixed

CODES_PER_WORD = 4
MAX_CODE = 255
MAX_WEIGHT_CODE = 127
MIN_SCALE = 1e-30
QPARAM_WORDS = 2
"""This many words follow an image's codes. They hold its scale and its zero point, in float32."""
MAX_K = 2**31 // (MAX_CODE * MAX_WEIGHT_CODE)
"""With a larger K, an int32 accumulator could overflow."""


def fake_quantize(x: torch.Tensor, axes: list[int], qparams: torch.Tensor | None = None) -> torch.Tensor:
    """Quantizes and dequantizes a layer's input. Without `qparams`, they come from its range along the axes."""
    codes, scale, zero_point = _quantize(x, axes, qparams)
    return (codes - zero_point) * scale


def fake_quantize_weight(weight: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """Quantizes and dequantizes a weight, with a scale for each output channel."""
    scales = scales.reshape(-1, *[1] * (weight.dim() - 1))
    return _weight_codes(weight, scales) * scales


def weight_scales(weight: torch.Tensor) -> torch.Tensor:
    return weight.flatten(1).abs().amax(1) / MAX_WEIGHT_CODE


def qparams_for_range(low: torch.Tensor, high: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    low = low.clamp_max(0)
    scale = ((high.clamp_min(0) - low) / MAX_CODE).clamp_min(MIN_SCALE)
    return scale, (low.double() * -(1 / scale)).round().to(scale.dtype)


def words_in(channels: int) -> int:
    return -(-channels // CODES_PER_WORD)


@dataclass(frozen=True)
class Quantize(FusedOp):
    """Quantizes and pads channels-last images, each with its own qparams or all with given ones.

    A linear layer's row counts as an image of one pixel. An image that is not all finite gets a scale of NaN, so that
    everything computed from it is NaN.
    """

    batch: Size
    image: tuple[Size, Size]
    channels: int
    padding: Pair
    has_qparams: bool

    @property
    def padded(self) -> tuple[Size, Size]:
        return self.image[0] + 2 * self.padding[0], self.image[1] + 2 * self.padding[1]

    @property
    def shape(self) -> Shape:
        return self.batch, self.padded[0] * self.padded[1] * words_in(self.channels) + QPARAM_WORDS

    @property
    def flops(self) -> Size:
        return 4 * self.batch * self.image[0] * self.image[1] * self.channels

    def reference(self, *operands: torch.Tensor) -> torch.Tensor:
        x, (vertical, horizontal) = operands[0].reshape(-1, *map(fixed, self.image), self.channels), self.padding
        x = functional.pad(x, (0, -self.channels % CODES_PER_WORD, horizontal, horizontal, vertical, vertical))
        codes, scale, zero_point = _quantize(x.flatten(1), [1], *operands[1:])
        return torch.cat([codes.to(torch.uint8).view(torch.float32), scale, zero_point.expand_as(scale)], 1)


@dataclass(frozen=True)
class IntegerProduct(EpilogueOp):
    """Convolves the result of `Quantize`, as a GEMM with int32 accumulators. Its window has no padding.

    The operand after the packed weight has two rows: each filter's scale, and minus the sum of its codes.
    """

    window: Window
    channels: int
    filters: int

    @property
    def shape(self) -> Shape:
        return self.window.batch, *self.window.result, self.filters

    @property
    def flops(self) -> Size:
        return 2 * self.size * self.window.taps * self.channels

    def reference(self, *operands: torch.Tensor) -> torch.Tensor:
        words, packed, factors, *extra = operands
        scale, zero_point = words[:, -QPARAM_WORDS:].T.reshape(QPARAM_WORDS, -1, 1, 1, 1)
        codes = words[:, :-QPARAM_WORDS].contiguous().view(torch.uint8)
        x = codes.reshape(len(words), *map(fixed, self.window.image), -1)
        weight = panels.unpack(packed, self.filters).contiguous().view(torch.int8)
        weight = weight.reshape(self.filters, *self.window.size, -1).permute(CHANNELS_FIRST)
        acc = self.window.convolve(x.double(), weight.double(), 1) + zero_point * factors[1].double()
        return self.epilogue.reference(acc.float() * scale * factors[0], extra)


def multiply(marker: Node, x: Node, weight: Node, taps: Node, window: Window) -> Node:
    """Emits the ops of an int8 layer. `marker` is the `fake_quantize` node that is the layer's input.

    `x` is the input before quantization, in channels-last layout. `taps` is `weight` in that layout.
    """
    (filters, *_, channels), qparams = map(fixed, shape(taps)), marker.args[2:]
    result = (window.batch, *window.result, filters)
    if window.is_pointwise:
        window = Window(window.pixels, (1, 1), (1, 1), (1, 1))
    quantize = Quantize(window.batch, window.image, channels, window.padding, bool(qparams))
    op = IntegerProduct(replace(window, image=quantize.padded, padding=(0, 0)), channels, filters)
    words = emit(quantize, reshape(x, (window.batch, *window.image, channels)), *qparams)
    scales = _scales_of(weight)
    codes = emit(_weight_codes, reshape(taps, (filters, window.taps, channels)), reshape(scales, (filters, 1, 1)))
    return reshape(emit(op, words, emit(_pack, codes), emit(_factors, codes, scales)), result)


def _scales_of(weight: Node) -> Node:
    """Returns a quantized weight's scales, through any concatenation or batch norm that was applied to it since."""
    if weight.target is fake_quantize_weight:
        return operand(weight, 1)
    if weight.target is aten.cat.default:
        return emit(aten.cat.default, [_scales_of(part) for part in weight.args[0]])  # type: ignore[union-attr, arg-type]
    scales = _scales_of(operand(weight))
    if weight.target is aten.mul.Tensor:
        return emit(aten.mul.Tensor, scales, reshape(operand(weight, 1), shape(scales)))
    return scales


def _quantize(x: torch.Tensor, axes: list[int], qparams: torch.Tensor | None = None) -> tuple[torch.Tensor, ...]:
    scale, zero_point = qparams_for_range(x.amin(axes, True), x.amax(axes, True)) if qparams is None else qparams
    # In float64 the product is exact, as it is within a fused multiply-add.
    codes = (x.double() * (1 / scale) + zero_point).round().clamp(0, MAX_CODE).to(x.dtype)
    return codes, scale + (x * 0).sum(axes, True), zero_point


def _weight_codes(weight: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    return (weight / torch.where(scales == 0, 1, scales)).round().clamp(-MAX_WEIGHT_CODE, MAX_WEIGHT_CODE)


def _pack(codes: torch.Tensor) -> torch.Tensor:
    padded = functional.pad(codes, (0, -codes.shape[2] % CODES_PER_WORD)).to(torch.int8).reshape(-1).view(torch.int32)
    return panels.pack(padded.reshape(1, len(codes), -1), panels.Packing(torch.int32))


def _factors(codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    return torch.stack([scales, -codes.sum((1, 2))])
