"""Generates flash attention, with queries along the vector lanes.

A task takes one tile of queries from one head. Scores and results are held transposed, with a row for each key or
feature. So the softmax never reduces across lanes, and keys and values are only ever broadcast, which reads them in
place whatever their strides. Keys come in blocks under an online softmax, so memory does not grow with their number.

With products in bfloat16, a task first packs each block of keys, and then of values, into pairs in scratch memory.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from operator import add
from typing import Any, Generic

import torch

from runner.codegen.kernels import softmax
from runner.codegen.kernels.cpu import decoding
from runner.codegen.kernels.cpu.microkernels.contract import FloatMicrokernel, Matrix, Sums
from runner.codegen.kernels.cpu.microkernels.dpbf16 import Dpbf16
from runner.codegen.kernels.cpu.microkernels.fma import Fma
from runner.codegen.kernels.cpu.tiles import RowTiles, add_outer_product, portion, sweep, tiles_of
from runner.codegen.kernels.emitter import SCRATCH_LIMIT, Kernel
from runner.codegen.kernels.functions import at_least, exp
from runner.codegen.kernels.integers import IntBuffer
from runner.codegen.kernels.values import Buffer, Offset, R, Vector, ceil_div, unravel
from runner.core import schedules
from runner.core.targets.cpu import VectorUnit
from runner.graph.ops.attention import Attention, Bfloat16Attention
from runner.graph.sizes import Size, fixed, product
from runner.graph.views import View

_KEY_BLOCK = 240
_UNROLL = 4
_LINE = 16
_MAX_PACKED_FEATURES = 128
# With AVX-512, a tile of three or four vectors makes fewer loads than one of two, and takes this share of its time.
_WIDE_TILE_COST = 0.89


@dataclass(frozen=True)
class _Operand:
    """Locates the matrix whose lanes a product broadcasts."""

    memory: Matrix[Any]
    start: Offset
    row_stride: Size
    step_stride: Size


def attention(k: Kernel, op: Attention, unit: VectorUnit) -> None:
    if decoding.applies(op):
        decoding.attention(k, op)
        return
    batches, queries, heads, _ = op.shape
    q, key, value = (k.bind(view.extent) for view in (op.query, op.key, op.value))
    mask = k.bind(op.mask.extent) if op.mask else None
    lengths = IntBuffer.bind(k, batches) if op.skips_padding else None
    result = k.bind(op.size)
    key_block = k.knobs("key_block", _KEY_BLOCK, (60, 120))
    microkernel: FloatMicrokernel[Any] = (Dpbf16 if _suits_pairs(op) else Fma)(k, unit)
    scratch_rows = fixed(op.key.shape[3]) // microkernel.depth + key_block + fixed(op.value.shape[3]) + 1
    height, vectors = schedules.tile(k.knobs, _default_tile(op, unit), [*tiles_of(unit), unit.tile])
    width = min(vectors, SCRATCH_LIMIT // scratch_rows // k.lanes) * k.lanes
    if isinstance(queries, int):
        width = min(width, ceil_div(queries, k.lanes) * k.lanes)
    task = (_AttentionTask if microkernel.depth == 1 else _PackingTask)(microkernel, op, (height, width), key_block)
    counts = batches, heads, ceil_div(queries, width)
    with k.loop(*portion(k, product(counts), product(counts))) as number:
        task.batch, task.head, tile = unravel(number, counts)
        length = lengths.load_index(task.batch) if lengths else queries

        def compute() -> None:
            # The last tile overlaps the one before it rather than hang over the edge, and stores only its own queries.
            task.first = k.max(0, k.min(tile * width, length - width))
            task.cover(length, length if lengths else op.key.shape[2])
            task.load_queries(q)
            task.attend(key, value, mask)
            task.store_results(result, 0 if length % width == 0 else tile * width - task.first)

        k.branch(k.less(tile * width, length) if lengths else True, compute)


def _suits_pairs(op: Attention) -> bool:
    is_dense = all(view.strides[3] == 1 for view in (op.query, op.key, op.value)) and op.key.shape[3] % 2 == 0
    features = max(fixed(view.shape[3]) for view in (op.key, op.value))
    return isinstance(op, Bfloat16Attention) and is_dense and features <= _MAX_PACKED_FEATURES


def _default_tile(op: Attention, unit: VectorUnit) -> tuple[int, int]:
    """Returns the tile that covers the queries fastest. A causal mask wastes more of a wide one, so it gets none."""
    queries = op.shape[1]
    if unit.lanes < 16 or op.causal or not isinstance(queries, int):
        return unit.tile

    def cost(tile: tuple[int, int]) -> float:
        return ceil_div(queries, tile[1] * unit.lanes) * tile[1] * (1 if tile == unit.tile else _WIDE_TILE_COST)

    return min([unit.tile, *(tile for tile in tiles_of(unit) if tile[1] in (3, 4))], key=cost)


class _AttentionTask(Generic[R]):
    batch: Offset
    head: Offset
    first: Offset

    def __init__(self, microkernel: FloatMicrokernel[R], op: Attention, tile: tuple[int, int], key_block: int) -> None:
        k, keys, self.microkernel, self.depth = microkernel.k, op.key.shape[2], microkernel, microkernel.depth
        self.k, self.op, (self.mr, self.width) = k, op, tile
        self.key_block = min(key_block, keys + -keys % self.depth) if isinstance(keys, int) else key_block
        self.features, self.value_features = fixed(op.key.shape[3]), fixed(op.value.shape[3])
        self.q, self.scores = (k.scratch(rows * self.width) for rows in (self.features // self.depth, self.key_block))
        self.out, self.maxima = k.scratch(self.value_features * self.width), k.scratch(self.width)

    def cover(self, queries: Offset, keys: Offset) -> None:
        """Sets how many queries and keys this task's sequence has."""
        k = self.k
        self.queries, self.keys = k.min(self.width, queries), keys
        self.counts = [k.min(k.lanes, self.queries - lane) for lane in range(0, self.width, k.lanes)]

    def start(self, view: View) -> Offset:
        """Returns the offset of this task's head in the view. Grouped query heads share a key head."""
        group_size = self.op.query.shape[1] // view.shape[1]
        return view.offset + self.batch * view.strides[0] + self.head // group_size * view.strides[1]

    def load_row(self, buffer: Matrix[Sums], row: Offset) -> list[Sums]:
        return [buffer.load(row * self.width + lane) for lane in range(0, self.width, self.k.lanes)]

    def store_row(self, buffer: Matrix[Sums], row: Offset, vectors: Sequence[Sums]) -> None:
        for j, vector in enumerate(vectors):
            buffer.store(row * self.width + j * self.k.lanes, vector)

    def fill(self, value: float) -> list[Vector]:
        return [self.k.vector(value)] * len(self.counts)

    def load_queries(self, source: Buffer) -> None:
        """Transposes this task's queries into scratch memory. Spare lanes repeat the last query."""
        k, view, packed = self.k, self.op.query, self.microkernel.in_scratch(self.q)
        start = self.start(view) + self.first * view.strides[2]
        with k.loop(0, self.width, k.lanes) as lane:
            rows = [start + k.min(lane + n, self.queries - 1) * view.strides[2] for n in range(k.lanes)]

            def square(feature: Offset, count: int) -> None:
                runs = [self.microkernel.pack_run(source, row + feature, count) for row in rows]
                for n, vector in enumerate(k.transpose(runs)[: count // self.depth]):
                    packed.store((feature // self.depth + n) * self.width + lane, vector)

            def column(feature: Offset, _: int) -> None:
                for n, row in enumerate(rows):
                    self.q.copy_element(feature * self.width + lane + n, source, row + feature * view.strides[3])

            sweep(k, self.features, *((k.lanes * self.depth, square) if view.strides[3] == 1 else (1, column)))

    def attend(self, key: Buffer, value: Buffer, mask: Buffer | None) -> None:
        k, vectors = self.k, len(self.counts)
        with k.loop(0, self.value_features) as feature:
            self.store_row(self.out, feature, self.fill(0.0))
        running = self.fill(softmax.LOWEST) + self.fill(0.0)

        def visit(start: Offset, length: Offset) -> list[Vector]:
            maxima, totals = running[:vectors], running[vectors:]
            visible = k.min(length, self.first + self.queries + self.op.past - start) if self.op.causal else length
            new_maxima = self.score(key, value, mask, start, length, visible, maxima)
            decays = [exp(old - new) for old, new in zip(maxima, new_maxima, strict=True)]
            added = self.weigh(visible, new_maxima)
            self.accumulate(value, start, visible, decays)
            return [*new_maxima, *map(k.fma, totals, decays, added)]

        def block(start: Offset, length: Offset) -> None:
            is_visible = k.less(start, self.first + self.queries + self.op.past) if self.op.causal else True
            running[:] = k.branch(is_visible, partial(visit, start, length), lambda: running)

        if isinstance(self.keys, int):
            sweep(k, self.keys, self.key_block, block, running)
        else:
            with k.loop(0, self.keys, self.key_block, running) as start:
                block(start, k.min(self.key_block, self.keys - start))
        with k.loop(0, self.value_features) as feature:
            pairs = zip(self.load_row(self.out, feature), running[vectors:], strict=True)
            self.store_row(self.out, feature, [softmax.normalized(self.op, total, weight) for total, weight in pairs])

    def score(
        self,
        key: Buffer,
        value: Buffer,
        mask: Buffer | None,
        start: Offset,
        length: Offset,
        visible: Offset,
        maxima: list[Vector],
    ) -> list[Vector]:
        """Stores the scores of a block's visible keys, and returns the running maxima updated with them."""
        k, keys = self.k, self.block_of_keys(key, start, visible)

        def tile(_: Offset, rows: list[Offset]) -> None:
            for row in rows:
                self.prefetch(key, self.op.key, start + row + len(rows))
                self.prefetch(value, self.op.value, start + row)
            acc = self.multiply(keys, rows, self.q, self.features // self.depth)
            highest = self.load_row(self.maxima, 0)
            for row in rows:
                scores = [self.masked(acc.pop(0), mask, start + row, j) for j in range(len(self.counts))]
                self.store_row(self.scores, row, scores)
                highest = [at_least(maximum, score) for maximum, score in zip(highest, scores, strict=True)]
            self.store_row(self.maxima, 0, highest)

        self.store_row(self.maxima, 0, maxima)
        if isinstance(length, int):
            count = ceil_div(length, self.mr)
            RowTiles(length, self.mr).each(k, 0, k.min(count, ceil_div(visible, length // count)), tile)
        else:
            RowTiles(visible, self.mr).each(k, 0, ceil_div(visible, self.mr), tile)
        return self.load_row(self.maxima, 0)

    def prefetch(self, buffer: Buffer, view: View, position: Offset) -> None:
        """Prefetches one position of this head. Positions lie too far apart for the processor to foresee them."""
        features = min(fixed(view.shape[3]), _MAX_PACKED_FEATURES) if view.strides[3] == 1 else 0
        for feature in range(0, features, _LINE):
            buffer.prefetch(self.start(view) + position * view.strides[2] + feature)

    def weigh(self, visible: Offset, maxima: list[Vector]) -> list[Vector]:
        """Replaces the scores by their weights, packed for the microkernel, and returns the sums of those."""
        added, packed = self.fill(0.0), self.microkernel.in_scratch(self.scores)
        with self.k.loop(0, ceil_div(visible, self.depth), carry=added) as step:
            scores = [self.load_row(self.scores, step * self.depth + n) for n in range(self.depth)]
            weights = [[exp(score - maximum) for score in own] for maximum, *own in zip(maxima, *scores, strict=True)]
            self.store_row(packed, step, [*map(self.microkernel.pack, weights)])
            added[:] = [reduce(add, own, total) for total, own in zip(added, weights, strict=True)]
        return added

    def block_of_keys(self, key: Buffer, start: Offset, visible: Offset) -> _Operand:
        """Returns the left operand of the first product, with a row for each key."""
        view = self.op.key
        return _Operand(key, self.start(view) + start * view.strides[2], view.strides[2], view.strides[3])

    def block_of_values(self, value: Buffer, start: Offset, visible: Offset) -> _Operand:
        """Returns the left operand of the second product, with a row for each feature."""
        view = self.op.value
        return _Operand(value, self.start(view) + start * view.strides[2], view.strides[3], view.strides[2])

    def masked(self, score: Vector, mask: Buffer | None, key: Offset, j: int) -> Vector:
        k, view, query = self.k, self.op.mask, self.first + j * self.k.lanes
        score *= self.op.scale
        if mask and view:
            at = self.start(view) + key * view.strides[2]
            added = mask.load(at + query, self.counts[j]) if view.strides[3] else mask.broadcast(at)
            score = softmax.with_mask(self.op, score, added)
        return k.where(k.first_lanes(key - query - self.op.past), -torch.inf, score) if self.op.causal else score

    def accumulate(self, value: Buffer, start: Offset, visible: Offset, decays: list[Vector]) -> None:
        """Computes out = out * decay + values.T @ weights. The GEMM starts from zero, to round as a short sum."""
        values, vectors = self.block_of_values(value, start, visible), len(self.counts)

        def tile(_: Offset, rows: list[Offset]) -> None:
            acc = self.multiply(values, rows, self.scores, ceil_div(visible, self.depth))
            for i, row in enumerate(rows):
                earlier = map(partial(softmax.decayed, self.op), self.load_row(self.out, row), decays)
                self.store_row(self.out, row, [*map(add, earlier, acc[i * vectors : (i + 1) * vectors])])

        RowTiles(self.value_features, self.mr).each(self.k, 0, ceil_div(self.value_features, self.mr), tile)

    def multiply(self, left: _Operand, rows: list[Offset], right: Buffer, K: Offset) -> list[Vector]:
        """Returns a register tile of the product of these rows of `left` with K rows of scratch memory."""
        microkernel, acc = self.microkernel, self.fill(0.0) * len(rows)
        starts, packed = [left.start + row * left.row_stride for row in rows], microkernel.in_scratch(right)

        def steps(first: Offset, count: int) -> None:
            for p in range(count):
                column = [partial(left.memory.broadcast, at + (first + p) * left.step_stride) for at in starts]
                add_outer_product(acc, column, self.load_row(packed, first + p), microkernel.multiply_add)

        if isinstance(K, int):
            sweep(self.k, K, _UNROLL, steps, acc)
        else:
            with self.k.loop(0, K, carry=acc) as p:
                steps(p, 1)
        return [*map(microkernel.finish, acc)]

    def store_results(self, result: Buffer, first_own: Offset) -> None:
        k, (_, queries, heads, features) = self.k, self.op.shape
        with k.loop(0, self.queries, k.lanes) as lane:

            def square(feature: Offset, count: int) -> None:
                rows = [self.out.load((feature + min(n, count - 1)) * self.width + lane) for n in range(k.lanes)]
                for n, vector in enumerate(k.transpose(rows)):
                    at = ((self.batch * queries + self.first + lane + n) * heads + self.head) * features + feature
                    is_own = first_own == 0 or k.less(first_own, lane + n + 1)
                    is_there = self.queries == self.width or k.less(lane + n, self.queries)
                    k.branch(is_own, partial(k.branch, is_there, partial(result.store, at, vector, count)))

            sweep(k, self.value_features, k.lanes, square)


class _PackingTask(_AttentionTask[R]):
    """Packs the keys and then the values of each block, into the same scratch memory."""

    def __init__(self, microkernel: FloatMicrokernel[R], op: Attention, tile: tuple[int, int], key_block: int) -> None:
        k, depth = microkernel.k, microkernel.depth
        features, value_features = (fixed(view.shape[3]) for view in (op.key, op.value))
        self.key_lanes, self.value_lanes = (n + -n % k.lanes for n in (features // depth, value_features))
        for_each_key = max(self.key_lanes, self.value_lanes // depth)
        fitting = (SCRATCH_LIMIT - (features // depth + value_features + 1) * tile[1]) // (tile[1] + for_each_key)
        super().__init__(microkernel, op, tile, min(key_block, fitting - fitting % depth))
        self.packed = microkernel.in_scratch(k.scratch(self.key_block * for_each_key))

    def block_of_keys(self, key: Buffer, start: Offset, visible: Offset) -> _Operand:
        k, source = self.k, super().block_of_keys(key, start, visible)
        with k.loop(0, visible) as row:

            def run(feature: Offset, count: int) -> None:
                lanes = self.microkernel.pack_run(key, source.start + row * source.row_stride + feature, count)
                self.packed.store(row * self.key_lanes + feature // self.depth, lanes)

            sweep(k, self.features, k.lanes * self.depth, run)
        return _Operand(self.packed, 0, self.key_lanes, 1)

    def weigh(self, visible: Offset, maxima: list[Vector]) -> list[Vector]:
        """Gives no weight to the keys that only fill up the last lane."""
        with self.k.loop(visible, ceil_div(visible, self.depth) * self.depth) as row:
            self.store_row(self.scores, row, self.fill(-torch.inf))
        return super().weigh(visible, maxima)

    def block_of_values(self, value: Buffer, start: Offset, visible: Offset) -> _Operand:
        k, source = self.k, super().block_of_values(value, start, visible)
        with k.loop(0, ceil_div(visible, self.depth)) as step:
            rows = [k.min(step * self.depth + n, visible - 1) * source.step_stride for n in range(self.depth)]

            def vector(feature: Offset, count: int) -> None:
                lanes = self.microkernel.pack([value.load(source.start + row + feature, count) for row in rows])
                self.packed.store(step * self.value_lanes + feature, lanes)

            sweep(k, self.value_features, k.lanes, vector)
        return _Operand(self.packed, 0, 1, self.value_lanes)
