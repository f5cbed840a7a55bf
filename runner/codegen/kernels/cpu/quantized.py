"""Reads and writes activations that are stored as 8-bit codes, in the layout of `runner.graph.ops.codes`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from operator import add

from runner.codegen.kernels.cpu.tiles import sweep
from runner.codegen.kernels.emitter import Kernel
from runner.codegen.kernels.functions import VECTOR_FUNCTIONS, at_least, at_most
from runner.codegen.kernels.integers import IntBuffer, IntVector
from runner.codegen.kernels.results import load_operand
from runner.codegen.kernels.values import Buffer, Offset, Vector, unravel
from runner.graph.ops.codes import CODES_PER_WORD, MAX_CODE, QPARAM_WORDS, CodeLayout, words_in
from runner.graph.ops.epilogue import Epilogue
from runner.graph.ops.quantized import QuantizedOp

ROUND = 1.5 * 2**23
"""Adding this rounds a float to an integer, and leaves that integer in the low bits."""


class Rounding:
    """Rounds values to codes, after clamping them to `bounds`. That clamp is free, since codes saturate anyway."""

    def __init__(self, scale: Vector, zero_point: Vector, bounds: Sequence[float] = (-math.inf, math.inf)) -> None:
        self.scale, self.zero_point = scale, zero_point
        self._inverse, self._shift = 1.0 / scale, zero_point + ROUND
        self._low, self._high = (at_most(at_least(self._shifted(x), ROUND), ROUND + MAX_CODE) for x in bounds)

    def __call__(self, values: Vector) -> IntVector:
        """Returns integers whose low bytes are the codes."""
        return IntVector.bits_of(at_most(at_least(self._shifted(values), self._low), self._high))

    def _shifted(self, values: Vector | float) -> Vector:
        return self.scale.kernel.fma(values, self._inverse, self._shift)


class Codes:
    """Addresses quantized images. Coordinates count from the corner of an image, so the border's are negative."""

    def __init__(self, k: Kernel, layout: CodeLayout, buffer: IntBuffer | None = None) -> None:
        self.k, self.layout, self.buffer = k, layout, buffer or IntBuffer.bind(k, layout.size)
        self.pixel_words = words_in(layout.channels)

    def pixel(self, image: Offset, y: Offset, x: Offset) -> Offset:
        """Returns the offset of a pixel's first word."""
        (top, left), width = self.layout.border, self.layout.padded[1]
        return image * self.layout.image_words + ((y + top) * width + x + left) * self.pixel_words

    def row(self, row: Offset) -> tuple[Offset, Offset]:
        """Returns the image and the offset of a pixel, given its number among those of all the images."""
        layout = self.layout
        if any(layout.border):
            image, y, x = unravel(row, (layout.batch, *layout.image))
            return image, self.pixel(image, y, x)
        image, _ = unravel(row, (layout.batch, layout.image[0] * layout.image[1]))
        return image, row * self.pixel_words + image * QPARAM_WORDS

    def scale(self, image: Offset) -> Vector:
        return self.buffer.broadcast(self._qparams(image)).view_as_float()

    def zero_point(self, image: Offset) -> Vector:
        return self.buffer.broadcast(self._qparams(image) + 1).view_as_float()

    def load(self, pixel: Offset, channel: Offset, count: int) -> Vector:
        """Loads `count` codes as floats."""
        return self.buffer.load_bytes(pixel + channel // CODES_PER_WORD, words_in(count)).to_float()

    def dequantized(self, row: Offset, channel: Offset, count: int) -> Vector:
        image, pixel = self.row(row)
        return (self.load(pixel, channel, count) - self.zero_point(image)) * self.scale(image)

    def store(self, pixel: Offset, channel: Offset, codes: IntVector, count: int) -> None:
        self.buffer.store_bytes(pixel + channel // CODES_PER_WORD, codes, words_in(count))

    def store_frame(self, image: Offset, rounding: Rounding, nan_flag: Vector) -> None:
        """Stores all of an image but its pixels: the border and the qparams. `nan_flag` is NaN or zero."""
        k, (height, width), (top, left) = self.k, self.layout.image, self.layout.border
        zeros = IntVector.bits_of(rounding.zero_point + ROUND)

        def fill(rows: tuple[Offset, Offset], columns: tuple[Offset, Offset]) -> None:
            with k.loop(0, rows[1]) as y, k.loop(0, columns[1]) as x:
                pixel = self.pixel(image, y + rows[0], x + columns[0])
                sweep(k, self.layout.channels, k.lanes, lambda channel, count: self.store(pixel, channel, zeros, count))

        for start in (-top, height) if top else ():
            fill((start, top), (-left, width + 2 * left))
        for start in (-left, width) if left else ():
            fill((0, height), (start, left))
        for n, qparam in enumerate((rounding.scale + nan_flag, rounding.zero_point)):
            self.buffer.store(self._qparams(image) + n, IntVector.bits_of(qparam), 1)

    def _qparams(self, image: Offset) -> Offset:
        return (image + 1) * self.layout.image_words - QPARAM_WORDS


class QuantizedResults:
    """Does the work of `Results` for an op whose epilogue may read codes, and whose result may be codes."""

    def __init__(self, k: Kernel, op: QuantizedOp, source: Codes) -> None:
        self._epilogue, self._columns = op.epilogue, op.shape[-1]
        self._operands: list[Callable[[Offset, Offset, int], Vector]] = []
        coded = [source]
        for operand in op.epilogue.operands:
            if operand.codes:
                coded.append(Codes(k, operand.codes))
                self._operands.append(coded[-1].dequantized)
            else:
                self._operands.append(partial(load_operand, operand, k.bind(operand.size)))
        self._result: Buffer | Codes
        if op.result is None:
            self._result = k.bind(op.size)
            return
        qparams, (self._epilogue, bounds) = k.bind(QPARAM_WORDS), _without_final_clamp(op.epilogue)
        self._rounding = Rounding(qparams.broadcast(0), qparams.broadcast(1), bounds)
        self._result = result = Codes(k, op.result)

        def store_frames() -> None:
            with k.loop(0, result.layout.batch) as image:
                result.store_frame(image, self._rounding, reduce(add, (own.scale(image) * 0.0 for own in coded)))

        k.branch(k.less(k.in_grid("id", 0) + k.in_grid("id", 1), 1), store_frames)

    def finish(self, row: Offset, column: Offset, vector: Vector, count: int) -> None:
        """Applies the epilogue to `count` adjacent results, and stores them."""
        values = self._epilogue.run(VECTOR_FUNCTIONS, vector, [load(row, column, count) for load in self._operands])
        if isinstance(self._result, Codes):
            self._result.store(self._result.row(row)[1], column, self._rounding(values), count)
        else:
            self._result.store(row * self._columns + column, values, count)

    def prefetch(self, row: Offset, column: Offset) -> None:
        if isinstance(self._result, Buffer):
            self._result.prefetch(row * self._columns + column)


def _without_final_clamp(epilogue: Epilogue) -> tuple[Epilogue, list[float]]:
    """Splits off the clamps that end an epilogue, as a ReLU does, and returns the range that they leave."""
    if epilogue.steps and (clamp := {"at_least": max, "at_most": min}.get(epilogue.steps[-1].function)):
        before, (argument, bound) = replace(epilogue, steps=epilogue.steps[:-1]), epilogue.steps[-1].arguments
        if argument == before.last and isinstance(bound, float):
            rest, bounds = _without_final_clamp(before)
            return rest, [clamp(x, bound) for x in bounds]
    return epilogue, [-math.inf, math.inf]
