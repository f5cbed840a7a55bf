"""Generates rotary position embeddings, and the writes into a key-value cache, which may apply them on the way."""

from __future__ import annotations

from collections.abc import Sequence

from runner.codegen.kernels.cpu.tiles import share, sweep
from runner.codegen.kernels.emitter import Kernel
from runner.codegen.kernels.values import Offset, unravel
from runner.core.targets.cpu import VectorUnit
from runner.graph.ops.cache import CacheWrite
from runner.graph.ops.rotary import Rotary
from runner.graph.sizes import fixed, product
from runner.graph.views import View


def rotary(k: Kernel, op: Rotary, unit: VectorUnit) -> None:
    _copy_rows(k, op, View.dense(op.shape), 0)


def cache_write(k: Kernel, op: CacheWrite, unit: VectorUnit) -> None:
    _copy_rows(k, op.source, View.dense(op.cache), op.start * op.cache[3])


def _copy_rows(k: Kernel, source: Rotary | View, target: View, shift: Offset) -> None:
    """Copies each row of the source to its place in the target. A rotation computes both halves of a row at once."""
    views = (source.x, source.cos, source.sin) if isinstance(source, Rotary) else (source,)
    rows, width = (1, *source.shape[:-1]), fixed(source.shape[-1])
    buffers, result = [k.bind(view.extent) for view in views], k.bind(target.extent)

    with k.loop(*share(k, product(rows), width)) as row:
        place = unravel(row, rows)[1:]
        starts, to = [_start_of(view, place) for view in views], _start_of(target, place) + shift

        def copy(column: Offset, count: int) -> None:
            result.store(to + column, buffers[0].load(starts[0] + column, count), count)

        def rotate(column: Offset, count: int) -> None:
            (a, b), cos, sin = (
                [buffer.load(start + column + side, count) for side in (0, width // 2)]
                for buffer, start in zip(buffers, starts, strict=True)
            )
            result.store(to + column, a * cos[0] - b * sin[0], count)
            result.store(to + column + width // 2, b * cos[1] + a * sin[1], count)

        if isinstance(source, Rotary):
            sweep(k, width // 2, k.lanes, rotate)
        else:
            sweep(k, width, k.lanes, copy)


def _start_of(view: View, place: Sequence[Offset]) -> Offset:
    return sum((n * step for n, step in zip(place, view.strides, strict=False)), view.offset)
