"""Generates the GEMM behind linear layers and convolutions: the input A, [M, K], times the weights B, [K, N].

The loop nest is BLIS's without the packing. B is packed into panels at build time, and A is read in place, one
broadcast element at a time. From the outside in, the loops go over:

    M blocks:     mc rows of one group
    K blocks:     kc steps, few enough that the mc by kc block of A stays in L2
    column tiles: nr columns of B, which come from memory once, prefetched while the tile before ran
    row tiles:    mr rows, for which the microkernel keeps mr by nr accumulators in registers

A task is a range of register tiles, counted in that order.

With a single row, as in a step of decoding, all the time goes into reading B. A core reads memory almost twice as fast
in several streams that are far apart as in one. So that case has a loop of its own, whose tile takes one panel from
each of several equal parts of B.
"""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from operator import add
from typing import Any, Generic

import torch

from runner.codegen.kernels.cpu.blocking import GemmShape, choose_schedule, schedule_for_amx, suits_amx
from runner.codegen.kernels.cpu.microkernels import amx
from runner.codegen.kernels.cpu.microkernels.contract import FloatMicrokernel, Microkernel, Sums
from runner.codegen.kernels.cpu.microkernels.dpbf16 import Dpbf16
from runner.codegen.kernels.cpu.microkernels.fma import Fma
from runner.codegen.kernels.cpu.quantized import QuantizedResults
from runner.codegen.kernels.cpu.tiles import RowTiles, add_outer_product, lane_counts, portion, sweep
from runner.codegen.kernels.cpu.tokens import Rows
from runner.codegen.kernels.emitter import Kernel
from runner.codegen.kernels.results import Results
from runner.codegen.kernels.summation import summing_loop
from runner.codegen.kernels.values import Offset, R, Vector, ceil_div, unravel
from runner.core.targets.cpu import VectorUnit
from runner.graph.ops.convolution import Convolution
from runner.graph.ops.epilogue import Epilogue
from runner.graph.ops.linear import Linear
from runner.graph.ops.panels import PANEL, InPairs, panel_count
from runner.graph.ops.window import Window

_UNROLL = 4
_MAX_SERIAL_K = 768
_FASTEST_DYNAMIC_PACE = 8
_MULTIPLY_ADDS_PER_TASK = 200_000
# With few rows, reading a weight takes about as long as this many multiply-adds.
_COST_OF_A_READ = 32
_STREAM_LEAD = 16
_MOST_PREFETCHED = 128

Place = tuple[Offset, Offset, int]
"""A vector of results has a row, a first column, and a number of lanes that exist."""
Vectors = Sequence[tuple[Offset, int]]
"""Each vector of weights is given by the first column of its tile, and by how many columns into that it starts."""
Prefetch = Callable[[Offset, int], None]
"""This emits the prefetches that go with some steps along K, given the first of them and their number."""


def linear(k: Kernel, op: Linear, unit: VectorUnit) -> None:
    _multiply(k, op, unit, Window(op.M, image=(1, 1), result=(1, 1), size=(1, 1)), op.K, op.N, 1)


def convolution(k: Kernel, op: Convolution, unit: VectorUnit) -> None:
    _multiply(k, op, unit, op.window, op.channels, op.filters, op.groups)


