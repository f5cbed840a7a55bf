"""How a matrix product is cut for the registers and the caches."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from runner.codegen.kernels.cpu.tiles import tiles_of
from runner.codegen.kernels.emitter import Offset, ceil_div, unravel
from runner.core import schedules
from runner.core.schedules import Knobs, Setting
from runner.core.targets.cpu import VectorUnit
from runner.graph.ops.panels import PANEL
from runner.graph.ops.window import Window
from runner.graph.sizes import Size, least

# Rows this many floats apart all fall in one set of the L1 cache, and a tall tile of them evicts itself.
_L1_PERIOD = 1024
_ROWS_IN_A_SET = 6
_DEPTH_BLOCK = 768
# A band's rows of one depth block should fit a 512 KiB L2 cache, beside the weights that stream through it.
_ROW_BLOCK_FLOATS = 100_000
_RESULTS_IN_CACHE = 500_000
_WEIGHTS_IN_CACHE = 2**17
_LOW_BAND = 8
_STEPS_AHEAD = 8
# What a schedule is chosen for when the number of rows is dynamic.
_USUAL_ROWS = 128


@dataclass(frozen=True)
class GemmShape:
    """For each group, [rows, depth] times [depth, columns].

    A row's depth lies in memory as `runs` stretches of `run_length` adjacent elements. A linear
    layer has one; a convolution has one for each row of its window, or for each tap.
    """

    groups: int
    rows: Size
    columns: int
    runs: int
    run_length: int
    input_size: Size
    row_stride: int
    """How far apart neighbouring rows usually begin."""
    row_start: Callable[[Offset, Offset], Offset]
    run_start: Callable[[Offset], Offset]
    element: str = "f32"
    """Of the weights."""
    image_stride: Size = 0
    """How far apart a convolution's images begin."""

    @property
    def depth(self) -> int:
        return self.runs * self.run_length

    @classmethod
    def under(
        cls, window: Window, channels: int, filters: int, groups: int = 1, element: str = "f32", gap: int = 0
    ) -> GemmShape:
        """A convolution's, of channels-last images that each have `gap` more elements after them."""
        (height, width), (taps_down, taps_across) = window.image, window.size
        image_size, group_channels = height * width * channels + gap, channels // groups
        taps_per_run = taps_across if groups == 1 and window.dilation[1] == 1 else 1

        def row_start(group: Offset, pixel: Offset) -> Offset:
            if (window.result, window.stride, gap) == (window.image, (1, 1), 0):
                return pixel * channels + group * group_channels
            image, y, x = unravel(pixel, (window.batch, *window.result))
            corner = y * window.stride[0] * width + x * window.stride[1]
            return image * image_size + corner * channels + group * group_channels

        def run_start(run: Offset) -> Offset:
            y, x = unravel(run, (taps_down, taps_across // taps_per_run))
            return (y * window.dilation[0] * width + x * window.dilation[1]) * channels

        return cls(
            groups=groups,
            rows=window.pixels,
            columns=filters // groups,
            runs=window.taps // taps_per_run,
            run_length=taps_per_run * group_channels,
            input_size=window.batch * image_size,
            row_stride=channels + gap if window.image == (1, 1) else window.stride[1] * channels,
            row_start=row_start,
            run_start=run_start,
            element=element,
            image_stride=image_size,
        )


@dataclass(frozen=True)
class GemmSchedule:
    tile_rows: int
    tile_vectors: int
    depth_block: int
    band: int
    """The row tiles in each. They share the work of prefetching."""
    fetches_results: bool
    """Whether a tile asks for its results' lines as it starts."""
    steps_ahead: int
    """How far ahead of its multiply-adds a tile asks L1 for its weights, if at all."""


def choose_schedule(product: GemmShape, unit: VectorUnit, knobs: Knobs) -> GemmSchedule:
    """The same for any number of threads, so that one artifact serves them all."""
    rows = product.rows if isinstance(product.rows, int) else max(least(product.rows), _USUAL_ROWS)
    default = _usual_tile(product, rows, unit)
    tiles = [*(tile for tile in tiles_of(unit) if tile[1] * unit.lanes % PANEL == 0), default]
    distinct = {_as_cut(tile, product, rows, unit): tile for tile in tiles}
    tile_rows, tile_vectors = schedules.tile(knobs, default, distinct.values())

    deep = product.depth if rows <= default[0] else min(product.depth, _DEPTH_BLOCK)
    depth_block = knobs("depth_block", deep, (min(product.depth, n) for n in (384, 1536, 4096)))
    high = ceil_div(rows, ceil_div(rows * deep, _ROW_BLOCK_FLOATS))
    if product.groups * product.columns * product.depth <= _WEIGHTS_IN_CACHE:
        high = min(high, _LOW_BAND * default[0])  # Then inputs and results pass through memory in order.
    bands = ceil_div(rows, knobs("band_rows", high, (min(rows, n) for n in (48, 256))))
    fetches = knobs("fetches_results", int(product.groups * rows * product.columns > _RESULTS_IN_CACHE), (0, 1))
    # Skylake's own prefetcher does not keep up with four lines of weights a step. With two, asking costs more.
    is_hungry = rows > default[0] and default[1] * unit.lanes >= 4 * PANEL and product.element == "f32"
    steps_ahead = knobs("steps_ahead", _STEPS_AHEAD * is_hungry, (0, _STEPS_AHEAD))
    knobs.cost, band = partial(_cost, product, rows, unit), ceil_div(ceil_div(rows, tile_rows), bands)
    return GemmSchedule(tile_rows, tile_vectors, depth_block, band, bool(fetches), steps_ahead)


def _usual_tile(product: GemmShape, rows: int, unit: VectorUnit) -> tuple[int, int]:
    down, across = unit.tile
    # A lower and wider tile makes fewer loads, but 16-bit weights are then widened for fewer rows.
    is_wide_better = product.element == "f32" and -product.columns % (2 * across * unit.lanes) * 32 < product.columns
    if min(rows, down) > _ROWS_IN_A_SET and (is_wide_better or product.row_stride % _L1_PERIOD == 0):
        down, across = down // 2, across * 2
    while rows * across * 2 <= unit.tile[0] * unit.tile[1] and across < 8:
        across *= 2  # Few rows leave registers free, and a wider tile keeps more sums in flight.
    return down, across


def _as_cut(tile: tuple[int, int], product: GemmShape, rows: int, unit: VectorUnit) -> tuple[int, int]:
    """What the product's edges leave of it."""
    return ceil_div(rows, ceil_div(rows, tile[0])), min(tile[1], ceil_div(product.columns, unit.lanes))


def _cost(product: GemmShape, rows: int, unit: VectorUnit, settings: Mapping[str, Setting]) -> float:
    """The time for each multiply-add, where 1 is the peak."""
    down, across = _as_cut(schedules.sides(settings["tile"]), product, rows, unit)
    depth, band = int(settings["depth_block"]), int(settings["band_rows"])
    loads = 0.2 * (down + across) / (down * across) + 0.3 / down  # Each row tile takes the weights from L2 again.
    starts_and_ends, weights_again = 24 / depth, 3 / band
    evictions = 0.3 * (product.row_stride % _L1_PERIOD == 0 and down > _ROWS_IN_A_SET)
    spills = 0.05 * max(0, (band + 2 * across * unit.lanes) * depth / (2 * _ROW_BLOCK_FLOATS) - 1)
    return 1 + loads + starts_and_ends + weights_again + evictions + spills + 0.02 * (settings["rounds"] == 1)
