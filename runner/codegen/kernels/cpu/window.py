"""Generates depthwise convolution and max pooling, over floats and over 8-bit codes."""

from __future__ import annotations

import math
from collections.abc import Callable

from runner.codegen.kernels.cpu.quantized import Codes, QuantizedResults
from runner.codegen.kernels.cpu.sliding import SlidingWindow
from runner.codegen.kernels.emitter import Kernel
from runner.codegen.kernels.functions import at_least, maximum
from runner.codegen.kernels.results import Results
from runner.codegen.kernels.values import Buffer, Offset, Vector
from runner.core.targets.cpu import VectorUnit
from runner.graph.ops.depthwise import Depthwise
from runner.graph.ops.pooling import MaxPool
from runner.graph.ops.quantized import QuantizedDepthwise, QuantizedMaxPool


def on_floats(k: Kernel, op: Depthwise | MaxPool, unit: VectorUnit) -> None:
    _OnFloats(k, op).emit()


def on_codes(k: Kernel, op: QuantizedDepthwise | QuantizedMaxPool, unit: VectorUnit) -> None:
    _OnCodes(k, op).emit()


class _SumOrMaximum(SlidingWindow):
    """Takes a weighted sum if there are weights, and else the maximum."""

    weights: Buffer | None
    larger: Callable[[Vector, Vector], Vector]

    def bind_weights(self, *, has_weights: bool) -> None:
        self.weights = self.k.bind(self.window.taps * self.channels) if has_weights else None
        self.identity = 0.0 if has_weights else -math.inf

    def combiner(self, tap: Offset, channel: Offset, count: int) -> Callable[[Vector, Vector], Vector]:
        if not self.weights:
            return self.larger
        weight = self.weights.load(tap * self.channels + channel, count)
        return lambda total, pixel: self.k.fma(pixel, weight, total)


class _OnFloats(_SumOrMaximum):
    larger = staticmethod(maximum)

    def __init__(self, k: Kernel, op: Depthwise | MaxPool) -> None:
        super().__init__(k, op.window, op.channels)
        self.x = k.bind(op.window.input_pixels * op.channels)
        self.bind_weights(has_weights=isinstance(op, Depthwise))
        self.results = Results(k, op)

    def load(self, image: Offset, y: Offset, x: Offset, channel: Offset, count: int) -> Vector:
        height, width = self.window.image
        return self.x.load(((image * height + y) * width + x) * self.channels + channel, count)

    def finish(self, image: Offset, pixel: Offset, channel: Offset, total: Vector, count: int) -> None:
        self.results.finish(pixel, channel, total, count)


class _OnCodes(_SumOrMaximum):
    larger = staticmethod(at_least)  # Codes hold no NaN.

    def __init__(self, k: Kernel, op: QuantizedDepthwise | QuantizedMaxPool) -> None:
        super().__init__(k, op.window, op.source.channels)
        self.source = Codes(k, op.source)
        self.bind_weights(has_weights=isinstance(op, QuantizedDepthwise))
        self.results = QuantizedResults(k, op, self.source)

    def load(self, image: Offset, y: Offset, x: Offset, channel: Offset, count: int) -> Vector:
        return self.source.load(self.source.pixel(image, y, x), channel, count) - self.source.zero_point(image)

    def finish(self, image: Offset, pixel: Offset, channel: Offset, total: Vector, count: int) -> None:
        self.results.finish(pixel, channel, total * self.source.scale(image), count)
