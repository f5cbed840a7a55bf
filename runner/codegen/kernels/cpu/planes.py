"""Generates the kernel that interleaves a photograph's planes, with pixels along the vector lanes."""

from __future__ import annotations

from runner.codegen.kernels.cpu.tiles import share
from runner.codegen.kernels.emitter import Kernel
from runner.codegen.kernels.values import Vector, unravel
from runner.core.targets.cpu import VectorUnit
from runner.graph.ops.planes import MAX_CHANNELS, InterleavePlanes
from runner.graph.sizes import fixed, product


def interleave(k: Kernel, op: InterleavePlanes, unit: VectorUnit) -> None:
    source, result = k.bind(product(op.source)), k.bind(op.size)
    (batch, planes, height, width), (_, lines, pixels, channels) = op.source, op.result
    with k.loop(*share(k, batch * lines, pixels * channels)) as line, k.loop(0, pixels, k.lanes) as pixel:
        image, y = unravel(line, (batch, lines))
        y, x = y - op.corner[0], pixel - op.corner[1]
        stop = k.pick(k.less(k.min(y, height - 1 - y), 0), 0, width - x)
        inside = k.op(f"arith.cmpi ugt, {k.first_lanes(stop)}, {k.first_lanes(0 - x)} : {k.mask_type}")
        row = k.max(0, k.min(y, height - 1))
        vectors = [
            source.masked_load(((image * planes + n) * height + row) * width + x, inside) for n in range(fixed(planes))
        ]
        vectors += [k.vector(0.0)] * (MAX_CHANNELS - len(vectors))
        for start in range(0, fixed(channels) * k.lanes, k.lanes):
            at = (line * pixels + pixel) * channels + start
            result.store(at, _interleaved(vectors, fixed(channels), start), (pixels - pixel) * channels - start)


def _interleaved(planes: list[Vector], channels: int, start: int) -> Vector:
    """Returns one vector of the channels-last pixels, from the element `start` on."""
    k = planes[0].kernel
    places = [divmod(start + lane, channels) for lane in range(k.lanes)]
    order = [pixel + channel % 2 * k.lanes for pixel, channel in places]
    low, high = k.shuffle(planes[0], planes[1], order), k.shuffle(planes[2], planes[3], order)
    return k.shuffle(low, high, [lane + channel // 2 * k.lanes for lane, (_, channel) in enumerate(places)])
