"""Generates the kernels for linear layers in 16-bit integers, in the format of `runner.graph.ops.int16`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from operator import add

from runner.codegen.kernels.cpu import microkernels
from runner.codegen.kernels.cpu.blocking import GemmShape
from runner.codegen.kernels.cpu.gemm import Gemm, Place
from runner.codegen.kernels.cpu.quantized import ROUND
from runner.codegen.kernels.cpu.tiles import lane_counts, share, sweep
from runner.codegen.kernels.cpu.tokens import Rows
from runner.codegen.kernels.emitter import Kernel
from runner.codegen.kernels.functions import at_least, sqrt
from runner.codegen.kernels.integers import IntBuffer, IntVector
from runner.codegen.kernels.results import Results
from runner.codegen.kernels.values import Offset, Vector
from runner.core.targets.cpu import VectorUnit
from runner.graph.ops.int16 import MAX_CODE, SMALLEST_PEAK, Int16Linear, Int16Rows, max_norm, words_in
from runner.graph.ops.window import Window

_CHAINS = 4

Fold = Callable[[Vector, Vector], Vector]


def quantize(k: Kernel, op: Int16Rows, unit: VectorUnit) -> None:
    x, rows = k.bind(op.M * op.K), Rows(k, op.M, skips_padding=op.skips_padding)
    result, words = IntBuffer.bind(k, op.size), words_in(op.K)
    with k.loop(*share(k, op.M, 2 * op.K, rows.count)) as number:
        row = rows[number]

        def vectors(column: Offset, count: int) -> list[Vector]:
            return [x.load(row * op.K + column + j * k.lanes, own) for j, own in enumerate(lane_counts(count, k.lanes))]

        def folded(term: Callable[[Vector], Vector], combine: Fold) -> Vector:
            totals = [k.vector(0.0)] * _CHAINS

            def take(column: Offset, count: int) -> None:
                for j, values in enumerate(vectors(column, count)):
                    totals[j] = combine(totals[j], term(values))

            sweep(k, op.K, _CHAINS * k.lanes, take, totals)
            return k.fold_lanes(reduce(combine, totals), combine)

        peak = at_least(folded(lambda values: k.vector_op(f"math.absf {values}"), at_least), SMALLEST_PEAK)
        shrink = 1.0 / peak  # Squares could otherwise overflow or vanish.
        norm = sqrt(folded(lambda values: (values * shrink) * (values * shrink), add))
        inverse = 1.0 / (scale := peak * at_least(norm / max_norm(op.K), 1 / MAX_CODE))

        def store(column: Offset, count: int) -> None:
            codes = [IntVector.bits_of(k.fma(values, inverse, ROUND)) for values in vectors(column, count)]
            own = None if count == 2 * k.lanes else words_in(count)
            result.store(row * (words + 1) + column // 2, codes[0].joined(codes[-1]), own)

        sweep(k, op.K, 2 * k.lanes, store)
        result.store(row * (words + 1) + words, IntVector.bits_of(scale), 1)


def gemm(k: Kernel, op: Int16Linear, unit: VectorUnit) -> None:
    _Int16Gemm(k, op, unit).emit()


class _Int16Gemm(Gemm[IntVector, IntVector]):
    """Sums over all of K at once, since integers add exactly."""

    def __init__(self, k: Kernel, op: Int16Linear, unit: VectorUnit) -> None:
        self.max_serial_k = words = words_in(op.K)
        shape = GemmShape.of_convolution(Window(op.M, (1, 1), (1, 1), (1, 1)), words + 1, op.N)
        microkernel = microkernels.INT16[unit.integer_dot](k, unit)
        super().__init__(microkernel, replace(shape, run_length=words), op.epilogue, skips_padding=op.skips_padding)
        self.results = Results(k, op)

    def store(self, k_block: Offset | None, places: list[Place], acc: list[IntVector]) -> None:
        for (row, column, count), total in zip(places, acc, strict=True):
            scale = self.a.broadcast(self.shape.row_start(0, row) + self.shape.K).view_as_float()
            self.results.finish(row, column, total.to_float() * scale, count)
