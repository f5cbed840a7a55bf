"""The matrix product behind linear layers and convolutions.

The loop nest is BLIS's, less the packing: weights are packed at build time, and the rows of the
left side are read where they lie, one broadcast element at a time.

    band:        some row tiles of one group
    depth block: short enough that the band's rows stay in L2
    column tile: its weights come from memory once, prefetched while the tile before it ran
    row tile:    its sums stay in registers

A task is a range of register tiles, counted in that order.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from operator import add

from runner.codegen.kernels.cpu.blocking import GemmSchedule, GemmShape, choose_schedule
from runner.codegen.kernels.cpu.tiles import MultiplyAdd, RowTiles, add_outer_product, lane_counts, portion, sweep
from runner.codegen.kernels.emitter import ELEMENTS, Kernel, Offset, Vector, ceil_div, unravel
from runner.codegen.kernels.results import Results
from runner.codegen.kernels.summation import summing_loop
from runner.core.targets.cpu import VectorUnit
from runner.graph.ops.convolution import Convolution
from runner.graph.ops.linear import Linear
from runner.graph.ops.panels import PANEL, panel_count

_UNROLL = 4
# The most products that go into one running total. A longer sum is taken in blocks.
_SERIAL_DEPTH = 768
_MULTIPLY_ADDS_PER_TASK = 200_000

Store = Callable[[Offset, Offset, Vector, Offset], None]
"""Takes a row, a column, the sums from there on, and how many they are."""


def linear(k: Kernel, op: Linear, unit: VectorUnit) -> None:
    product = GemmShape(
        groups=1,
        rows=op.rows,
        columns=op.columns,
        runs=1,
        run_length=op.depth,
        input_size=op.rows * op.depth,
        row_stride=op.depth,
        row_start=lambda group, row: row * op.depth,
        run_start=lambda run: 0,
        element=ELEMENTS[op.packing.storage],
    )
    _multiply(k, op, product, unit)


def convolution(k: Kernel, op: Convolution, unit: VectorUnit) -> None:
    product = GemmShape.under(op.window, op.channels, op.filters, op.groups, ELEMENTS[op.packing.storage])
    _multiply(k, op, product, unit)


def _largest_divisor(number: int, limit: int) -> int:
    return next(divisor for divisor in range(max(1, min(number, limit)), 0, -1) if number % divisor == 0)


def _multiply(k: Kernel, op: Linear | Convolution, product: GemmShape, unit: VectorUnit) -> None:
    gemm = Gemm(k, product, choose_schedule(product, unit, k.knobs))
    results = Results(k, op)
    gemm.emit(results, results.finish, k.fma)


class Gemm:
    """Binds the input and the weights."""

    def __init__(self, k: Kernel, product: GemmShape, schedule: GemmSchedule) -> None:
        self.k, self.product, self.schedule = k, product, schedule
        self.group_size = panel_count(product.columns) * PANEL * product.depth
        self.x = k.bind(product.input_size)
        self.weights = k.bind(product.groups * self.group_size, product.element)

        self.row_tiles = RowTiles(product.rows, schedule.tile_rows)
        self.width = schedule.tile_vectors * k.lanes
        # A depth block is a whole number of pieces, and a run is too.
        self.piece = _largest_divisor(product.run_length, schedule.depth_block)
        if self.piece * 4 < min(product.run_length, schedule.depth_block):
            self.piece = product.run_length
        pieces = product.depth // self.piece
        self.block_pieces = _largest_divisor(pieces, schedule.depth_block // self.piece)
        self.blocks = pieces // self.block_pieces

        self.column_tiles = ceil_div(product.columns, self.width)

    def emit(self, results: Results, finish: Store, multiply_add: MultiplyAdd, *, is_exact: bool = False) -> None:
        """Exact sums, as of integers, run on through all the depth blocks. Floats start each from zero."""
        self.results, self.finish, self.multiply_add, self.is_exact = results, finish, multiply_add, is_exact
        k, product, band = self.k, self.product, self.schedule.band
        down, across = ceil_div(product.rows, self.schedule.tile_rows), self.column_tiles
        work = product.groups * product.rows * product.columns * product.depth
        first, stop = portion(k, product.groups * down * across, work // _MULTIPLY_ADDS_PER_TASK)
        bands = ceil_div(down, band)

        def band_of(tile: Offset) -> Offset:
            group, within = unravel(tile, (product.groups, down * across))
            return group * bands + (within // (band * across) if bands != 1 else 0)

        with k.loop(band_of(first), band_of(k.max(stop, 1) - 1) + 1) as number:
            self.group, own = unravel(number, (product.groups, bands))
            self.top = own * band
            height, start = k.min(band, down - self.top), (self.group * down + self.top) * across
            self.band(k.max(first - start, 0), k.min(stop - start, height * across), height)

    def band(self, first: Offset, stop: Offset, height: Offset) -> None:
        """Some of a band's tiles, which are counted down each column."""
        k = self.k
        whole_tiles, edge = divmod(self.product.columns, self.width)
        left, right = first // height, ceil_div(stop, height)
        with k.loop(0, self.blocks) as block, k.loop(left, right) as tile:
            # What comes next: the task's next tile, its next block, or the next task's first of both.
            after = k.pick(k.less(block, self.blocks - 1), left, stop // height) if self.blocks > 1 else right
            is_last = k.less(right, tile + 2)
            next_block = k.pick(is_last, (block + 1) % self.blocks, block)
            upcoming = self.weights_at(next_block, k.pick(is_last, after, tile + 1) * self.width)
            rows = self.top + k.max(first - tile * height, 0), self.top + k.min(stop - tile * height, height)

            def column_tile(columns: int) -> None:
                body = partial(self.tile, block, tile * self.width, lane_counts(columns, k.lanes), upcoming)
                self.row_tiles.each(k, *rows, body)

            is_whole = k.less(tile, whole_tiles) if edge and whole_tiles else not edge
            k.branch(is_whole, partial(column_tile, self.width), partial(column_tile, edge))

    def weights_at(self, block: Offset, column: Offset) -> Offset:
        depth = block * (self.block_pieces * self.piece)
        within_panel = column % PANEL if self.width < PANEL else 0
        return self.group * self.group_size + (column // PANEL * self.product.depth + depth) * PANEL + within_panel

    def tile(
        self, block: Offset, column: Offset, counts: list[int], upcoming: Offset, tile: Offset, row: Offset, height: int
    ) -> None:
        """One register tile's share of one depth block."""
        k, product = self.k, self.product
        first_column = self.group * product.columns + column
        places = [(row + i, first_column + j * k.lanes, count) for i in range(height) for j, count in enumerate(counts)]

        def parked() -> list[Vector]:
            return [self.results.resume(*place) for place in places]

        zeros = [k.vector(0.0) for _ in places]
        sums = k.branch(self.is_exact and k.less(0, block), parked, lambda: zeros)

        for at_row, at_column, _ in places[:: max(1, PANEL // k.lanes)] if self.schedule.fetches_results else ():
            self.results.prefetch(at_row, at_column)
        rows = [product.row_start(self.group, row + i) for i in range(height)]
        vectors = [j * k.lanes // PANEL * product.depth * PANEL + j * k.lanes % PANEL for j in range(len(counts))]
        panels = vectors[:: max(1, PANEL // k.lanes)]
        # Each row tile fetches its share of the weights that come next, so memory is never waited for.
        sharers = self.schedule.band
        pace = ceil_div(PANEL, sharers)
        ahead = upcoming + (tile - self.top) * (self.block_pieces * self.piece * pace)
        weights, lead = self.weights_at(block, column), self.schedule.steps_ahead

        serial = product.depth if self.is_exact else _SERIAL_DEPTH
        with summing_loop(k, 0, self.block_pieces, 1, sums, max(1, serial // self.piece)) as piece:
            run, part_of_run = unravel(
                block * self.block_pieces + piece, (product.runs, product.run_length // self.piece)
            )
            start = product.run_start(run) + part_of_run * self.piece

            def steps(first: Offset, count: int) -> None:
                depth = piece * self.piece + first
                if sharers > 1:
                    for panel in panels:
                        for line in range(0, count * pace, PANEL):
                            self.weights.prefetch(ahead + depth * pace + (panel + line))
                for step in range(count):
                    for panel in panels if lead else ():
                        self.weights.prefetch(weights + depth * PANEL + ((step + lead) * PANEL + panel), is_near=True)
                    add_outer_product(
                        sums,
                        [partial(self.x.broadcast, at + start + first + step) for at in rows],
                        [self.weights.load(weights + depth * PANEL + (step * PANEL + at)) for at in vectors],
                        self.multiply_add,
                    )

            sweep(k, self.piece, _UNROLL, steps, sums, ceil_div(serial, _UNROLL))

        sums = k.branch(not self.is_exact and k.less(0, block), lambda: [*map(add, parked(), sums)], lambda: sums)

        def store(through: Store) -> None:
            for (at_row, at_column, count), total in zip(places, sums, strict=True):
                through(at_row, at_column, total, count)

        k.branch(k.less(block, self.blocks - 1), partial(store, self.results.park), partial(store, self.finish))
