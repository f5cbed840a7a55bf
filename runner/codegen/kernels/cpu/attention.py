"""Generates flash attention, with queries along the vector lanes.

A task takes one tile of queries from one head. Scores and results are held transposed, with a row for each key or
feature. So the softmax never reduces across lanes, and keys and values are only ever broadcast, which reads them in
place whatever their strides. Keys come in blocks under an online softmax, so memory does not grow with their number.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from operator import add

import torch

from runner.codegen.kernels import softmax
from runner.codegen.kernels.cpu import decoding
from runner.codegen.kernels.cpu.tiles import RowTiles, add_outer_product, portion, sweep, tiles_of
from runner.codegen.kernels.emitter import SCRATCH_LIMIT, Buffer, Kernel, Offset, Vector, ceil_div, unravel
from runner.codegen.kernels.functions import at_least, exp
from runner.codegen.kernels.integers import IntBuffer
from runner.core import schedules
from runner.core.targets.cpu import VectorUnit
from runner.graph.ops.attention import Attention
from runner.graph.sizes import fixed, product
from runner.graph.views import View

_KEY_BLOCK = 240
_UNROLL = 4
# With AVX-512, a tile of three or four vectors makes fewer loads than one of two, and takes this share of its time.
_WIDE_TILE_COST = 0.89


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
    scratch_rows = fixed(op.key.shape[3]) + key_block + fixed(op.value.shape[3]) + 1
    height, vectors = schedules.tile(k.knobs, _default_tile(op, unit), [*tiles_of(unit), unit.tile])
    width = min(vectors, SCRATCH_LIMIT // scratch_rows // k.lanes) * k.lanes
    if isinstance(queries, int):
        width = min(width, ceil_div(queries, k.lanes) * k.lanes)
    task, counts = _AttentionTask(k, op, (height, width), key_block), (batches, heads, ceil_div(queries, width))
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


def _default_tile(op: Attention, unit: VectorUnit) -> tuple[int, int]:
    """Returns the tile that covers the queries fastest. A causal mask wastes more of a wide one, so it gets none."""
    queries = op.shape[1]
    if unit.lanes < 16 or op.causal or not isinstance(queries, int):
        return unit.tile

    def cost(tile: tuple[int, int]) -> float:
        return ceil_div(queries, tile[1] * unit.lanes) * tile[1] * (1 if tile == unit.tile else _WIDE_TILE_COST)

    return min([unit.tile, *(tile for tile in tiles_of(unit) if tile[1] in (3, 4))], key=cost)


class _AttentionTask:
    batch: Offset
    head: Offset
    first: Offset

    def __init__(self, k: Kernel, op: Attention, tile: tuple[int, int], key_block: int) -> None:
        self.k, self.op, (self.mr, self.width), self.key_block = k, op, tile, key_block
        self.features, self.value_features = fixed(op.key.shape[3]), fixed(op.value.shape[3])
        self.q = k.scratch(self.features * self.width)
        keys = op.key.shape[2]
        self.scores = k.scratch((min(keys, key_block) if isinstance(keys, int) else key_block) * self.width)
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

    def load_row(self, buffer: Buffer, row: Offset) -> list[Vector]:
        return [buffer.load(row * self.width + lane) for lane in range(0, self.width, self.k.lanes)]

    def store_row(self, buffer: Buffer, row: Offset, vectors: list[Vector]) -> None:
        for j, vector in enumerate(vectors):
            buffer.store(row * self.width + j * self.k.lanes, vector)

    def fill(self, value: float) -> list[Vector]:
        return [self.k.vector(value)] * len(self.counts)

    def load_queries(self, source: Buffer) -> None:
        """Transposes this task's queries into scratch memory. Spare lanes repeat the last query."""
        k, view = self.k, self.op.query
        start = self.start(view) + self.first * view.strides[2]
        with k.loop(0, self.width, k.lanes) as lane:
            rows = [start + k.min(lane + n, self.queries - 1) * view.strides[2] for n in range(k.lanes)]

            def square(feature: Offset, count: int) -> None:
                for n, vector in enumerate(k.transpose([source.load(row + feature, count) for row in rows])[:count]):
                    self.q.store((feature + n) * self.width + lane, vector)

            def column(feature: Offset, _: int) -> None:
                for n, row in enumerate(rows):
                    self.q.copy_element(feature * self.width + lane + n, source, row + feature * view.strides[3])

            sweep(k, self.features, *((k.lanes, square) if view.strides[3] == 1 else (1, column)))

    def attend(self, key: Buffer, value: Buffer, mask: Buffer | None) -> None:
        k, vectors = self.k, len(self.counts)
        with k.loop(0, self.value_features) as feature:
            self.store_row(self.out, feature, self.fill(0.0))
        running = self.fill(softmax.LOWEST) + self.fill(0.0)

        def visit(start: Offset, length: Offset) -> list[Vector]:
            maxima, totals = running[:vectors], running[vectors:]
            visible = k.min(length, self.first + self.queries + self.op.past - start) if self.op.causal else length
            new_maxima = self.score(key, mask, start, length, visible, maxima)
            decays = [exp(old - new) for old, new in zip(maxima, new_maxima, strict=True)]
            added = self.fill(0.0)
            with k.loop(0, visible, carry=added) as row:
                scores = self.load_row(self.scores, row)
                weights = [exp(score - maximum) for score, maximum in zip(scores, new_maxima, strict=True)]
                self.store_row(self.scores, row, weights)
                added[:] = map(add, added, weights)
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
        self, key: Buffer, mask: Buffer | None, start: Offset, length: Offset, visible: Offset, maxima: list[Vector]
    ) -> list[Vector]:
        """Stores the scores of a block's visible keys, and returns the running maxima updated with them."""
        k, view = self.k, self.op.key

        def tile(_: Offset, rows: list[Offset]) -> None:
            keys = [self.start(view) + (start + row) * view.strides[2] for row in rows]
            acc = self.fill(0.0) * len(rows)
            self.multiply(acc, lambda i, p: key.broadcast(keys[i] + p * view.strides[3]), self.q, self.features)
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
        view, vectors = self.op.value, len(self.counts)

        def tile(_: Offset, rows: list[Offset]) -> None:
            at = self.start(view) + start * view.strides[2] + rows[0] * view.strides[3]
            acc = self.fill(0.0) * len(rows)

            def left(i: int, key: Offset) -> Vector:
                return value.broadcast(at + key * view.strides[2] + i * view.strides[3])

            self.multiply(acc, left, self.scores, visible)
            for i, row in enumerate(rows):
                earlier = map(partial(softmax.decayed, self.op), self.load_row(self.out, row), decays)
                self.store_row(self.out, row, [*map(add, earlier, acc[i * vectors : (i + 1) * vectors])])

        RowTiles(self.value_features, self.mr).each(self.k, 0, ceil_div(self.value_features, self.mr), tile)

    def multiply(self, acc: list[Vector], left: Callable[[int, Offset], Vector], right: Buffer, K: Offset) -> None:
        """Computes acc[i] += left(i, p) * right[p] for every p below K."""
        height = len(acc) // len(self.counts)

        def steps(first: Offset, count: int) -> None:
            for p in range(count):
                column = [partial(left, i, first + p) for i in range(height)]
                add_outer_product(acc, column, self.load_row(right, first + p), self.k.fma)

        if isinstance(K, int):
            sweep(self.k, K, _UNROLL, steps, acc)
        else:
            with self.k.loop(0, K, carry=acc) as p:
                steps(p, 1)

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
