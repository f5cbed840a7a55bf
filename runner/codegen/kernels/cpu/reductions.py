"""Generates sums, extremes, cumulative sums, softmaxes and batched GEMMs whose length may be dynamic or very large."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial, reduce
from operator import add

from runner.codegen.kernels.cpu.tiles import RowTiles, add_outer_product, lane_counts, share
from runner.codegen.kernels.emitter import Kernel
from runner.codegen.kernels.functions import at_least, exp, maximum, minimum
from runner.codegen.kernels.summation import summing_loop
from runner.codegen.kernels.values import Offset, Vector, ceil_div, unravel
from runner.core.targets.cpu import VectorUnit
from runner.graph.ops.reductions import BatchedProduct, Maximum, Minimum, RunningSum, Softmax, Sum
from runner.graph.sizes import Size, product

# This many vectors are summed independently, to hide the latency of an addition.
_CHAINS = 4
# A GEMM's accumulator takes at most this many terms.
_MAX_SERIAL_K = 256

Places = list[tuple[Offset, Offset]]
"""Lists adjacent vectors, each as its first column and the number of its lanes that exist."""


def reduce_sum(k: Kernel, op: Sum, unit: VectorUnit) -> None:
    x, result = k.bind(op.outer * op.length * op.inner), k.bind(op.size)

    def row(number: Offset) -> None:
        result.store(number, _row_sum(k, op.length, lambda at, count: x.load(number * op.length + at, count)), 1)

    def columns(number: Offset, places: Places) -> None:
        acc = [k.vector(0.0)] * len(places)
        with summing_loop(k, 0, op.length, 1, acc) as n:
            start = (number * op.length + n) * op.inner
            acc[:] = map(add, acc, [x.load(start + column, count) for column, count in places])
        for (column, count), own in zip(places, acc, strict=True):
            result.store(number * op.inner + column, own, count)

    _each_line(k, op, row, columns)


def extreme(k: Kernel, op: Maximum | Minimum, unit: VectorUnit) -> None:
    x, result = k.bind(op.outer * op.length * op.inner), k.bind(op.size)
    identity, combine = (-math.inf, maximum) if isinstance(op, Maximum) else (math.inf, minimum)

    def row(number: Offset) -> None:
        acc = [k.vector(identity)] * _CHAINS

        def take(chain: int, at: Offset, count: Offset) -> None:
            values = x.load(number * op.length + at, count)
            acc[chain] = combine(
                acc[chain], values if count == k.lanes else k.where(k.first_lanes(count), values, identity)
            )

        _each_vector(k, op.length, take, acc)
        result.store(number, k.fold_lanes(reduce(combine, acc), combine), 1)

    def columns(number: Offset, places: Places) -> None:
        acc = [k.vector(identity)] * len(places)
        with k.loop(0, op.length, carry=acc) as n:
            start = (number * op.length + n) * op.inner
            acc[:] = map(combine, acc, [x.load(start + column, count) for column, count in places])
        for (column, count), own in zip(places, acc, strict=True):
            result.store(number * op.inner + column, own, count)

    _each_line(k, op, row, columns)


def cumsum(k: Kernel, op: RunningSum, unit: VectorUnit) -> None:
    x, result = k.bind(op.size), k.bind(op.size)

    def row(number: Offset) -> None:
        state, zero = [k.vector(0.0)] * 2, k.vector(0.0)
        with k.loop(0, op.length, k.lanes, state) as first:
            at, count = number * op.length + first, k.min(k.lanes, op.length - first)
            acc = x.load(at, count)
            for distance in (1 << level for level in range(k.lanes.bit_length() - 1)):
                acc += k.shuffle(zero, acc, [k.lanes - distance + lane for lane in range(k.lanes)])
            result.store(at, state[0] + (acc - state[1]), count)
            state[:] = _kahan_step(state[0], state[1], k.shuffle(acc, acc, [k.lanes - 1] * k.lanes))

    def columns(number: Offset, places: Places) -> None:
        state = [k.vector(0.0)] * (2 * len(places))
        with k.loop(0, op.length, carry=state) as n:
            for j, (column, count) in enumerate(places):
                at = (number * op.length + n) * op.inner + column
                state[2 * j : 2 * j + 2] = _kahan_step(state[2 * j], state[2 * j + 1], x.load(at, count))
                result.store(at, state[2 * j], count)

    _each_line(k, op, row, columns)


def softmax(k: Kernel, op: Softmax, unit: VectorUnit) -> None:
    x, result = k.bind(op.size), k.bind(op.size)
    with k.loop(*share(k, op.rows, op.length)) as row:
        start, maxima = row * op.length, [k.vector(-math.inf)] * _CHAINS

        def scores(at: Offset, count: Offset) -> Vector:
            loaded = x.load(start + at, count)
            return loaded if count == k.lanes else k.where(k.first_lanes(count), loaded, -math.inf)

        def update_maximum(chain: int, at: Offset, count: Offset) -> None:
            maxima[chain] = at_least(maxima[chain], scores(at, count))

        _each_vector(k, op.length, update_maximum, maxima)
        largest = k.fold_lanes(reduce(at_least, maxima), at_least)

        def weights(at: Offset, count: Offset) -> Vector:
            own = exp(scores(at, count) - largest)
            if not op.is_logarithm:
                result.store(start + at, own, count)
            return own

        weight = _row_sum(k, op.length, weights)
        scale = k.vector_op(f"math.log {weight}") if op.is_logarithm else 1.0 / weight

        def finish(_: int, at: Offset, count: Offset) -> None:
            own = scores(at, count) - largest - scale if op.is_logarithm else result.load(start + at, count) * scale
            result.store(start + at, own, count)

        _each_vector(k, op.length, finish, [])


def batched_gemm(k: Kernel, op: BatchedProduct, unit: VectorUnit) -> None:
    """Emits a GEMM that reads both operands in place. A task's tiles go down the rows, and so share a strip of B."""
    (batches, M, N), K, (height, vectors) = op.shape, op.left.shape[2], unit.tile
    a, b, result = k.bind(op.left.extent), k.bind(op.right.extent), k.bind(op.size)
    tiles, nr = RowTiles(M, height), vectors * k.lanes
    counts = batches, ceil_div(N, nr), ceil_div(M, height)
    with k.loop(*share(k, product(counts), K * height)) as task:
        batch, strip, number = unravel(task, counts)
        left, right = (view.offset + batch * view.strides[0] for view in (op.left, op.right))

        def tile(places: Places, _: Offset, rows: list[Offset]) -> None:
            acc = [k.vector(0.0)] * (len(rows) * len(places))
            starts = [left + row * op.left.strides[1] for row in rows]
            with summing_loop(k, 0, K, 1, acc, _MAX_SERIAL_K) as p:
                add_outer_product(
                    acc,
                    [partial(a.broadcast, start + p * op.left.strides[2]) for start in starts],
                    [b.load(right + p * op.right.strides[1] + column, count) for column, count in places],
                    k.fma,
                )
            for n, own in enumerate(acc):
                column, count = places[n % len(places)]
                result.store((batch * M + rows[n // len(places)]) * N + column, own, count)

        _in_strip(k, N, strip, nr, lambda places: tiles.each(k, number, number + 1, partial(tile, places)))


def _each_vector(
    k: Kernel, length: Size, body: Callable[[int, Offset, Offset], None], carry: list[Vector], *, adds: bool = False
) -> None:
    """Covers a row with body(chain, start, count). If the body `adds` to `carry`, it does so in blocks."""
    step = _CHAINS * k.lanes
    whole = length // step * step
    with summing_loop(k, 0, whole, step, carry) if adds else k.loop(0, whole, step, carry) as start:
        for chain in range(_CHAINS):
            body(chain, start + chain * k.lanes, k.lanes)
    if whole != length:
        with k.loop(whole, length, k.lanes, carry) as start:
            body(0, start, k.min(k.lanes, length - start))


def _row_sum(k: Kernel, length: Size, terms: Callable[[Offset, Offset], Vector]) -> Vector:
    """Returns the sum of terms(start, count) over a row, in every lane. Lanes of a term past `count` must be zero."""
    acc = [k.vector(0.0)] * _CHAINS

    def accumulate(chain: int, start: Offset, count: Offset) -> None:
        acc[chain] += terms(start, count)

    _each_vector(k, length, accumulate, acc, adds=True)
    return k.sum_lanes(reduce(add, acc))


def _kahan_step(total: Vector, excess: Vector, term: Vector) -> list[Vector]:
    """Returns the new total and its rounding error after a step of Kahan summation. An infinite total has no error."""
    k, corrected = term.kernel, term - excess
    new = total + corrected
    excess = (new - total) - corrected
    return [new, k.where_less(excess * 0.0, 1.0, excess, 0.0)]


def _each_line(k: Kernel, op: Sum, row: Callable[[Offset], None], columns: Callable[[Offset, Places], None]) -> None:
    """Emits `row` if the summed axis is the innermost, and else `columns`, whose lanes lie across that axis."""
    width = _CHAINS * k.lanes
    strips = ceil_div(op.inner, width)
    with k.loop(*share(k, op.outer * strips, op.length * (1 if op.inner == 1 else width))) as task:
        number, strip = unravel(task, (op.outer, strips))
        if op.inner == 1:
            row(number)
        else:
            _in_strip(k, op.inner, strip, width, partial(columns, number))


def _in_strip(k: Kernel, columns: Size, strip: Offset, width: int, body: Callable[[Places], None]) -> None:
    """Runs the body on the vectors of one strip of columns. Only the last strip may have lanes that do not exist."""
    first = strip * width

    def run(counts: list[int] | list[Offset]) -> None:
        body([(first + n * k.lanes, count) for n, count in enumerate(counts)])

    whole = partial(run, lane_counts(width, k.lanes))
    if not isinstance(columns, int):
        left = [k.max(0, columns - first - start) for start in range(0, width, k.lanes)]
        k.branch(k.less(strip, columns // width), whole, partial(run, left))
    elif columns % width:
        edge = partial(run, lane_counts(columns % width, k.lanes))
        k.branch(columns > width and k.less(strip, columns // width), whole, edge)
    else:
        whole()
