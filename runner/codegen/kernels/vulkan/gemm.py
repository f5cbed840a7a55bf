"""Generates the GEMM behind linear layers and convolutions.

A thread keeps accumulators for mr rows and four columns in registers, and neighbouring threads read neighbouring
weights. Where that leaves too few threads to hide the memory's latency, several threads split each tile's K.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from runner.codegen.kernels.emitter import ELEMENTS
from runner.codegen.kernels.integers import IntVector
from runner.codegen.kernels.results import Results
from runner.codegen.kernels.summation import summing_loop
from runner.codegen.kernels.values import Condition, Offset, Vector, ceil_div, unravel
from runner.codegen.kernels.vulkan.shader import LANES, THREADS, Shader
from runner.codegen.kernels.vulkan.window import pixel_under
from runner.core.schedules import Knobs, Setting
from runner.graph.ops.blocks import DequantizingLinear
from runner.graph.ops.convolution import Convolution
from runner.graph.ops.hadamard import BLOCK
from runner.graph.ops.linear import Linear
from runner.graph.ops.panels import PANEL, panel_count
from runner.graph.sizes import Size, least

_BUSY_THREADS = 50_000
_ASSUMED_M = 128
_MIN_K_SLICE = 32
_K_SPLITS = (2, 4, 8, 16, 32)
_STEPS_IN_FLIGHT = 2
# An accumulator takes at most this many terms. A longer sum is taken in blocks.
_MAX_SERIAL_K = 768

Locate = Callable[[Offset, Offset], tuple[Offset, Condition | bool]]
"""Maps a row and a tap to the position of their run in the input, and to whether that is inside the image."""
LoadWeights = Callable[[Offset, Offset, Offset, int], list[Vector]]
"""Loads the weights of a group's four columns for some steps along K, given the first step and their number."""


@dataclass(frozen=True)
class ShaderGemm:
    """Describes each group's GEMM of [M, K] by [K, N], where K is taps * run. A run is contiguous in the input."""

    groups: int
    M: Size
    N: int
    taps: int
    run: int
    positions: Size
    locate: Locate


@dataclass(frozen=True)
class ShaderSchedule:
    """Lays out a workgroup's threads as [split_k, down, across]. Each thread computes `mr` rows."""

    mr: int
    split_k: int
    down: int
    across: int


def linear(k: Shader, op: Linear | DequantizingLinear) -> None:
    _multiply(k, op, ShaderGemm(1, op.M, op.N, 1, op.K, op.M, lambda row, tap: (row, True)))


def convolution(k: Shader, op: Convolution) -> None:
    window, groups = op.window, op.groups
    N, run, locate = op.filters // groups, op.channels // groups, partial(pixel_under, k, window)
    _multiply(k, op, ShaderGemm(groups, window.pixels, N, window.taps, run, window.input_pixels, locate))


