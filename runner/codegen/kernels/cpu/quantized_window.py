"""Generates depthwise convolution and max pooling over 8-bit codes, with channels along the vector lanes.

Widening a code costs more than multiplying it. So neighbouring results are computed together, and share their loads.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

from runner.codegen.kernels.cpu.quantized import Codes, QuantizedResults
from runner.codegen.kernels.cpu.tiles import RowTiles, share, sweep
from runner.codegen.kernels.emitter import Kernel, Offset, Vector, ceil_div, unravel
from runner.codegen.kernels.functions import at_least
from runner.core.targets.cpu import VectorUnit
from runner.graph.ops.quantized import QuantizedDepthwise, QuantizedMaxPool, QuantizedWindowOp

_PIXELS = 8

Combine = Callable[[Vector, Vector, Offset, Offset, int], Vector]
"""Takes a running result, a pixel's centred codes, its tap, and the first channel and the number of channels."""


def depthwise(k: Kernel, op: QuantizedDepthwise, unit: VectorUnit) -> None:
    source, channels = Codes(k, op.source), op.source.channels
    weights = k.bind(op.window.taps * channels)

    def combine(total: Vector, pixel: Vector, tap: Offset, channel: Offset, count: int) -> Vector:
        return k.fma(pixel, weights.load(tap * channels + channel, count), total)

    _slide(k, op, source, source.pixel, 0.0, combine)


def max_pool(k: Kernel, op: QuantizedMaxPool, unit: VectorUnit) -> None:
    source, (height, width) = Codes(k, op.source), op.source.image

    def nearest(image: Offset, y: Offset, x: Offset) -> Offset:
        """Replaces a tap outside the image by the nearest pixel, which is in the same window."""
        return source.pixel(image, k.max(0, k.min(y, height - 1)), k.max(0, k.min(x, width - 1)))

    _slide(k, op, source, nearest, float("-inf"), lambda largest, pixel, *_: at_least(largest, pixel))


def _slide(
    k: Kernel,
    op: QuantizedWindowOp,
    source: Codes,
    locate: Callable[[Offset, Offset, Offset], Offset],
    initial: float,
    combine: Combine,
) -> None:
    window, (height, width), results = op.window, op.window.result, QuantizedResults(k, op, source)
    rightmost = (width - 1) * window.stride[1] - window.padding[1] + (window.size[1] - 1) * window.dilation[1]
    with k.loop(*share(k, window.batch * height, width * window.taps * op.source.channels)) as line:
        image, y = unravel(line, (window.batch, height))
        scale, zero_point = source.scale(image), source.zero_point(image)

        def tile(_: Offset, columns: list[Offset]) -> None:
            # Neighbouring pixels share their loads, so a dynamic width's spare pixels are dropped and not repeated.
            x, pixels, is_dynamic = columns[0], len(columns), not isinstance(width, int)
            top, left = (at * window.stride[axis] - window.padding[axis] for axis, at in enumerate((y, x)))

            def vector(channel: Offset, count: int) -> None:
                acc = [k.vector(initial)] * pixels
                with k.loop(0, window.size[0], carry=acc) as i:

                    @functools.cache
                    def centred(across: int) -> Vector:
                        column = k.min(left + across, rightmost) if is_dynamic else left + across
                        pixel = locate(image, top + i * window.dilation[0], column)
                        return source.load(pixel, channel, count) - zero_point

                    for n in range(pixels):
                        for j in range(window.size[1]):
                            codes = centred(n * window.stride[1] + j * window.dilation[1])
                            acc[n] = combine(acc[n], codes, i * window.size[1] + j, channel, count)
                for n, total in enumerate(acc):
                    finish = functools.partial(results.finish, line * width + x + n, channel, total * scale, count)
                    k.branch(k.less(x + n, width) if is_dynamic else True, finish)

            sweep(k, op.source.channels, k.lanes, vector)

        RowTiles(width, _PIXELS).each(k, 0, ceil_div(width, _PIXELS), tile)
