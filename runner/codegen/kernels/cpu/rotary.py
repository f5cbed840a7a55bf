"""Generates rotary position embeddings, and computes both halves of a row at once."""

from __future__ import annotations

from runner.codegen.kernels.cpu.tiles import share, sweep
from runner.codegen.kernels.emitter import Kernel, Offset, unravel
from runner.core.targets.cpu import VectorUnit
from runner.graph.ops.rotary import Rotary
from runner.graph.sizes import fixed, product


def rotary(k: Kernel, op: Rotary, unit: VectorUnit) -> None:
    views, rows, half = (op.x, op.cos, op.sin), (1, *op.shape[:-1]), fixed(op.shape[-1]) // 2
    buffers, result = [k.bind(view.extent) for view in views], k.bind(op.size)

    with k.loop(*share(k, product(rows), 2 * half)) as row:
        place = unravel(row, rows)[1:]
        starts = [sum((n * step for n, step in zip(place, view.strides, strict=False)), view.offset) for view in views]

        def rotate(column: Offset, count: int) -> None:
            (a, b), cos, sin = (
                [buffer.load(start + column + side, count) for side in (0, half)]
                for buffer, start in zip(buffers, starts, strict=True)
            )
            result.store(row * (2 * half) + column, a * cos[0] - b * sin[0], count)
            result.store(row * (2 * half) + column + half, b * cos[1] + a * sin[1], count)

        sweep(k, half, k.lanes, rotate)
