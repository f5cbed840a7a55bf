"""The matrix product behind linear layers and convolutions.

A thread keeps the sums of a few rows and four columns in registers, and neighbouring threads read neighbouring
weights. Where that leaves too few threads to hide the memory's latency, several share each tile's depth.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from runner.codegen.kernels.emitter import ELEMENTS, Condition, Offset, Vector, ceil_div, unravel
from runner.codegen.kernels.results import Results
from runner.codegen.kernels.summation import summing_loop
from runner.codegen.kernels.vulkan.shader import LANES, THREADS, Shader
from runner.codegen.kernels.vulkan.window import pixel_under
from runner.core.schedules import Knobs, Setting
from runner.graph.ops.convolution import Convolution
from runner.graph.ops.linear import Linear
from runner.graph.ops.panels import PANEL, panel_count
from runner.graph.sizes import Size, least

_BUSY_THREADS = 50_000
_USUAL_ROWS = 128
_SHORTEST_SHARE = 32
_SHARERS = (2, 4, 8, 16, 32)
_STEPS_IN_FLIGHT = 2
# The most products that go into one running total. A longer sum is taken in blocks.
_SERIAL_DEPTH = 768

Locate = Callable[[Offset, Offset], tuple[Offset, Condition | bool]]
"""From a row and a tap to the position of their run in the input, and whether that is inside the image."""


@dataclass(frozen=True)
class ShaderGemm:
    """For each group, [rows, taps * run] times [taps * run, columns]. A run's elements are adjacent in the input."""

    groups: int
    rows: Size
    columns: int
    taps: int
    run: int
    positions: Size
    locate: Locate


@dataclass(frozen=True)
class ShaderSchedule:
    """A workgroup's threads are [sharers, down, across]."""

    tile_rows: int
    sharers: int
    down: int
    across: int


def linear(k: Shader, op: Linear) -> None:
    _multiply(k, op, ShaderGemm(1, op.rows, op.columns, 1, op.depth, op.rows, lambda row, tap: (row, True)))


def convolution(k: Shader, op: Convolution) -> None:
    window, groups = op.window, op.groups
    positions, locate = window.batch * window.image[0] * window.image[1], partial(pixel_under, k, window)
    product = ShaderGemm(
        groups, window.pixels, op.filters // groups, window.taps, op.channels // groups, positions, locate
    )
    _multiply(k, op, product)


def choose_schedule(product: ShaderGemm, knobs: Knobs) -> ShaderSchedule:
    rows = product.rows if isinstance(product.rows, int) else max(least(product.rows), _USUAL_ROWS)
    vectors = ceil_div(product.columns, LANES)
    tile_rows = 8 if product.groups * rows * vectors >= 8 * _BUSY_THREADS else max(1, min(4, rows))
    tiles, depth = product.groups * ceil_div(rows, tile_rows) * vectors, product.taps * product.run
    shares = [1, *(n for n in _SHARERS if product.run % (n * LANES) == 0 and depth >= n * _SHORTEST_SHARE)]
    sharers = knobs("sharers", next((n for n in shares if tiles * n >= _BUSY_THREADS), shares[-1]), shares)
    tile_rows = knobs("tile_rows", tile_rows, (n for n in (1, 2, 4, 8, 16) if n <= rows))
    across = min(knobs("across", 16, (4, 8, 32)), THREADS // sharers, 1 << (vectors - 1).bit_length())

    def cost(settings: Mapping[str, Setting]) -> float:
        """Loads for each multiply-add, over the share of the device that is busy."""
        height = int(settings["tile_rows"])
        threads = product.groups * ceil_div(rows, height) * vectors * int(settings["sharers"])
        return (1 + 2 / height) / math.sqrt(min(1, threads / _BUSY_THREADS))

    knobs.cost = cost
    return ShaderSchedule(tile_rows, sharers, THREADS // sharers // across, across)


def _multiply(k: Shader, op: Linear | Convolution, product: ShaderGemm) -> None:
    plan, depth, channels = choose_schedule(product, k.knobs), product.taps * product.run, product.groups * product.run
    group_size, vectors = panel_count(product.columns) * PANEL * depth, ceil_div(product.columns, LANES)
    x, weights = k.bind(product.positions * channels), k.bind(product.groups * group_size, ELEMENTS[op.packing.storage])
    results = Results(k, op)

    grid = (product.groups, ceil_div(product.rows, plan.down * plan.tile_rows), ceil_div(vectors, plan.across))
    (group, block_down, block_across), thread = k.workgroups(*grid)
    sharer, down, across = unravel(thread, (plan.sharers, plan.down, plan.across))
    first_row, vector = (block_down * plan.down + down) * plan.tile_rows, block_across * plan.across + across
    # A thread beyond an edge reads the last row or column, and stores nothing.
    rows = [k.min(first_row + i, product.rows - 1) for i in range(plan.tile_rows)]
    column = k.min(vector, vectors - 1) * LANES
    panel = group * group_size + column // PANEL * (depth * PANEL) + column % PANEL

    step = LANES if k.is_aligned and product.run % LANES == 0 else 1
    stride = plan.sharers * step
    unroll = _STEPS_IN_FLIGHT if product.run % (stride * _STEPS_IN_FLIGHT) == 0 else 1
    sums = [k.vector(0.0)] * plan.tile_rows
    with summing_loop(k, 0, product.taps, 1, sums, max(1, _SERIAL_DEPTH * plan.sharers // product.run)) as tap:
        places = [product.locate(row, tap) for row in rows]
        starts = [(position * channels + group * product.run, is_inside) for position, is_inside in places]
        with summing_loop(k, 0, product.run, stride * unroll, sums, _SERIAL_DEPTH // (step * unroll)) as base:
            for at in (base + sharer * step + n * stride for n in range(unroll)):
                right = [weights.load(panel + (tap * product.run + at + n) * PANEL) for n in range(step)]
                for i, (start, is_inside) in enumerate(starts):
                    left = k.choose(is_inside, x.load(start + at) if step > 1 else x.broadcast(start + at), 0.0)
                    for n in range(step):
                        sums[i] = k.fma(k.splat(k.lane(left, n)), right[n], sums[i])

    totals = _across_sharers(k, plan, thread, sums)
    count, is_mine = k.lanes_from(column, product.columns), k.both(k.less(vector, vectors), k.less(sharer, 1))
    for i, total in enumerate(totals):
        finish = partial(_finish, results, rows[i], group * product.columns + column, total, count)
        k.branch(k.both(is_mine, k.less(first_row + i, product.rows)), finish)


def _across_sharers(k: Shader, plan: ShaderSchedule, thread: Offset, sums: list[Vector]) -> list[Callable[[], Vector]]:
    """For the first of a tile's sharers to call."""
    if plan.sharers == 1:
        return [partial(k.vector, total) for total in sums]
    board = k.shared(THREADS * len(sums))
    for i, total in enumerate(sums):
        board[i * THREADS + thread] = total
    k.barrier()

    def total_of(i: int) -> Vector:
        return sum(
            (board[i * THREADS + thread + n * (THREADS // plan.sharers)] for n in range(1, plan.sharers)), sums[i]
        )

    return [partial(total_of, i) for i in range(len(sums))]


def _finish(results: Results, row: Offset, column: Offset, total: Callable[[], Vector], count: Offset) -> None:
    results.finish(row, column, total(), count)
