"""Generates the kernels that turn float32 activations into 8-bit codes, and back."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce

from runner.codegen.kernels.cpu.hadamard import rotated
from runner.codegen.kernels.cpu.quantized import ROUND, Codes, QuantizedResults, Rounding
from runner.codegen.kernels.cpu.tiles import share, sweep
from runner.codegen.kernels.cpu.tokens import Rows
from runner.codegen.kernels.emitter import Kernel
from runner.codegen.kernels.functions import at_least, at_most
from runner.codegen.kernels.integers import IntVector
from runner.codegen.kernels.values import Buffer, Offset, Vector
from runner.core.targets.cpu import VectorUnit
from runner.graph.ops.codes import MAX_CODE, MIN_SCALE, QPARAM_WORDS
from runner.graph.ops.hadamard import BLOCK
from runner.graph.ops.quantized import Dequantize, Quantize
from runner.graph.sizes import least, product

_CHAINS = 4
# A lone image is split between tasks. Each finds the whole image's range, which is cheaper than a dispatch to share it.
_MIN_TASKS = 2

Load = Callable[[Offset, Offset], Vector]
"""This loads some values of one image, given their offset in it and their number."""


def quantize(k: Kernel, op: Quantize, unit: VectorUnit) -> None:
    batch, (height, width), channels = op.result.batch, op.result.image, op.result.channels
    size = height * width * channels
    x, given = k.bind(batch * size), k.bind(QPARAM_WORDS) if op.has_qparams else None
    factors, offsets = (k.bind(channels), k.bind(channels)) if op.is_smoothed else (None, None)
    rows, result = Rows(k, batch, skips_padding=op.skips_padding), Codes(k, op.result)
    scratch = k.scratch(channels) if op.rotates else None

    def image(number: Offset, part: Offset, parts: int) -> None:
        def load(at: Offset, count: Offset) -> Vector:
            values = x.load(number * size + at, count)
            return k.fma(values, factors.load(at, count), offsets.load(at, count)) if factors and offsets else values

        source = _rotated_row(k, load, scratch, channels) if scratch else load
        low, high, nan_flag = _extremes(k, source, size)
        rounding = Rounding(*((given.broadcast(0), given.broadcast(1)) if given else _qparams_for_range(low, high)))
        with k.loop(part * height // parts, (part + 1) * height // parts) as y:
            (_interleave_planes if op.is_planar else _quantize_pixels)(source, result, rounding, number, y)
        k.branch(k.less(part, 1), partial(result.store_frame, number, rounding, nan_flag))

    if op.result.image == (1, 1):
        with k.loop(*share(k, batch, channels, rows.count)) as row:
            image(rows[row], 0, 1)
    else:
        parts = _MIN_TASKS if least(batch) < _MIN_TASKS else 1
        number, part = k.tasks(batch, parts)
        image(number, part, parts)


def dequantize(k: Kernel, op: Dequantize, unit: VectorUnit) -> None:
    results = QuantizedResults(k, op, source := Codes(k, op.source))
    with k.loop(*share(k, product(op.shape[:-1]), op.source.channels)) as row:

        def vector(channel: Offset, count: int) -> None:
            results.finish(row, channel, source.dequantized(row, channel, count), count)

        sweep(k, op.source.channels, k.lanes, vector)


def _rotated_row(k: Kernel, load: Load, scratch: Buffer, channels: int) -> Load:
    with k.loop(0, channels, BLOCK) as start:
        places = [start + lane for lane in range(0, BLOCK, k.lanes)]
        for at, values in zip(places, rotated(k, [load(at, k.lanes) for at in places]), strict=True):
            scratch.store(at, values)
    return scratch.load


def _quantize_pixels(load: Load, result: Codes, rounding: Rounding, image: Offset, y: Offset) -> None:
    """Quantizes one line of a channels-last image."""
    k, (_, width), channels = result.k, result.layout.image, result.layout.channels
    with k.loop(0, width) as across:
        source, pixel = (y * width + across) * channels, result.pixel(image, y, across)

        def vector(channel: Offset, count: int) -> None:
            result.store(pixel, channel, rounding(load(source + channel, count)), count)

        sweep(k, channels, k.lanes, vector)


def _interleave_planes(load: Load, result: Codes, rounding: Rounding, image: Offset, y: Offset) -> None:
    """Quantizes one line of a channels-first image whose pixels are one word each, with pixels along the lanes."""
    k, (height, width), channels = result.k, result.layout.image, result.layout.channels
    with k.loop(0, width, k.lanes) as across:
        count, words = k.min(k.lanes, width - across), IntVector.filled(k, 0)
        for channel in range(channels):
            codes = rounding(load((channel * height + y) * width + across, count))
            words += codes.byte(0, is_signed=False) << 8 * channel
        result.buffer.store(result.pixel(image, y, across), words, count)


def _qparams_for_range(low: Vector, high: Vector) -> tuple[Vector, Vector]:
    scale = at_least((high - low) / MAX_CODE, MIN_SCALE)
    return scale, low.kernel.fma(low * -1.0, 1.0 / scale, ROUND) - ROUND


def _extremes(k: Kernel, load: Load, size: Offset) -> list[Vector]:
    """Returns the minimum and maximum of the values and zero, and a third vector: NaN if any is not finite, else 0."""
    folds: list[Callable[[Vector, Vector], Vector]] = [at_most, at_least, lambda new, total: k.fma(new, 0.0, total)]
    step = _CHAINS * k.lanes
    totals, whole = [k.vector(0.0)] * (len(folds) * _CHAINS), size // step * step

    def take(chain: int, values: Vector) -> None:
        for n, fold in enumerate(folds):
            totals[n * _CHAINS + chain] = fold(values, totals[n * _CHAINS + chain])

    with k.loop(0, whole, step, totals) as at:
        for chain in range(_CHAINS):
            take(chain, load(at + chain * k.lanes, k.lanes))
    with k.loop(whole, size, k.lanes, totals) as at:
        left = size - at
        take(0, load(at, min(left, k.lanes) if isinstance(left, int) else left))
    return [k.fold_lanes(reduce(fold, totals[n * _CHAINS :][:_CHAINS]), fold) for n, fold in enumerate(folds)]
