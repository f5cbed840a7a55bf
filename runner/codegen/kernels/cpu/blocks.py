"""Generates the kernels for layers that are quantized in blocks, in the format of `runner.graph.ops.blocks`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from operator import add

from runner.codegen.kernels.cpu import microkernels
from runner.codegen.kernels.cpu.blocking import GemmShape
from runner.codegen.kernels.cpu.gemm import Gemm, Place, Prefetch, Vectors
from runner.codegen.kernels.cpu.hadamard import rotated
from runner.codegen.kernels.cpu.microkernels.blocks import for_microkernel
from runner.codegen.kernels.cpu.normalization import normalize_row
from runner.codegen.kernels.cpu.quantized import ROUND
from runner.codegen.kernels.cpu.tiles import add_outer_product, lane_counts, share, sweep
from runner.codegen.kernels.emitter import Kernel
from runner.codegen.kernels.functions import at_least
from runner.codegen.kernels.integers import IntBuffer, IntVector
from runner.codegen.kernels.results import Results
from runner.codegen.kernels.values import Buffer, Offset, Vector
from runner.core.targets.cpu import VectorUnit
from runner.graph.ops.blocks import (
    CODE_WORDS,
    INPUT_WORDS,
    MAX_CODE,
    SMALLEST_PEAK,
    BlockLinear,
    QuantizeBlocks,
    block_count,
)
from runner.graph.ops.hadamard import BLOCK
from runner.graph.ops.panels import PANEL, panel_count
from runner.graph.ops.window import Window

_UNROLL = 4
_SCALES_AHEAD = 8


def quantize(k: Kernel, op: QuantizeBlocks, unit: VectorUnit) -> None:
    x, normalized = k.bind(op.rows * op.columns), k.scratch(op.columns) if op.norm else None
    results, words = op.norm and Results(k, op.norm, normalized), IntBuffer.bind(k, op.size)

    with k.loop(*share(k, op.rows, 2 * op.columns)) as row:
        if op.norm and results:
            normalize_row(k, op.norm, x, row, results)
        source, start = (normalized, 0) if normalized else (x, row * op.columns)

        def block(column: Offset, count: int) -> None:
            values = [
                source.load(start + column + n * k.lanes, own) for n, own in enumerate(lane_counts(count, k.lanes))
            ]
            values += [k.vector(0.0)] * (BLOCK // k.lanes - len(values))
            _store_block(words, (row * block_count(op.columns) + column // BLOCK) * INPUT_WORDS, rotated(k, values))

        sweep(k, op.columns, BLOCK, block)


def _store_block(words: IntBuffer, at: Offset, values: Sequence[Vector]) -> None:
    k = words.kernel
    peak = k.fold_lanes(reduce(at_least, (k.vector_op(f"math.absf {x}") for x in values)), at_least)
    peak = at_least(peak, SMALLEST_PEAK)
    inverse = MAX_CODE / peak
    shifted = [k.fma(x, inverse, ROUND) for x in values]
    for n, codes in enumerate(shifted):
        words.store_bytes(at + n * k.lanes // 4, IntVector.bits_of(codes), k.lanes // 4)
    words.store(at + CODE_WORDS, IntVector.bits_of(peak / MAX_CODE), 1)
    # The low 16 bits of each shifted value are its code. Lane 0 ends with the first sum, and lane 2 with the second.
    sums = reduce(add, map(IntVector.bits_of, shifted))

    def swapped(step: int) -> IntVector:
        return k.shuffle(sums, sums, [n ^ step for n in range(k.lanes)])

    for step in (1 << level for level in range(k.lanes.bit_length() - 1) if level != 1):
        sums += swapped(step)
    words.store(at + CODE_WORDS + 1, (sums & 0xFFFF) + (swapped(2) << 16), 1)


def gemm(k: Kernel, op: BlockLinear, unit: VectorUnit) -> None:
    _BlockGemm(k, op, unit).emit()


class _BlockGemm(Gemm[IntVector, IntVector]):
    """Sums each block in integers, and adds that to a float32 total, times the input's and the weight's scales."""

    results: Results

    def __init__(self, k: Kernel, op: BlockLinear, unit: VectorUnit) -> None:
        microkernel = microkernels.INT8[unit.integer_dot](k, unit)
        self.op, self.dot, self.block_words = op, for_microkernel(microkernel, op.bits), BLOCK * op.bits // 32
        shape = GemmShape.of_convolution(Window(op.M, (1, 1), (1, 1), (1, 1)), op.blocks * INPUT_WORDS, op.N)
        shape = replace(shape, run_length=op.blocks * self.block_words, row_length=op.blocks * INPUT_WORDS)
        super().__init__(microkernel, shape, op.epilogue, has_few_rows=op.has_few_rows, tile=self.dot.tile)
        self.scales: Buffer = k.bind(panel_count(op.N) * PANEL * op.blocks, "bf16")
        self.results = Results(k, op)

    def sums(
        self, k_block: Offset | None, rows: Sequence[Offset], vectors: Vectors, prefetch: Prefetch
    ) -> list[Vector]:
        k, dot, a, b = self.k, self.dot, self.a, self.b
        assert isinstance(a, IntBuffer)
        inputs, weights = (
            [self.shape.row_start(0, row) for row in rows],
            [self.weights_at(0, *vector) for vector in vectors],
        )
        columns = [column + lane for column, lane in vectors]
        scales = [column // PANEL * (self.op.blocks * PANEL) + column % PANEL for column in columns]
        totals, halves = [k.vector(0.0)] * (len(rows) * len(columns)), 8 // self.op.bits

        with k.loop(0, self.op.blocks, carry=totals) as block:
            starts = [at + block * INPUT_WORDS for at in inputs]
            acc = [first for at in starts for first in [dot.start(a.broadcast(at + CODE_WORDS + 1))] * len(columns)]
            for at in scales[:: max(1, PANEL // k.lanes)]:
                self.scales.prefetch(at + (block + _SCALES_AHEAD) * PANEL)

            def steps(first: Offset, count: int) -> None:
                p = block * self.block_words + first
                prefetch(p, count)
                for step in range(count):
                    for half in range(halves):
                        column = [partial(a.broadcast, at + (first + step) * halves + half) for at in starts]
                        row = [dot.weights(b.load(at + (p + step) * PANEL), half) for at in weights]
                        add_outer_product(acc, column, row, dot.multiply_add)

            sweep(k, self.block_words, _UNROLL // halves, steps, acc)
            weight_scales = [self.scales.load(at + block * PANEL) for at in scales]
            for n, total in enumerate(acc):
                i, j = divmod(n, len(columns))
                scale = a.broadcast(starts[i] + CODE_WORDS).view_as_float() * weight_scales[j]
                totals[n] = k.fma(dot.finish(total).to_float(), scale, totals[n])
        return totals

    def store(self, k_block: Offset | None, places: list[Place], acc: list[Vector]) -> None:
        for (row, column, count), total in zip(places, acc, strict=True):
            self.results.finish(row, column, total, count)
