"""Kernels that treat each channel alone: a thread has four channels of one pixel."""

from __future__ import annotations

import math
from collections.abc import Callable

from runner.codegen.kernels.emitter import Condition, Offset, Vector, ceil_div, unravel
from runner.codegen.kernels.functions import maximum
from runner.codegen.kernels.results import Results
from runner.codegen.kernels.vulkan.shader import LANES, Shader, Storage
from runner.graph.ops.depthwise import Depthwise
from runner.graph.ops.pooling import MaxPool
from runner.graph.ops.window import Window
from runner.graph.sizes import product


def depthwise(k: Shader, op: Depthwise) -> None:
    x, weights, results = _bind_image(k, op), k.bind(op.window.taps * op.channels), Results(k, op)

    def combine(total: Vector, pixel: Vector, tap: Offset, channel: Offset, count: Offset) -> Vector:
        return k.fma(pixel, weights.load(tap * op.channels + channel, count), total)

    results.finish(*_slide(k, op, x, 0.0, combine))


def max_pool(k: Shader, op: MaxPool) -> None:
    x, result = _bind_image(k, op), k.bind(op.size)
    pixel, channel, peak, count = _slide(k, op, x, -math.inf, lambda peak, pixel, *_: maximum(peak, pixel))
    result.store(pixel * op.channels + channel, peak, count)


def pixel_under(k: Shader, window: Window, pixel: Offset, tap: Offset) -> tuple[Offset, Condition | bool]:
    """The input pixel under a tap of a result pixel's window, or else the first, and whether it is in the image."""
    position, *place = unravel(pixel, (window.batch, *window.result))
    is_inside: Condition | bool = True
    for axis, step in enumerate(unravel(tap, window.size)):
        # With the padding still added, since IREE takes a GPU's indices to be unsigned.
        padded, padding = place[axis] * window.stride[axis] + step * window.dilation[axis], window.padding[axis]
        if padding:
            is_inside = k.both(is_inside, k.less(padding, padded + 1))
        if not isinstance(beyond := window.overhang(axis), int) or beyond > 0:
            is_inside = k.both(is_inside, k.less(padded, window.image[axis] + padding))
        position = position * window.image[axis] + (k.max(padded, padding) - padding if padding else padded)
    return k.pick(is_inside, position, 0), is_inside


def _bind_image(k: Shader, op: Depthwise | MaxPool) -> Storage:
    return k.bind(op.window.batch * product(op.window.image) * op.channels)


def _slide(
    k: Shader,
    op: Depthwise | MaxPool,
    x: Storage,
    neutral: float,
    combine: Callable[[Vector, Vector, Offset, Offset, Offset], Vector],
) -> tuple[Offset, Offset, Vector, Offset]:
    """Folds `combine` over a window's taps. Gives the pixel, its first channel, the result and its count."""
    pixel, vector = k.tasks(op.window.pixels, ceil_div(op.channels, LANES))
    channel, totals = vector * LANES, [k.vector(neutral)]
    count = k.lanes_from(channel, op.channels)
    with k.loop(0, op.window.taps, carry=totals) as tap:
        position, is_inside = pixel_under(k, op.window, pixel, tap)
        values = k.choose(is_inside, x.load(position * op.channels + channel, count), neutral)
        totals[0] = combine(totals[0], values, tap, channel, count)
    return pixel, channel, totals[0], count
