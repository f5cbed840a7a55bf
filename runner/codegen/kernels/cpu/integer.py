"""Generates the int8 GEMM, which is the float32 loop nest with four codes along K in each 32-bit lane."""

from __future__ import annotations

import functools
from dataclasses import replace

from runner.codegen.kernels.cpu import microkernels
from runner.codegen.kernels.cpu.blocking import GemmShape
from runner.codegen.kernels.cpu.gemm import Gemm, Place
from runner.codegen.kernels.cpu.microkernels.pmadd import Pmaddubsw
from runner.codegen.kernels.cpu.quantized import Codes, QuantizedResults
from runner.codegen.kernels.emitter import Kernel
from runner.codegen.kernels.integers import IntBuffer, IntVector
from runner.codegen.kernels.values import Offset, Vector, unravel
from runner.core.targets.cpu import VectorUnit
from runner.graph.ops.codes import QPARAM_WORDS, words_in
from runner.graph.ops.integer import MAX_K, IntegerProduct, LimitedIntegerProduct


def gemm(k: Kernel, op: IntegerProduct, unit: VectorUnit) -> None:
    _IntegerGemm(k, op, unit).emit()


class _IntegerGemm(Gemm[IntVector, IntVector]):
    """Sums over all of K at once, since integers add exactly."""

    max_serial_k = MAX_K

    def __init__(self, k: Kernel, op: IntegerProduct, unit: VectorUnit) -> None:
        is_limited = isinstance(op, LimitedIntegerProduct) and unit.integer_dot == "pmaddubsw"
        microkernel = (Pmaddubsw if is_limited else microkernels.INT8[unit.integer_dot])(k, unit)
        super().__init__(microkernel, _shape_of(op), op.epilogue, skips_padding=op.skips_padding)
        self.input_offset = microkernel.input_offset
        assert isinstance(self.a, IntBuffer) and self.k_blocks == 1
        self.op, self.source, self.factors = op, Codes(k, op.source, self.a), k.bind(2 * op.filters)
        self.results = QuantizedResults(k, op, self.source)

    def store(self, k_block: Offset | None, places: list[Place], acc: list[IntVector]) -> None:
        window = self.op.window

        @functools.cache
        def multiplier(image: Offset, column: Offset, count: int) -> Vector:
            return self.source.scale(image) * self.factors.load(column, count)

        for (row, column, count), total in zip(places, acc, strict=True):
            image, _ = unravel(row, (window.batch, window.result[0] * window.result[1]))
            minus_sums = self.factors.load(self.op.filters + column, count)
            centred = self.k.fma(self.source.zero_point(image) - self.input_offset, minus_sums, total.to_float())
            self.results.finish(row, column, centred * multiplier(image, column, count), count)


def _shape_of(op: IntegerProduct) -> GemmShape:
    """Returns the GEMM over the images with their borders, whose first window may begin some way into the border."""
    source, words = op.source, words_in(op.source.channels)
    window = replace(op.window, image=source.padded, padding=(0, 0))
    shape = GemmShape.of_convolution(window, words, op.filters, op.groups, gap=QPARAM_WORDS)
    top, left = (border - padding for border, padding in zip(source.border, op.window.padding, strict=True))
    origin = (top * source.padded[1] + left) * words
    return replace(shape, run_start=lambda run: shape.run_start(run) + origin)
