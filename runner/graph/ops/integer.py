"""Defines linear layers and convolutions in 8-bit integers.

Weights are symmetric, with a code that is a signed byte and a scale for each output channel. Four codes that are
adjacent along K make a 32-bit word, and words are packed into panels as float32 values would be.

Without VNNI, x86's fastest instruction adds two products in 16 bits. It cannot saturate if the two weights add up to at
most 128 in magnitude, and `limited_scales` makes sure of that.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch.fx import Node
from torch.nn import functional

from runner.graph.edit import emit, reshape
from runner.graph.evaluate import ancestors
from runner.graph.nodes import Shape, aten, operand, shape
from runner.graph.ops import panels
from runner.graph.ops.codes import CODES_PER_WORD, MAX_CODE
from runner.graph.ops.quantized import QuantizedWindowOp, codes_behind
from runner.graph.ops.window import CHANNELS_FIRST, Pair, Window
from runner.graph.sizes import Size, fixed

MAX_WEIGHT_CODE = 127
MAX_K = 2**31 // (MAX_CODE * (MAX_WEIGHT_CODE + 1))
"""With a larger K, an int32 accumulator could overflow."""


def fake_quantize_weight(weight: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """Quantizes and dequantizes a weight, with a scale for each output channel."""
    scales = scales.reshape(-1, *[1] * (weight.dim() - 1))
    return _weight_codes(weight, scales).clamp(-MAX_WEIGHT_CODE, MAX_WEIGHT_CODE) * scales


def with_scales(weight: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """Marks a weight that is quantized already, with these scales. Its codes may include -128."""
    return weight


def weight_scales(weight: torch.Tensor) -> torch.Tensor:
    return weight.flatten(1).abs().amax(1) / MAX_WEIGHT_CODE


def limited_scales(weight: torch.Tensor) -> torch.Tensor:
    """Returns scales with which the sum of each even input channel's code and the next one's is within 128 too."""
    pairs = weight[:, : weight.shape[1] // 2 * 2].unflatten(1, (-1, 2)).sum(2)
    return torch.maximum(weight_scales(weight), weight_scales(pairs))


def is_quantized(weight: Node) -> bool:
    return bool(_marks_on(weight))


def _marks_on(weight: Node) -> list[Node]:
    return [node for node in ancestors([weight]) if node.target in (fake_quantize_weight, with_scales)]


@dataclass(frozen=True)
class IntegerProduct(QuantizedWindowOp):
    """Convolves codes, as a GEMM with int32 accumulators.

    The operand after the packed weight has two rows: each filter's scale, and minus the sum of its codes.
    """

    filters: int
    groups: int = 1
    skips_padding: bool = False
    """If true, a `ValidRows` table lies between those two operands, and the result's other rows are undefined."""

    @property
    def shape(self) -> Shape:
        return self.window.batch, *self.window.result, self.filters

    @property
    def flops(self) -> Size:
        return 2 * self.size * self.window.taps * self.source.channels // self.groups

    def values(self, centred: torch.Tensor, *weights: torch.Tensor) -> torch.Tensor:
        packed, *_, factors = weights
        codes = panels.unpack(packed, self.filters // self.groups).contiguous().flatten().view(torch.int8)
        taps = codes.reshape(self.filters, *self.window.size, -1)[..., : self.source.channels // self.groups]
        sums = self.window.convolve(centred.double(), taps.permute(CHANNELS_FIRST).double(), self.groups)
        return sums.float() * factors[0]


@dataclass(frozen=True)
class LimitedIntegerProduct(IntegerProduct):
    """Has weights that were rounded with `limited_scales`."""


def multiply(x: Node, weight: Node, taps: Node, window: Window, border: Pair = (0, 0)) -> Node | None:
    """Emits an int8 layer, or returns None unless both `x` and `weight` are fake-quantized.

    `x` is channels-last, and `taps` is `weight` in that layout. The window reaches at most `border` outside the image.
    """
    if not is_quantized(weight) or not (found := codes_behind(x, border)):
        return None
    (words, source), (filters, *_, group_channels) = found, map(fixed, shape(taps))
    result, groups = (window.batch, *window.result, filters), source.channels // group_channels
    if source.image != window.image:  # Each pixel has its own qparams.
        window = Window(window.pixels, (1, 1), (1, 1), (1, 1))
    scales = _scales_of(weight)
    codes = emit(_weight_codes, reshape(taps, (filters, window.taps, group_channels)), reshape(scales, (filters, 1, 1)))
    is_limited = all(operand(mark, 1).target is limited_scales for mark in _marks_on(weight))
    op = (LimitedIntegerProduct if is_limited else IntegerProduct)(source, window, filters, groups)
    return reshape(emit(op, words, emit(_pack, codes, groups), emit(_factors, codes, scales)), result)


def _scales_of(weight: Node) -> Node:
    """Returns a quantized weight's scales, through any concatenation or batch norm that was applied to it since."""
    if weight.target in (fake_quantize_weight, with_scales):
        return operand(weight, 1)
    if weight.target is aten.cat.default:
        return emit(aten.cat.default, [_scales_of(part) for part in weight.args[0]])  # type: ignore[union-attr, arg-type]
    scales = _scales_of(operand(weight))
    if weight.target is aten.mul.Tensor:
        return emit(aten.mul.Tensor, scales, reshape(operand(weight, 1), shape(scales)))
    return scales


def _weight_codes(weight: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    return (weight / torch.where(scales == 0, 1, scales)).round()


def _pack(codes: torch.Tensor, groups: int) -> torch.Tensor:
    padded = functional.pad(codes, (0, -codes.shape[2] % CODES_PER_WORD)).to(torch.int8).reshape(-1).view(torch.int32)
    return panels.pack(padded.reshape(groups, len(codes) // groups, -1), panels.Packing(torch.int32))


def _factors(codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    return torch.stack([scales, -codes.sum((1, 2))])