def _multiply(
    k: Kernel, op: Linear | Convolution, unit: VectorUnit, window: Window, channels: int, filters: int, groups: int
) -> None:
    microkernel: FloatMicrokernel[Any] = (Dpbf16 if isinstance(op.packing, InPairs) else Fma)(k, unit)
    shape = GemmShape.of_convolution(window, channels // microkernel.depth, filters, groups)
    widens_weights = microkernel.depth * op.packing.storage.itemsize < 4
    shape = replace(shape, widens_weights=widens_weights, holds_sums=k.dtypes[-1] == torch.float32)
    _FloatGemm(microkernel, shape, op).emit()


def _largest_divisor(number: int, limit: int) -> int:
    return next(divisor for divisor in range(max(1, min(number, limit)), 0, -1) if number % divisor == 0)


class Gemm(ABC, Generic[R, Sums]):
    """Emits the loop nest. Creating one binds A and B as the kernel's next two buffers.

    A subclass binds the remaining buffers, and says what becomes of the accumulators.
    """

    results: Results | QuantizedResults
    group: Offset
    max_serial_k: int
    """An accumulator takes at most this many steps. A longer sum is taken in blocks."""

    def __init__(
        self,
        microkernel: Microkernel[R, Sums],
        shape: GemmShape,
        epilogue: Epilogue,
        *,
        skips_padding: bool = False,
        has_few_rows: bool = False,
        tile: tuple[int, int] | None = None,
    ) -> None:
        k, self.microkernel, self.has_few_rows = microkernel.k, microkernel, has_few_rows
        if uses_amx := microkernel.unit.has_amx and microkernel.on_tiles and not tile and suits_amx(shape):
            schedule = schedule_for_amx(shape, k.knobs)
        else:
            schedule = choose_schedule(shape, replace(microkernel.unit, tile=tile or microkernel.tile), k.knobs)
        self.k, self.shape, self.schedule = k, shape, schedule
        self.group_size = panel_count(shape.N) * PANEL * shape.K
        self.a = microkernel.bind(shape.input_size)
        self.b = microkernel.bind(shape.groups * self.group_size)
        self.rows = Rows(k, shape.M, skips_padding=skips_padding)
        self.amx = amx.Amx(microkernel, self.a, self.b) if uses_amx else None

        self.row_tiles = RowTiles(self.rows.count, schedule.mr, shape.has_many_rows)
        self.nr = schedule.nr_vectors * k.lanes
        # A long epilogue takes the sums from memory, a row at a time. If it were unrolled for the whole tile, LLVM
        # would make room for its constants by spilling accumulators in the innermost loop.
        self.spilled = k.scratch(schedule.mr * self.nr) if epilogue.is_long and not uses_amx else None
        # K is walked in contiguous chunks. Both a K block and a run are a whole number of them.
        self.chunk = _largest_divisor(shape.run_length, schedule.kc)
        if self.chunk * 4 < min(shape.run_length, schedule.kc):
            self.chunk = shape.run_length
        chunks = shape.K // self.chunk
        self.block_chunks = _largest_divisor(chunks, schedule.kc // self.chunk)
        self.k_blocks = chunks // self.block_chunks

    @abstractmethod
    def store(self, k_block: Offset | None, places: list[Place], acc: list[Any]) -> None:
        """Stores a register tile's sums over one K block, or with None over all of K."""

    def emit(self) -> None:
        is_one_row = self.k.less(self.rows.count, 2) if self.has_few_rows else False
        self.k.branch(is_one_row, self.one_row, self.many_rows)

    def portion(self, actual: Offset) -> tuple[Offset, Offset]:
        """Returns this task's range of `actual` items. The grid of tasks is the same for both loops."""
        shape = self.shape
        tiles = shape.groups * ceil_div(shape.M, self.schedule.mr) * ceil_div(shape.N, self.nr)
        work = shape.groups * (shape.M + _COST_OF_A_READ * self.has_few_rows) * shape.N * shape.K
        return portion(self.k, tiles, work // _MULTIPLY_ADDS_PER_TASK, actual)

    def one_row(self) -> None:
        k, N, self.group = self.k, self.shape.N, 0
        panels = panel_count(N)
        # Two cores should get equal shares, and the accumulators must fit in the registers.
        most = max(1, min(4, self.schedule.mr * self.nr // PANEL))
        streams = min(range(most, max(0, most - 2), -1), key=lambda count: ceil_div(panels, 2 * count) * count)
        each = ceil_div(panels, streams := k.knobs("streams", streams, range(1, most + 1)))

        with k.loop(*self.portion(each)) as first:
            # A stream that has run out repeats the last panel, and stores nothing.
            wanted = [(first + n * each) * PANEL for n in range(streams)]
            starts = [k.min(column, (panels - 1) * PANEL) for column in wanted]
            lanes = range(0, PANEL, k.lanes)

            def prefetch(p: Offset, count: int) -> None:
                for step, column in itertools.product(range(count), starts):
                    self.b.prefetch(self.weights_at(0, column) + (p + step + _STREAM_LEAD) * PANEL, is_near=True)

            totals = self.sums(None, [self.rows[0]], [*itertools.product(starts, lanes)], prefetch)
            for column, total in zip((column + lane for column in wanted for lane in lanes), totals, strict=True):

                def store(count: int, column: Offset = column, total: Any = total) -> None:
                    self.store(None, [(self.rows[0], column, count)], [total])

                is_whole, edge = k.less(column, N - k.lanes + 1), partial(store, N % k.lanes)
                k.branch(
                    is_whole, partial(store, k.lanes), partial(k.branch, N % k.lanes > 0 and k.less(column, N), edge)
                )

    def many_rows(self) -> None:
        k, shape, mc_tiles = self.k, self.shape, self.schedule.mc_tiles
        row_tiles, column_tiles = ceil_div(self.rows.count, self.schedule.mr), ceil_div(shape.N, self.nr)
        first, stop = self.portion(shape.groups * row_tiles * column_tiles)
        m_blocks = ceil_div(row_tiles, mc_tiles)

        def m_block_of(tile: Offset) -> Offset:
            group, within = unravel(tile, (shape.groups, row_tiles * column_tiles))
            return group * m_blocks + (within // (mc_tiles * column_tiles) if m_blocks != 1 else 0)

        with k.loop(m_block_of(first), m_block_of(k.max(stop, 1) - 1) + 1) as number:
            self.group, m_block = unravel(number, (shape.groups, m_blocks))
            self.first_row_tile = m_block * mc_tiles
            height = k.min(mc_tiles, row_tiles - self.first_row_tile)
            start = (self.group * row_tiles + self.first_row_tile) * column_tiles
            self.m_block(k.max(first - start, 0), k.min(stop - start, height * column_tiles), height)

    def m_block(self, first: Offset, stop: Offset, height: Offset) -> None:
        """Emits the register tiles from `first` to `stop` of one M block. They are counted down each column."""
        k = self.k
        whole_tiles, edge = divmod(self.shape.N, self.nr)
        self.pace, self.fastest_pace = self.prefetch_pace(height)
        left, right = first // height, ceil_div(stop, height)
        with k.loop(0, self.k_blocks) as k_block, k.loop(left, right) as tile:
            # The weights to prefetch are those of this task's next tile or next K block, or of the next task's first.
            after = k.pick(k.less(k_block, self.k_blocks - 1), left, stop // height) if self.k_blocks > 1 else right
            is_last = k.less(right, tile + 2)
            next_block = k.pick(is_last, (k_block + 1) % self.k_blocks, k_block)
            upcoming = self.weights_at(next_block, k.pick(is_last, after, tile + 1) * self.nr)
            top = self.first_row_tile + k.max(first - tile * height, 0)
            bottom = self.first_row_tile + k.min(stop - tile * height, height)

            def column_tile(columns: int) -> None:
                where = tile * self.nr, lane_counts(columns, k.lanes), upcoming
                if not self.amx:
                    self.row_tiles.each(k, top, bottom, partial(self.register_tile, k_block, *where))
                    return
                with k.loop(top, bottom) as row_tile:
                    self.amx_tile(self.amx, *where, row_tile)

            is_whole = k.less(tile, whole_tiles) if edge and whole_tiles else not edge
            k.branch(is_whole, partial(column_tile, self.nr), partial(column_tile, edge))

    def prefetch_pace(self, row_tiles: Offset) -> tuple[Offset, int]:
        """Returns how many weights of the next panel a tile prefetches in each step along K, and the most it may be.

        Each row tile of an M block takes its share, so that no tile waits for memory.
        """
        if isinstance(self.rows.count, int):
            return (pace := ceil_div(PANEL, self.schedule.mc_tiles)), pace
        # Every tile issues the instructions for the fastest pace. With four panels, that many would slow it by a tenth.
        fastest = _FASTEST_DYNAMIC_PACE // (2 if self.nr >= 4 * PANEL and not self.has_few_rows else 1)
        return self.k.min(fastest, (row_tiles + (PANEL - 1)) // row_tiles), fastest

    def weights_at(self, k_block: Offset, column: Offset, lane: int = 0) -> Offset:
        """Returns the offset of a K block's first weight for a tile that starts at `column`, `lane` columns into it."""
        p = k_block * (self.block_chunks * self.chunk)
        within_panel = column % PANEL if self.nr < PANEL else 0
        start = self.group * self.group_size + (column // PANEL * self.shape.K + p) * PANEL + within_panel
        return start + (lane // PANEL * self.shape.K * PANEL + lane % PANEL)

    def register_tile(
        self, k_block: Offset, column: Offset, counts: list[int], upcoming: Offset, tile: Offset, numbers: list[Offset]
    ) -> None:
        """Computes one register tile over one K block. `upcoming` is the offset of the weights to prefetch."""
        k, shape = self.k, self.shape
        first_column = self.group * shape.N + column
        columns = [(first_column + j * k.lanes, count) for j, count in enumerate(counts)]
        rows = [self.rows[number] for number in numbers]
        places = [(at_row, *at_columns) for at_row in rows for at_columns in columns]
        vectors_per_panel = max(1, PANEL // k.lanes)
        for at_row, at_column, _ in places[::vectors_per_panel] if self.schedule.prefetches_results else ():
            self.results.prefetch(at_row, at_column)
        for number in numbers if shape.groups > 1 and self.schedule.prefetches_results else ():
            self.prefetch_row(number + len(numbers))
        vectors = [(column, j * k.lanes) for j in range(len(counts))]
        panels = [lane // PANEL * shape.K * PANEL for _, lane in vectors[::vectors_per_panel]]
        pace, fastest = self.pace, self.fastest_pace
        ahead = upcoming + (tile - self.first_row_tile) * (self.block_chunks * self.chunk * pace)
        b_start, lead = self.weights_at(k_block, column), self.schedule.prefetch_distance

        def prefetch(p: Offset, count: int) -> None:
            if self.schedule.mc_tiles > 1:
                for panel, line in itertools.product(panels, range(0, count * fastest, PANEL)):
                    self.b.prefetch(ahead + p * pace + pace * line // fastest + panel)
            for step, panel in itertools.product(range(count), panels if lead else ()):
                self.b.prefetch(b_start + p * PANEL + ((step + lead) * PANEL + panel), is_near=True)

        acc = self.sums(k_block, rows, vectors, prefetch)
        if not self.spilled:
            self.store(k_block, places, acc)
            return
        spilled = self.spilled
        for n, total in enumerate(acc):
            spilled.store(n * k.lanes, k.bitcast(total, k.vector(0.0)))
        with k.loop(0, k.min(len(rows), self.rows.count - numbers[0])) as i:
            row, starts = self.rows[numbers[0] + i], [(i * len(counts) + j) * k.lanes for j in range(len(counts))]
            totals = [k.bitcast(spilled.load(start), acc[0]) for start in starts]
            self.store(k_block, [(row, *at_columns) for at_columns in columns], totals)

    def prefetch_row(self, number: Offset) -> None:
        """Prefetches one group's part of a row of A. Such parts are too short and far apart for the processor to."""
        for lane in range(0, min(self.shape.run_length, _MOST_PREFETCHED), PANEL):
            self.a.prefetch(self.shape.row_start(self.group, number) + lane)

    def amx_tile(
        self, unit: amx.Amx[R, Sums], column: Offset, counts: list[int], upcoming: Offset, tile: Offset
    ) -> None:
        """Computes one tile over all of K. The last overlaps the one before it, which keeps its rows evenly spaced."""
        k, shape, last = self.k, self.shape, self.rows.count - 1
        first = k.max(0, k.min(tile * amx.ROWS, self.rows.count - amx.ROWS))
        unit.start([shape.row_start(self.group, self.rows[k.min(first + n, last)]) for n in range(amx.ROWS)])
        steps = _largest_divisor(shape.run_length // amx.SIDE, amx.MAX_STEPS // amx.SIDE) * amx.SIDE
        panels = [j * shape.K * PANEL for j in range(len(counts))]
        with k.loop(0, shape.K, steps) as p:

            def prefetch(step: Offset) -> None:
                """Fetches a quarter of the next column tile's weights, so that four row tiles fetch them all."""
                for panel, line in itertools.product(panels, range(0, amx.SIDE, 4)):
                    self.b.prefetch(upcoming + (p + step + line + tile % 4) * PANEL + panel)

            run, within = unravel(p, (shape.runs, shape.run_length))
            weights = [self.weights_at(0, column) + p * PANEL + panel for panel in panels]
            unit.accumulate(shape.run_start(run) + within, weights, steps, prefetch)
        sums = unit.finish()
        with k.loop(tile * amx.ROWS, k.min((tile + 1) * amx.ROWS, self.rows.count)) as number:
            row, start = self.rows[number], self.group * shape.N + column
            places = [(row, start + j * k.lanes, count) for j, count in enumerate(counts)]
            self.store(None, places, [sums(number - first, j) for j in range(len(counts))])

    def sums(self, k_block: Offset | None, rows: Sequence[Offset], vectors: Vectors, prefetch: Prefetch) -> list[Any]:
        """Returns the sums of each of the rows with each of the vectors, over one K block, or with None over all."""
        k, shape, acc = self.k, self.shape, [self.microkernel.zero()] * (len(rows) * len(vectors))
        chunks = self.block_chunks * (self.k_blocks if k_block is None else 1)
        row_starts = [shape.row_start(self.group, row) for row in rows]
        weights = [self.weights_at(k_block or 0, *vector) for vector in vectors]
        chunks_per_run, serial = shape.run_length // self.chunk, self.max_serial_k

        with summing_loop(k, 0, chunks, 1, acc, max(1, serial // self.chunk)) as chunk:
            run, part_of_run = unravel((k_block or 0) * chunks + chunk, (shape.runs, chunks_per_run))
            start = shape.run_start(run) + part_of_run * self.chunk

            def steps(first: Offset, count: int) -> None:
                prefetch(p := chunk * self.chunk + first, count)
                for step in range(count):
                    add_outer_product(
                        acc,
                        [partial(self.a.broadcast, at + start + first + step) for at in row_starts],
                        [self.b.load(at + p * PANEL + step * PANEL) for at in weights],
                        self.microkernel.multiply_add,
                    )

            sweep(k, self.chunk, _UNROLL, steps, acc, ceil_div(serial, _UNROLL))
        return [*map(self.microkernel.finish, acc)]


class _FloatGemm(Gemm[Any, Vector]):
    """Keeps the sums over earlier K blocks in the result's own memory."""

    results: Results

    def __init__(self, microkernel: FloatMicrokernel[Any], shape: GemmShape, op: Linear | Convolution) -> None:
        skips_padding, has_few_rows = (op.skips_padding, op.has_few_rows) if isinstance(op, Linear) else (False, False)
        super().__init__(microkernel, shape, op.epilogue, skips_padding=skips_padding, has_few_rows=has_few_rows)
        self.results = Results(self.k, op)
        # Operands in bfloat16 are far less accurate than any sum of them.
        self.max_serial_k = _MAX_SERIAL_K if microkernel.depth == 1 else shape.K

    def store(self, k_block: Offset | None, places: list[Place], acc: list[Vector]) -> None:
        k, results = self.k, self.results

        def with_earlier() -> list[Vector]:
            return [*map(add, [results.load_partial(*place) for place in places], acc)]

        totals = k.branch(k_block is not None and k.less(0, k_block), with_earlier, lambda: acc)

        def store(through: Callable[[Offset, Offset, Vector, int], None]) -> None:
            for (row, column, count), total in zip(places, totals, strict=True):
                through(row, column, total, count)

        is_partial = k_block is not None and k.less(k_block, self.k_blocks - 1)
        k.branch(is_partial, partial(store, results.store_partial), partial(store, results.finish))
