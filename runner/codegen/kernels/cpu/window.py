"""Generates depthwise convolution and max pooling, with channels along the vector lanes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

from runner.codegen.kernels.cpu.tiles import lane_counts, share, sweep
from runner.codegen.kernels.emitter import Buffer, Kernel, Offset, Vector, ceil_div, unravel
from runner.codegen.kernels.functions import maximum
from runner.codegen.kernels.results import Results
from runner.core.targets.cpu import VectorUnit
from runner.graph.ops.depthwise import Depthwise
from runner.graph.ops.pooling import MaxPool
from runner.graph.ops.window import Window

_VECTORS = 8


def depthwise(k: Kernel, op: Depthwise, unit: VectorUnit) -> None:
    x, weights = k.bind(op.window.input_pixels * op.channels), k.bind(op.window.taps * op.channels)
    results = Results(k, op)

    def combine(total: Vector, pixel: Vector, tap: Offset, channel: Offset, count: int) -> Vector:
        return k.fma(pixel, weights.load(tap * op.channels + channel, count), total)

    _slide(k, op, x, 0.0, combine, results.finish)


def max_pool(k: Kernel, op: MaxPool, unit: VectorUnit) -> None:
    x, result = k.bind(op.window.input_pixels * op.channels), k.bind(op.size)

    def store(pixel: Offset, channel: Offset, vector: Vector, count: int) -> None:
        result.store(pixel * op.channels + channel, vector, count)

    _slide(k, op, x, -math.inf, lambda largest, pixel, *_: maximum(largest, pixel), store)


def _slide(
    k: Kernel,
    op: Depthwise | MaxPool,
    x: Buffer,
    initial: float,
    combine: Callable[[Vector, Vector, Offset, Offset, int], Vector],
    finish: Callable[[Offset, Offset, Vector, int], None],
) -> None:
    """Folds `combine` over the taps of each window that fall inside the image."""
    window = op.window
    with k.loop(*share(k, window.pixels, window.taps * op.channels)) as pixel:
        image, *position = unravel(pixel, (window.batch, *window.result))
        (top, *down), (left, *across) = (_taps_inside(k, window, axis, position[axis]) for axis in (0, 1))
        corner = ((image * window.image[0] + top) * window.image[1] + left) * op.channels

        def channels(first: Offset, length: int) -> None:
            places = [(first + j * k.lanes, count) for j, count in enumerate(lane_counts(length, k.lanes))]

            def over(rows: Sequence[Offset], columns: Sequence[Offset]) -> list[Vector]:
                acc = [k.vector(initial)] * len(places)
                with k.loop(rows[0], rows[1], carry=acc) as i, k.loop(columns[0], columns[1], carry=acc) as j:
                    at = corner + (i * window.dilation[0] * window.image[1] + j * window.dilation[1]) * op.channels
                    for n, (channel, count) in enumerate(places):
                        tap = i * window.size[1] + j
                        acc[n] = combine(acc[n], x.load(at + channel, count), tap, channel, count)
                return acc

            # Most windows lie wholly inside, and loops of a known length are unrolled.
            is_cut = k.less(down[1] - down[0] + across[1] - across[0], sum(window.size))
            acc = k.branch(is_cut, partial(over, down, across), partial(over, *((0, n) for n in window.size)))
            for total, (channel, count) in zip(acc, places, strict=True):
                finish(pixel, channel, total, count)

        sweep(k, op.channels, _VECTORS * k.lanes, channels)


def _taps_inside(k: Kernel, window: Window, axis: int, position: Offset) -> tuple[Offset, Offset, Offset]:
    """Returns where the window begins along one axis, and the start and stop of its taps that are in the image."""
    origin, dilation = position * window.stride[axis] - window.padding[axis], window.dilation[axis]
    first = ceil_div(k.max(0, 0 - origin), dilation)
    stop = ceil_div(k.max(0, window.image[axis] - origin), dilation)
    return origin, first, k.min(window.size[axis], stop)
