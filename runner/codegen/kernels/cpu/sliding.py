"""Generates the loop nest of depthwise convolution and pooling, with channels along the vector lanes.

A tile is a few neighbouring results in one line. Their windows overlap, so each pixel is loaded and widened only once.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial

from runner.codegen.kernels.cpu.tiles import share, sweep
from runner.codegen.kernels.emitter import Kernel
from runner.codegen.kernels.values import Offset, Vector, ceil_div, unravel
from runner.graph.ops.window import Window

_PIXELS = 8
_CHANNEL_BLOCK = 256
# This many of a window's columns are unrolled.
_UNROLL = 8


class SlidingWindow(ABC):
    identity: float
    """Each result starts with this value, and a tap outside the image counts as it."""

    def __init__(self, k: Kernel, window: Window, channels: int) -> None:
        self.k, self.window, self.channels = k, window, channels
        width = window.result[1]
        self.pixels = ceil_div(width, ceil_div(width, _PIXELS)) if isinstance(width, int) else _PIXELS

    @abstractmethod
    def load(self, image: Offset, y: Offset, x: Offset, channel: Offset, count: int) -> Vector:
        """Loads `count` channels of a pixel that is inside the image."""

    @abstractmethod
    def combiner(self, tap: Offset, channel: Offset, count: int) -> Callable[[Vector, Vector], Vector]:
        """Returns the function that takes a running result and the pixel at this tap, and gives the next result."""

    @abstractmethod
    def finish(self, image: Offset, pixel: Offset, channel: Offset, total: Vector, count: int) -> None:
        """Stores a result. `pixel` is its number among those of all the images."""

    def emit(self) -> None:
        k, window, (height, width) = self.k, self.window, self.window.result
        tiles, blocks = ceil_div(width, self.pixels), ceil_div(self.channels, _CHANNEL_BLOCK)
        each = self.pixels * window.taps * min(self.channels, _CHANNEL_BLOCK)
        with k.loop(*share(k, window.batch * height * tiles * blocks, each)) as number:
            image, y, tile, block = unravel(number, (window.batch, height, tiles, blocks))
            at = partial(self._tile, image, y, block * _CHANNEL_BLOCK)
            # The last tile overlaps the one before it. Narrow images get code for each, with no bounds to check.
            if tiles == 2:
                k.branch(k.less(tile, 1), partial(at, 0), partial(at, width - self.pixels))
            else:
                at(0 if tiles == 1 else k.max(0, k.min(tile * self.pixels, width - self.pixels)))

    def _tile(self, image: Offset, y: Offset, first_channel: Offset, x: Offset) -> None:
        k, window, (height, width) = self.k, self.window, self.window.result
        left = x * window.stride[1] - window.padding[1]
        span = (self.pixels - 1) * window.stride[1] + (window.size[1] - 1) * window.dilation[1] + 1
        is_cut = k.less(k.min(left, window.image[1] - span - left), 0)

        def vector(channel: Offset, count: int) -> None:
            fold = partial(self._fold, image, y, left, channel, count)
            for n, total in enumerate(k.branch(is_cut, partial(fold, is_cut=True), partial(fold, is_cut=False))):
                finish = partial(self.finish, image, (image * height + y) * width + x + n, channel, total, count)
                k.branch(isinstance(width, int) or n == 0 or k.less(n, width), finish)

        whole, rest = self.channels - self.channels % k.lanes, self.channels % k.lanes
        if whole:
            with k.loop(first_channel, k.min(first_channel + _CHANNEL_BLOCK, whole), k.lanes) as channel:
                vector(channel, k.lanes)
        k.branch(rest > 0 and k.less(whole, first_channel + _CHANNEL_BLOCK), partial(vector, whole, rest))

    def _fold(
        self, image: Offset, y: Offset, left: Offset, channel: Offset, count: int, *, is_cut: bool
    ) -> list[Vector]:
        """Returns a tile's results for one vector of channels. With `is_cut`, some columns are outside the image."""
        k, window, acc = self.k, self.window, [self.k.vector(self.identity)] * self.pixels
        top, (down, across) = y * window.stride[0] - window.padding[0], window.dilation
        first, stop = (ceil_div(k.max(0, edge - top), down) for edge in (0, window.image[0]))

        with k.loop(first, k.min(window.size[0], stop), carry=acc) as i:

            def columns(j: Offset, taps: int) -> None:
                combine = [self.combiner(i * window.size[1] + j + tap, channel, count) for tap in range(taps)]
                uses = [
                    (n * window.stride[1] + tap * across, n, tap) for n in range(self.pixels) for tap in range(taps)
                ]
                for offset in sorted({offset for offset, _, _ in uses}):
                    load = partial(self.load, image, top + i * down, channel=channel, count=count)
                    x = left + j * across + offset
                    pixel = self._if_inside(x, load) if is_cut else load(x)
                    for own, n, tap in uses:
                        if pixel and own == offset:
                            acc[n] = combine[tap](acc[n], pixel)

            sweep(k, window.size[1], _UNROLL, columns, acc)
        return acc

    def _if_inside(self, x: Offset, load: Callable[[Offset], Vector]) -> Vector | None:
        """Loads a pixel that may be padding, or returns None if it is known to be."""
        k, last = self.k, self.window.image[1] - 1
        is_outside = k.less(k.min(x, last - x), 0)
        if isinstance(is_outside, bool):
            return None if is_outside else load(x)
        return k.where(k.first_lanes(k.pick(is_outside, 0, k.lanes)), load(k.max(0, k.min(x, last))), self.identity)
