"""Splits loops into register tiles and into parallel tasks, and handles the remainders."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from runner.codegen.kernels.cpu.microkernels.contract import Sums
from runner.codegen.kernels.emitter import WORKERS, Kernel
from runner.codegen.kernels.summation import summing_loop
from runner.codegen.kernels.values import Offset, R, ceil_div
from runner.core.targets.cpu import VectorUnit
from runner.graph.sizes import Size, larger, smaller

# A task should outweigh the cost of claiming it, in a kernel that is bound by memory.
_ELEMENTS_PER_TASK = 8192
# IREE's workers claim tasks one at a time only while there are fewer than eight for each.
_MAX_ROUNDS = 7


def lane_counts(columns: int, lanes: int) -> list[int]:
    """Returns how many lanes each vector uses when `columns` values are held in a row of vectors."""
    return [min(lanes, columns - start) for start in range(0, columns, lanes)]


def tiles_of(unit: VectorUnit) -> list[tuple[int, int]]:
    """Returns the tallest tile of each width that leaves the operands about as many registers as the default does."""
    registers = math.prod(unit.tile) + unit.tile[1] + 2 * (unit.tile[0] > 6)
    return [((registers - vectors) // vectors, vectors) for vectors in (2, 3, 4, 6) if registers >= 3 * vectors]


def share(k: Kernel, items: Size, elements_each: Size, actual: Offset | None = None) -> tuple[Offset, Offset]:
    """Returns this task's range of the items, for a kernel that is bound by memory."""
    return portion(k, items, items * elements_each // _ELEMENTS_PER_TASK, actual)


def portion(k: Kernel, items: Size, max_tasks: Size, actual: Offset | None = None) -> tuple[Offset, Offset]:
    """Divides the items among the dispatch's tasks, and returns this task's range.

    Each worker has one stretch of them, in tasks of a half, a quarter and so on. So a worker mostly streams through
    adjacent memory, and yet one that is held up loses its last tasks to the others, and all end together.
    If the kernel learns only as it runs that there are fewer items, `actual` is their number.
    """
    most = smaller(items, larger(1, max_tasks))
    rounds = k.knobs("rounds", _MAX_ROUNDS, (n for n in (1, 3) if not isinstance(most, int) or most >> n))
    halvings = (f"min(1, ({most}) // ({WORKERS} * {1 << n}))" for n in range(1, rounds))
    k.grid = f"min({WORKERS}, {most})", " + ".join(["1", *halvings])
    (stretch, turn), (stretches, turns) = ([k.in_grid(what, axis) for axis in (0, 1)] for what in ("id", "count"))
    whole = 1 << _MAX_ROUNDS
    left = whole >> turn  # This much of the stretch remains when the task starts.
    end = (stretch + 1) * whole
    first, stop = end - left, end - k.pick(k.less(turn + 1, turns), left // 2, 0)
    count = items if actual is None else actual
    return first * count // (stretches * whole), stop * count // (stretches * whole)


def sweep(
    k: Kernel,
    total: int,
    step: int,
    body: Callable[[Offset, int], None],
    carry: list[R] | None = None,
    block_steps: int | None = None,
) -> None:
    """Covers range(total) with body(start, length), as a loop of whole steps and then the remainder.

    With `block_steps`, the body adds to `carry`, and those sums are taken in blocks of that many steps.
    """
    whole = total - total % step
    if whole:
        bounds = 0, whole, step
        with summing_loop(k, *bounds, carry or [], block_steps) if block_steps else k.loop(*bounds, carry) as start:
            body(start, step)
    if whole < total:
        body(whole, total - whole)


@dataclass(frozen=True)
class RowTiles:
    """Splits rows into tiles of at most `mr` rows, and of nearly the same height.

    A short last tile would have too few accumulators to hide the latency of a multiply-add.
    """

    rows: Offset
    mr: int
    are_many: bool = False
    """If true, a dynamic number of rows is so large that the shorter tiles are not worth compiling."""

    def each(self, k: Kernel, first: Offset, stop: Offset, body: Callable[[Offset, list[Offset]], None]) -> None:
        """Runs body(tile, rows) for the tiles from `first` up to `stop`. The last row may be repeated in its tile."""
        if not isinstance(self.rows, int) and self.are_many:
            with k.loop(first, stop) as tile:
                body(tile, [k.min(row, self.rows - 1) for row in _run_of(tile * self.mr, self.mr)])
            return
        if not isinstance(self.rows, int):
            self._each_dynamic(k, first, stop, body)
            return
        short, tall_tiles = divmod(self.rows, ceil_div(self.rows, self.mr))
        if tall_tiles:
            with k.loop(first, k.min(stop, tall_tiles)) as tile:
                body(tile, _run_of(tile * (short + 1), short + 1))
        with k.loop(k.max(first, tall_tiles), stop) as tile:
            body(tile, _run_of(tile * short + tall_tiles, short))

    def _each_dynamic(
        self, k: Kernel, first: Offset, stop: Offset, body: Callable[[Offset, list[Offset]], None]
    ) -> None:
        """Each height needs code of its own, so there are three. Full tiles come first, and then those of two thirds.

        A tile of one third serves only if it holds all the rows. The last tile fills up by repeating the last row.
        """
        third, last, tiles = ceil_div(self.mr, 3), self.rows - 1, ceil_div(self.rows, self.mr)
        short = max(third, self.mr - third)
        full_tiles = tiles - k.min(tiles, (tiles * self.mr - self.rows) // third)

        def clamped(rows: list[Offset], safe: int = 1) -> list[Offset]:
            return [*rows[:safe], *(k.min(row, last) for row in rows[safe:])]

        with k.loop(first, k.min(stop, full_tiles)) as tile:
            body(tile, clamped(_run_of(tile * self.mr, self.mr), self.mr - third + 1))
        with k.loop(k.max(first, full_tiles), stop) as tile:
            start = tile * short + full_tiles * (self.mr - short)
            are_few = k.less(last, third) if third < short else False
            k.branch(
                are_few,
                lambda: body(tile, clamped(_run_of(0, third))),
                lambda: body(tile, clamped(_run_of(start, short))),
            )


def _run_of(first: Offset, count: int) -> list[Offset]:
    return [first + n for n in range(count)]


def add_outer_product(
    acc: list[Sums], column: Sequence[Callable[[], R]], row: Sequence[R], multiply_add: Callable[[R, R, Sums], Sums]
) -> None:
    """Emits a GEMM's rank-1 update, acc[i][j] += column[i] * row[j], on accumulators that stay in registers.

    The column's items are fetched one at a time, because there is a register for only one.
    """
    for i, fetch in enumerate(column):
        scalar = fetch()
        for n, vector in enumerate(row, i * len(row)):
            acc[n] = multiply_add(scalar, vector, acc[n])
