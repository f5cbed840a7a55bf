"""Generates Winograd's input and output transforms, with channels along the vector lanes."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from runner.codegen.kernels.cpu.tiles import share, sweep
from runner.codegen.kernels.emitter import Kernel
from runner.codegen.kernels.results import Results
from runner.codegen.kernels.values import Offset, Vector, unravel
from runner.core.targets.cpu import VectorUnit
from runner.graph.ops.winograd import TRANSFORMS, Matrix, Tiling, WinogradInput, WinogradOutput
from runner.graph.sizes import Size


def transform_input(k: Kernel, op: WinogradInput, unit: VectorUnit) -> None:
    tiling, window, channels = op.tiling, op.tiling.window, op.channels
    (height, width), patch = window.image, tiling.patch
    x, result = k.bind(window.batch * height * width * channels), k.bind(op.size)

    with k.loop(*share(k, tiling.tiles, patch * patch * channels)) as tile:
        image, tile_y, tile_x = unravel(tile, (window.batch, *tiling.grid))
        rows = [_clamp(k, tiling.position(0, tile_y, i) - window.padding[0], height) for i in range(patch)]
        columns = [_clamp(k, tiling.position(1, tile_x, j) - window.padding[1], width) for j in range(patch)]

        def transform(channel: Offset, count: int) -> None:
            def pixel(i: int, j: int) -> Vector:
                (y, row_lanes), (x_at, column_lanes) = rows[i], columns[j]
                loaded = x.load(((image * height + y) * width + x_at) * channels + channel, count)
                return k.where(column_lanes, k.where(row_lanes, loaded, 0.0), 0.0)

            pixels = [[pixel(i, j) for j in range(patch)] for i in range(patch)]
            for i, row in enumerate(_transform_2d(TRANSFORMS[tiling.block].image, pixels)):
                for j, vector in enumerate(row):
                    result.store((tile * (patch * patch) + (i * patch + j)) * channels + channel, vector, count)

        sweep(k, channels, k.lanes, transform)


def transform_output(k: Kernel, op: WinogradOutput, unit: VectorUnit) -> None:
    tiling, window, filters = op.tiling, op.tiling.window, op.filters
    (height, width), patch = window.result, tiling.patch
    products, results = k.bind(tiling.tiles * patch * patch * filters), Results(k, op)

    with k.loop(*share(k, tiling.tiles, patch * patch * filters)) as tile:
        image, tile_y, tile_x = unravel(tile, (window.batch, *tiling.grid))

        def transform(channel: Offset, count: int) -> None:
            at = tile * (patch * patch * filters) + channel
            square = [
                [products.load(at + (i * patch + j) * filters, count) for j in range(patch)] for i in range(patch)
            ]
            for i, row in enumerate(_transform_2d(TRANSFORMS[tiling.block].result, square)):
                for j, vector in enumerate(row):
                    y, x = tiling.position(0, tile_y, i), tiling.position(1, tile_x, j)
                    finish = partial(results.finish, (image * height + y) * width + x, channel, vector, count)
                    # Only the last tile of a row or column can hang over the edge, and only by so much.
                    is_low_enough = i < _in_last_tile(tiling, 0) or k.less(y, height)
                    is_narrow_enough = j < _in_last_tile(tiling, 1) or k.less(x, width)
                    k.branch(is_low_enough, partial(k.branch, is_narrow_enough, finish))

        sweep(k, filters, k.lanes, transform)


def _in_last_tile(tiling: Tiling, axis: int) -> int:
    """Returns how many results the last tile along an axis is sure to have."""
    step = tiling.window.dilation[axis]
    rest = tiling.window.result[axis] % (span := tiling.block * step)
    return ((rest or span) if isinstance(rest, int) else 1) // step


def _clamp(k: Kernel, position: Offset, size: Size) -> tuple[Offset, str]:
    """Returns the nearest position in the image, and a mask that is empty if the given position is padding."""
    lanes = k.pick(k.less(position, 0), 0, k.pick(k.less(position, size), k.lanes, 0))
    return k.min(k.max(position, 0), size - 1), k.first_lanes(lanes)


def _transform_2d(matrix: Matrix, square: Sequence[Sequence[Vector]]) -> list[list[Vector]]:
    """Returns matrix @ square @ matrix.T."""
    half = [[_dot(weights, row) for weights in matrix] for row in square]
    return [[_dot(weights, column) for column in zip(*half, strict=True)] for weights in matrix]


def _dot(weights: Sequence[float], vectors: Sequence[Vector]) -> Vector:
    """Returns the weighted sum of the vectors. It starts from a weight of 1, which every row of the transforms has."""
    start = weights.index(1)
    total = vectors[start]
    for n, (weight, vector) in enumerate(zip(weights, vectors, strict=True)):
        if abs(weight) == 1 and n != start:
            total = total + vector if weight == 1 else total - vector
        elif abs(weight) not in (0, 1):
            total = total.kernel.fma(vector, weight, total)
    return total
