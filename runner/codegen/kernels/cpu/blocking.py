"""Chooses the block sizes of a GEMM for the registers and the caches, under BLIS's names for them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from runner.codegen.kernels.cpu.microkernels import amx
from runner.codegen.kernels.cpu.tiles import tiles_of
from runner.codegen.kernels.values import Offset, ceil_div, unravel
from runner.core import schedules
from runner.core.schedules import Knobs, Setting
from runner.core.targets.cpu import VectorUnit
from runner.graph.ops.panels import PANEL
from runner.graph.ops.window import Window
from runner.graph.sizes import Size, formulas_in, least

# Rows this many floats apart all fall in one set of the L1 cache, so a tall tile of them evicts itself.
_L1_PERIOD = 1024
_ROWS_IN_A_SET = 6
_DEFAULT_KC = 768
# An mc by kc block of A should fit a 512 KiB L2 cache, beside the weights that stream through it.
_A_BLOCK_FLOATS = 100_000
_RESULTS_IN_CACHE = 500_000
_WEIGHTS_IN_CACHE = 2**17
_SHORT_M_BLOCK_TILES = 8
_PREFETCH_DISTANCE = 8
# Where M is dynamic, the schedule is chosen for this size.
_ASSUMED_M = 128


@dataclass(frozen=True)
class GemmShape:
    """Describes, for each group, a GEMM of the input A, which is [M, K], and the weights B, which are [K, N].

    K is counted in lanes. A row of A lies in memory as `runs` stretches of `run_length` adjacent lanes. A linear layer
    has one run. A convolution has one for each row of its window, or for each tap.
    """

    groups: int
    M: Size
    N: int
    runs: int
    run_length: int
    input_size: Size
    row_stride: int
    """Neighbouring rows of A usually begin this many elements apart."""
    row_start: Callable[[Offset, Offset], Offset]
    run_start: Callable[[Offset], Offset]
    widens_weights: bool = False
    """If true, the weights are stored in 16 bits and multiplied in 32."""
    holds_sums: bool = False
    """If true, the result is float32, so that the sums over a K block can wait in its memory for the next block."""
    has_many_rows: bool = False
    """If true, M is a number of pixels, which is usually large."""
    row_length: int = 0
    """If a row of A is longer than K, as where it has scales or wider codes than the weights, this is its length."""

    @property
    def K(self) -> int:
        return self.runs * self.run_length

    @classmethod
    def of_convolution(cls, window: Window, channels: int, filters: int, groups: int = 1, gap: int = 0) -> GemmShape:
        """Returns the implicit GEMM of a convolution over channels-last images, each followed by `gap` elements."""
        (height, width), (taps_down, taps_across) = window.image, window.size
        image_size, group_channels = height * width * channels + gap, channels // groups
        taps_per_run = taps_across if groups == 1 and window.dilation[1] == 1 else 1

        def row_start(group: Offset, pixel: Offset) -> Offset:
            is_contiguous = (window.result, window.stride) == (window.image, (1, 1))
            if is_contiguous and (not gap or window.batch == 1):
                return pixel * channels + group * group_channels
            image, y, x = unravel(pixel, (window.batch, *window.result))
            corner = y * window.stride[0] * width + x * window.stride[1]
            return image * image_size + corner * channels + group * group_channels

        def run_start(run: Offset) -> Offset:
            y, x = unravel(run, (taps_down, taps_across // taps_per_run))
            return (y * window.dilation[0] * width + x * window.dilation[1]) * channels

        return cls(
            groups=groups,
            M=window.pixels,
            N=filters // groups,
            runs=window.taps // taps_per_run,
            run_length=taps_per_run * group_channels,
            input_size=window.batch * image_size,
            row_stride=channels + gap if window.image == (1, 1) else window.stride[1] * channels,
            row_start=row_start,
            run_start=run_start,
            has_many_rows=bool(formulas_in(window.result)) or least(window.pixels) >= _ASSUMED_M,
        )


@dataclass(frozen=True)
class GemmSchedule:
    mr: int
    nr_vectors: int
    """The register tile has mr rows, and is this many vectors wide."""
    kc: int
    mc_tiles: int
    """An M block has this many row tiles. They share the work of prefetching."""
    prefetches_results: bool
    prefetch_distance: int
    """A tile prefetches its weights into L1 this many steps along K ahead. With 0, it does not."""


def choose_schedule(shape: GemmShape, unit: VectorUnit, knobs: Knobs) -> GemmSchedule:
    """Returns the block sizes. They do not depend on the number of threads, so one artifact serves any number."""
    M = shape.M if isinstance(shape.M, int) else max(least(shape.M), _ASSUMED_M)
    default = _default_tile(shape, M, unit)
    tiles = [*(tile for tile in tiles_of(unit) if tile[1] * unit.lanes % PANEL == 0), default]
    distinct = {_clipped(tile, shape, M, unit): tile for tile in tiles}
    mr, nr_vectors = schedules.tile(knobs, default, distinct.values())

    default_kc = min(shape.K, _DEFAULT_KC) if default[0] < M and shape.holds_sums else shape.K
    kc = knobs("depth_block", default_kc, (min(shape.K, n) for n in (384, 1536, 4096) if shape.holds_sums))
    default_mc = ceil_div(M, ceil_div(M * (shape.row_length or default_kc), _A_BLOCK_FLOATS))
    if shape.groups * shape.N * shape.K <= _WEIGHTS_IN_CACHE:
        # With weights this small, short M blocks let inputs and results pass through memory in order.
        default_mc = min(default_mc, _SHORT_M_BLOCK_TILES * default[0])
    m_blocks = ceil_div(M, knobs("band_rows", default_mc, (min(M, n) for n in (48, 256))))
    may_be_large = shape.groups * M * shape.N > _RESULTS_IN_CACHE or not isinstance(shape.M, int)
    prefetches = knobs("fetches_results", int(may_be_large), (0, 1))
    # Skylake's own prefetcher does not keep up with four lines of weights a step. With two, prefetching is a loss.
    needs_prefetch = default[0] < M and default[1] * unit.lanes >= 4 * PANEL and not shape.widens_weights
    prefetch_distance = knobs("steps_ahead", _PREFETCH_DISTANCE * needs_prefetch, (0, _PREFETCH_DISTANCE))
    knobs.cost, mc_tiles = partial(_cost, shape, M, unit), ceil_div(ceil_div(M, mr), m_blocks)
    return GemmSchedule(mr, nr_vectors, kc, mc_tiles, bool(prefetches), prefetch_distance)


def suits_amx(shape: GemmShape) -> bool:
    """Tells whether K is made of whole tiles, and there may be enough rows to fill one."""
    return shape.run_length % amx.SIDE == 0 and not (isinstance(shape.M, int) and shape.M < amx.SIDE)


def schedule_for_amx(shape: GemmShape, knobs: Knobs) -> GemmSchedule:
    most = max(amx.ROWS, 2 * _A_BLOCK_FLOATS // shape.K)  # Processors with AMX have 2 MiB of L2 cache.
    rows = knobs("band_rows", min(most, 256), (n for n in (64, 128, 512) if n <= most))
    return GemmSchedule(amx.ROWS, amx.VECTORS, shape.K, rows // amx.ROWS, False, 0)


def _default_tile(shape: GemmShape, M: int, unit: VectorUnit) -> tuple[int, int]:
    mr, nr_vectors = unit.tile
    # A lower and wider tile makes fewer loads, but 16-bit weights are then widened for fewer rows.
    is_wide_better = not shape.widens_weights and -shape.N % (2 * nr_vectors * unit.lanes) * 32 < shape.N
    if min(M, mr) > _ROWS_IN_A_SET and (is_wide_better or shape.row_stride % _L1_PERIOD == 0):
        mr, nr_vectors = mr // 2, nr_vectors * 2
    while M * nr_vectors * 2 <= unit.tile[0] * unit.tile[1] and nr_vectors < 8:
        nr_vectors *= 2  # Few rows leave registers free, and a wider tile keeps more accumulators in flight.
    return mr, nr_vectors


def _clipped(tile: tuple[int, int], shape: GemmShape, M: int, unit: VectorUnit) -> tuple[int, int]:
    """Returns the tile's size once M is split evenly among the tiles and its width is limited to N."""
    return ceil_div(M, ceil_div(M, tile[0])), min(tile[1], ceil_div(shape.N, unit.lanes))


def _cost(shape: GemmShape, M: int, unit: VectorUnit, settings: Mapping[str, Setting]) -> float:
    """Estimates the time for each multiply-add, where 1 is the processor's peak rate."""
    mr, nr_vectors = _clipped(schedules.sides(settings["tile"]), shape, M, unit)
    kc, mc = int(settings["depth_block"]), int(settings["band_rows"])
    loads = 0.2 * (mr + nr_vectors) / (mr * nr_vectors) + 0.3 / mr  # Each row tile takes the weights from L2 again.
    starts_and_ends, weight_reloads = 24 / kc, 3 / mc
    evictions = 0.3 * (shape.row_stride % _L1_PERIOD == 0 and mr > _ROWS_IN_A_SET)
    spills = 0.05 * max(0, (mc + 2 * nr_vectors * unit.lanes) * kc / (2 * _A_BLOCK_FLOATS) - 1)
    return 1 + loads + starts_and_ends + weight_reloads + evictions + spills + 0.02 * (settings["rounds"] == 1)
