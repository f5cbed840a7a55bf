"""Defines how activations are rounded to 8-bit codes, and how the codes lie in memory.

A value is (code - zero_point) * scale, with a code from 0 to 255. The "qparams" are that scale and zero point.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.nn import functional

from runner.graph.nodes import Shape
from runner.graph.ops.hadamard import rotated
from runner.graph.ops.window import Pair
from runner.graph.sizes import Size, fixed

CODES_PER_WORD = 4
MAX_CODE = 255
MIN_SCALE = 1e-30
QPARAM_WORDS = 2


def fake_quantize(x: torch.Tensor, axes: list[int], qparams: torch.Tensor | None = None) -> torch.Tensor:
    """Quantizes and dequantizes an activation. Without `qparams`, they come from its range along the axes."""
    codes, scale, zero_point = _quantize(x, axes, qparams)
    return (codes - zero_point) * scale


def smoothed(x: torch.Tensor, factors: torch.Tensor, offsets: torch.Tensor, rotates: bool = False) -> torch.Tensor:
    """Scales and shifts each channel of a linear layer's input, so that no channel's outliers decide the range.

    If it `rotates`, the outliers that are left are then spread over their blocks of channels.
    """
    scaled = torch.addcmul(offsets, x, factors)
    return rotated(scaled) if rotates and not isinstance(x, FakeTensor) else scaled


def qparams_for_range(low: torch.Tensor, high: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    low = low.clamp_max(0)
    scale = ((high.clamp_min(0) - low) / MAX_CODE).clamp_min(MIN_SCALE)
    return scale, (low.double() * -(1 / scale)).round().to(scale.dtype)


def words_in(channels: int) -> int:
    return -(-channels // CODES_PER_WORD)


@dataclass(frozen=True)
class CodeLayout:
    """Describes quantized channels-last images, as a tensor of int32 words with a row for each image.

    A row has the image's codes, four channels to a word, and then its scale and its zero point in float32. An image
    that is not all finite has a scale of NaN, so that everything computed from it is NaN. An input row of a linear
    layer counts as an image of one pixel.
    """

    batch: Size
    image: tuple[Size, Size]
    channels: int
    border: Pair = (0, 0)
    """This many pixels of the zero point surround each image, so that a window over it needs no bounds checks."""

    @property
    def values_shape(self) -> Shape:
        """Returns the shape of the images before they are quantized."""
        return self.batch, *self.image, self.channels

    @property
    def padded(self) -> tuple[Size, Size]:
        return self.image[0] + 2 * self.border[0], self.image[1] + 2 * self.border[1]

    @property
    def image_words(self) -> Size:
        return self.padded[0] * self.padded[1] * words_in(self.channels) + QPARAM_WORDS

    @property
    def shape(self) -> Shape:
        return self.batch, self.image_words

    @property
    def size(self) -> Size:
        return self.batch * self.image_words

    def quantize(self, x: torch.Tensor, qparams: torch.Tensor | None = None) -> torch.Tensor:
        x, (vertical, horizontal) = x.reshape(-1, *map(fixed, self.image), self.channels), self.border
        x = functional.pad(x, (0, -self.channels % CODES_PER_WORD, horizontal, horizontal, vertical, vertical))
        codes, scale, zero_point = _quantize(x.flatten(1), [1], qparams)
        trailer = torch.cat([scale, zero_point.expand_as(scale)], 1).float()
        words = codes.to(torch.uint8).flatten().view(torch.int32).reshape(len(x), -1)
        return torch.cat([words, trailer.view(torch.int32)], 1)

    def centred(self, words: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the images' codes minus their zero points, without the border, and their scales."""
        scale, zero_point = words[:, -QPARAM_WORDS:].view(torch.float32).T.reshape(QPARAM_WORDS, -1, 1, 1, 1)
        codes = words[:, :-QPARAM_WORDS].contiguous().flatten().view(torch.uint8)
        codes = codes.reshape(len(words), *map(fixed, self.padded), -1)
        rows, columns = (slice(start, start + fixed(size)) for start, size in zip(self.border, self.image, strict=True))
        return codes[:, rows, columns, : self.channels] - zero_point, scale

    def dequantize(self, words: torch.Tensor) -> torch.Tensor:
        return torch.mul(*self.centred(words))


def _quantize(x: torch.Tensor, axes: list[int], qparams: torch.Tensor | None = None) -> tuple[torch.Tensor, ...]:
    scale, zero_point = qparams_for_range(x.amin(axes, True), x.amax(axes, True)) if qparams is None else qparams
    # In float64 the product is exact, as it is within a fused multiply-add.
    codes = (x.double() * (1 / scale) + zero_point).round().clamp(0, MAX_CODE).to(x.dtype)
    return codes, scale + (x * 0).sum(axes, True), zero_point
