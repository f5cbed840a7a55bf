"""Generates depthwise convolution and max pooling. Each thread computes four channels of one pixel."""

from __future__ import annotations

import math
from collections.abc import Callable

from runner.codegen.kernels.functions import maximum
from runner.codegen.kernels.results import Results
from runner.codegen.kernels.values import Condition, Offset, Vector, ceil_div, unravel
from runner.codegen.kernels.vulkan.shader import LANES, Shader, Storage
from runner.graph.ops.depthwise import Depthwise
from runner.graph.ops.pooling import MaxPool
from runner.graph.ops.window import Window


def depthwise(k: Shader, op: Depthwise) -> None:
    x, weights = k.bind(op.window.input_pixels * op.channels), k.bind(op.window.taps * op.channels)
    results = Results(k, op)

    def combine(total: Vector, pixel: Vector, tap: Offset, channel: Offset, count: Offset) -> Vector:
        return k.fma(pixel, weights.load(tap * op.channels + channel, count), total)

    results.finish(*_slide(k, op, x, 0.0, combine))


def max_pool(k: Shader, op: MaxPool) -> None:
    x, result = k.bind(op.window.input_pixels * op.channels), k.bind(op.size)
    pixel, channel, largest, count = _slide(k, op, x, -math.inf, lambda largest, pixel, *_: maximum(largest, pixel))
    result.store(pixel * op.channels + channel, largest, count)


def pixel_under(k: Shader, window: Window, pixel: Offset, tap: Offset) -> tuple[Offset, Condition | bool]:
    """Returns the input pixel under a tap of a result pixel's window, or 0 for padding, and whether it is inside."""
    position, *place = unravel(pixel, (window.batch, *window.result))
    is_inside: Condition | bool = True
    for axis, step in enumerate(unravel(tap, window.size)):
        # The position includes the padding, since IREE takes a GPU's indices to be unsigned.
        padded, padding = place[axis] * window.stride[axis] + step * window.dilation[axis], window.padding[axis]
        if padding:
            is_inside = k.both(is_inside, k.less(padding, padded + 1))
        if not isinstance(beyond := window.overhang(axis), int) or beyond > 0:
            is_inside = k.both(is_inside, k.less(padded, window.image[axis] + padding))
        position = position * window.image[axis] + (k.max(padded, padding) - padding if padding else padded)
    return k.pick(is_inside, position, 0), is_inside


def _slide(
    k: Shader,
    op: Depthwise | MaxPool,
    x: Storage,
    neutral: float,
    combine: Callable[[Vector, Vector, Offset, Offset, Offset], Vector],
) -> tuple[Offset, Offset, Vector, Offset]:
    """Folds `combine` over a window's taps. Returns the pixel, its first channel, the result and its lane count."""
    pixel, vector = k.tasks(op.window.pixels, ceil_div(op.channels, LANES))
    channel, acc = vector * LANES, [k.vector(neutral)]
    count = k.lanes_from(channel, op.channels)
    with k.loop(0, op.window.taps, carry=acc) as tap:
        position, is_inside = pixel_under(k, op.window, pixel, tap)
        values = k.choose(is_inside, x.load(position * op.channels + channel, count), neutral)
        acc[0] = combine(acc[0], values, tap, channel, count)
    return pixel, channel, acc[0], count