def choose_schedule(shape: ShaderGemm, knobs: Knobs) -> ShaderSchedule:
    M = shape.M if isinstance(shape.M, int) else max(least(shape.M), _ASSUMED_M)
    vectors = ceil_div(shape.N, LANES)
    mr = 8 if shape.groups * M * vectors >= 8 * _BUSY_THREADS else max(1, min(4, M))
    tiles, K = shape.groups * ceil_div(M, mr) * vectors, shape.taps * shape.run
    splits = [1, *(n for n in _K_SPLITS if shape.run % (n * LANES) == 0 and n * _MIN_K_SLICE <= K)]
    split_k = knobs("sharers", next((n for n in splits if tiles * n >= _BUSY_THREADS), splits[-1]), splits)
    mr = knobs("tile_rows", mr, (n for n in (1, 2, 4, 8, 16) if n <= M))
    across = min(knobs("across", 16, (4, 8, 32)), THREADS // split_k, 1 << (vectors - 1).bit_length())

    def cost(settings: Mapping[str, Setting]) -> float:
        """Estimates the time as the loads for each multiply-add, divided by how busy the device is."""
        height = int(settings["tile_rows"])
        threads = shape.groups * ceil_div(M, height) * vectors * int(settings["sharers"])
        return (1 + 2 / height) / math.sqrt(min(1, threads / _BUSY_THREADS))

    knobs.cost = cost
    return ShaderSchedule(mr, split_k, THREADS // split_k // across, across)


def _multiply(k: Shader, op: Linear | DequantizingLinear | Convolution, shape: ShaderGemm) -> None:
    schedule, channels = choose_schedule(shape, k.knobs), shape.groups * shape.run
    x, vectors = k.bind(shape.positions * channels), ceil_div(shape.N, LANES)
    weights = _bind_codes(k, op) if isinstance(op, DequantizingLinear) else _bind_floats(k, op, shape)
    results = Results(k, op)

    grid = (shape.groups, ceil_div(shape.M, schedule.down * schedule.mr), ceil_div(vectors, schedule.across))
    (group, block_down, block_across), thread = k.workgroups(*grid)
    k_slice, down, across = unravel(thread, (schedule.split_k, schedule.down, schedule.across))
    first_row, vector = (block_down * schedule.down + down) * schedule.mr, block_across * schedule.across + across
    # A thread beyond an edge reads the last row or column, and stores nothing.
    rows = [k.min(first_row + i, shape.M - 1) for i in range(schedule.mr)]
    column = k.min(vector, vectors - 1) * LANES

    step = LANES if k.is_aligned and shape.run % LANES == 0 else 1
    stride = schedule.split_k * step
    unroll = _STEPS_IN_FLIGHT if shape.run % (stride * _STEPS_IN_FLIGHT) == 0 else 1
    acc = [k.vector(0.0)] * schedule.mr
    with summing_loop(k, 0, shape.taps, 1, acc, max(1, _MAX_SERIAL_K * schedule.split_k // shape.run)) as tap:
        places = [shape.locate(row, tap) for row in rows]
        starts = [(position * channels + group * shape.run, is_inside) for position, is_inside in places]
        with summing_loop(k, 0, shape.run, stride * unroll, acc, _MAX_SERIAL_K // (step * unroll)) as base:
            for at in (base + k_slice * step + n * stride for n in range(unroll)):
                b = weights(group, column, tap * shape.run + at, step)
                for i, (start, is_inside) in enumerate(starts):
                    a = k.choose(is_inside, x.load(start + at) if step > 1 else x.broadcast(start + at), 0.0)
                    for n in range(step):
                        acc[i] = k.fma(k.splat(k.lane(a, n)), b[n], acc[i])

    total_of = _reduce_split_k(k, schedule, thread, acc)
    count, is_mine = k.lanes_from(column, shape.N), k.both(k.less(vector, vectors), k.less(k_slice, 1))

    def finish(i: int, at: Offset) -> None:
        results.finish(rows[i], at, total_of(i), count)

    for i in range(schedule.mr):
        at = group * shape.N + column
        k.branch(k.both(is_mine, k.less(first_row + i, shape.M)), partial(finish, i, at))


def _bind_floats(k: Shader, op: Linear | Convolution, shape: ShaderGemm) -> LoadWeights:
    panel_size = shape.taps * shape.run * PANEL
    weights = k.bind(shape.groups * panel_count(shape.N) * panel_size, ELEMENTS[op.packing.storage])

    def load(group: Offset, column: Offset, first: Offset, count: int) -> list[Vector]:
        panel = (group * panel_count(shape.N) + column // PANEL) * panel_size + column % PANEL
        return [weights.load(panel + (first + n) * PANEL) for n in range(count)]

    return load


def _bind_codes(k: Shader, op: DequantizingLinear) -> LoadWeights:
    """Binds 8-bit codes and their scales. A word holds the codes of four steps, as many as are ever loaded together."""
    columns = panel_count(op.N) * PANEL
    words, scales = k.bind(columns * op.K // 4, "i32"), k.bind(columns * op.blocks, "bf16")

    def load(group: Offset, column: Offset, first: Offset, count: int) -> list[Vector]:
        panel, lane = column // PANEL, column % PANEL
        codes = IntVector(k, words.stored((panel * (op.K // 4) + first // 4) * PANEL + lane))
        scale = scales.load((panel * op.blocks + first // BLOCK) * PANEL + lane)
        values = [codes.byte(n, is_signed=True).to_float() * scale for n in range(4)]
        if count == 1:
            for n in range(1, 4):
                values[0] = k.choose(k.less(first % 4, n), values[0], values[n])
        return values[:count]

    return load


def _reduce_split_k(k: Shader, schedule: ShaderSchedule, thread: Offset, acc: list[Vector]) -> Callable[[int], Vector]:
    """Returns a function that adds up a row's split-K partial sums. Only a tile's first thread calls it."""
    if schedule.split_k == 1:
        return lambda i: acc[i]
    shared = k.shared(THREADS * len(acc))
    for i, total in enumerate(acc):
        shared[i * THREADS + thread] = total
    k.barrier()

    def total_of(i: int) -> Vector:
        others = (shared[i * THREADS + thread + n * (THREADS // schedule.split_k)] for n in range(1, schedule.split_k))
        return sum(others, acc[i])

    return total_of
