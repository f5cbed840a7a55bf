"""Generates the int8 kernels, which quantize a layer's input and multiply it by the weights.

The int8 GEMM reuses the float32 loop nest. Four codes along K are packed into each 32-bit lane, and only the
multiply-add differs.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce

from runner.codegen.kernels.cpu.blocking import GemmShape, choose_schedule
from runner.codegen.kernels.cpu.gemm import Gemm
from runner.codegen.kernels.cpu.tiles import share, sweep
from runner.codegen.kernels.emitter import Buffer, Kernel, Offset, Vector
from runner.codegen.kernels.functions import at_least, at_most
from runner.codegen.kernels.results import Results
from runner.core.targets.cpu import VectorUnit
from runner.graph.ops.integer import (
    CODES_PER_WORD,
    MAX_CODE,
    MIN_SCALE,
    QPARAM_WORDS,
    IntegerProduct,
    Quantize,
    words_in,
)
from runner.graph.sizes import least

# Adding this rounds to an integer, and leaves it in the low bits.
_ROUND = 1.5 * 2**23
_CHAINS = 4
# A lone image is split between tasks. Each finds the whole image's range, which is cheaper than a dispatch to share it.
_MIN_TASKS = 2

_VPDPBUSD = {16: "avx512.vpdpbusd.512", 8: "avx512.vpdpbusd.256"}
_PMADDWD = {16: "avx512.pmaddw.d.512", 8: "avx2.pmadd.wd", 4: "sse2.pmadd.wd"}


def quantize(k: Kernel, op: Quantize, unit: VectorUnit) -> None:
    (height, width), (top, left), words = op.image, op.padding, words_in(op.channels)
    size, stride = height * width * op.channels, op.shape[1]
    x, given, result = k.bind(op.batch * size), k.bind(QPARAM_WORDS) if op.has_qparams else None, k.bind(op.size)

    def image(number: Offset, first_row: Offset, last_row: Offset) -> None:
        low, high, nan_flag = _extremes(k, x, number * size, size)
        scale = given.broadcast(0) if given else at_least((high - low) / MAX_CODE, MIN_SCALE)
        inverse = 1.0 / scale
        zero_point = given.broadcast(1) + _ROUND if given else k.fma(low * -1.0, inverse, _ROUND)

        def store(at: Offset, column: Offset, count: int, values: Vector) -> None:
            codes = at_most(at_least(k.fma(values, inverse, zero_point), _ROUND), _ROUND + MAX_CODE)
            result.store_low_bytes(at + column // CODES_PER_WORD, codes, words_in(count))

        def pixel(y: Offset, across: Offset, source: Offset | None) -> None:
            at = number * stride + (y * op.padded[1] + across) * words

            def vector(column: Offset, count: int) -> None:
                store(at, column, count, k.vector(0.0) if source is None else x.load(source + column, count))

            sweep(k, op.channels, k.lanes, vector)

        def border(y: Offset, start: Offset, stop: Offset) -> None:
            with k.loop(start, stop) as across:
                pixel(y, across, None)

        with k.loop(k.max(first_row, top), k.min(last_row, top + height)) as y:
            with k.loop(0, width) as across:
                pixel(y, across + left, number * size + ((y - top) * width + across) * op.channels)
            for start in (0, left + width) if left else ():
                border(y, start, start + left)
        for start in (0, top + height) if top else ():
            with k.loop(k.max(first_row, start), k.min(last_row, start + top)) as y:
                border(y, 0, op.padded[1])

        def store_qparams() -> None:
            for n, qparam in enumerate((scale + nan_flag, zero_point - _ROUND)):
                result.store(number * stride + (stride - QPARAM_WORDS + n), qparam, 1)

        k.branch(k.less(first_row, 1), store_qparams)

    if op.padded == (1, 1):
        with k.loop(*share(k, op.batch, op.channels)) as row:
            image(row, 0, 1)
    else:
        parts = _MIN_TASKS if least(op.batch) < _MIN_TASKS else 1
        number, own = k.tasks(op.batch, parts)
        image(number, own * op.padded[0] // parts, (own + 1) * op.padded[0] // parts)


def gemm(k: Kernel, op: IntegerProduct, unit: VectorUnit) -> None:
    window, shape = op.window, GemmShape.of_convolution(op.window, words_in(op.channels), op.filters, gap=QPARAM_WORDS)
    # Without VNNI, the widened halves of each operand need registers too, so the tile has fewer rows.
    tile = unit.tile if unit.int8_dot == "vnni" else (unit.tile[0] * 2 // 3, unit.tile[1])
    loops = Gemm(k, shape, choose_schedule(shape, replace(unit, tile=tile), k.knobs))
    factors, results = k.bind(2 * op.filters), Results(k, op)

    def finish(row: Offset, column: Offset, acc: Vector, count: Offset) -> None:
        image = row // (window.result[0] * window.result[1])
        qparams = image * shape.image_stride + (shape.image_stride - QPARAM_WORDS)
        exact = Vector(k, k.op(f"arith.sitofp {_bitcast(acc, 32)} : {_integers(k, 32)} to {k.vector_type}"))
        centred = k.fma(loops.a.broadcast(qparams + 1), factors.load(op.filters + column, count), exact)
        results.finish(row, column, centred * loops.a.broadcast(qparams) * factors.load(column, count), count)

    loops.emit(results, finish, partial(_dot_accumulate, unit), is_exact=True)


def _extremes(k: Kernel, x: Buffer, start: Offset, size: Offset) -> list[Vector]:
    """Returns the minimum and maximum of the values and zero, and a third vector: NaN if any is not finite, else 0."""
    folds: list[Callable[[Vector, Vector], Vector]] = [at_most, at_least, lambda new, total: k.fma(new, 0.0, total)]
    step = _CHAINS * k.lanes
    totals, whole = [k.vector(0.0)] * (len(folds) * _CHAINS), size // step * step

    def take(chain: int, values: Vector) -> None:
        for n, fold in enumerate(folds):
            totals[n * _CHAINS + chain] = fold(values, totals[n * _CHAINS + chain])

    with k.loop(0, whole, step, totals) as at:
        for chain in range(_CHAINS):
            take(chain, x.load(start + at + chain * k.lanes))
    with k.loop(whole, size, k.lanes, totals) as at:
        left = size - at
        take(0, x.load(start + at, min(left, k.lanes) if isinstance(left, int) else left))
    return [k.fold_lanes(reduce(fold, totals[n * _CHAINS :][:_CHAINS]), fold) for n, fold in enumerate(folds)]


def _dot_accumulate(unit: VectorUnit, x: Vector, weights: Vector, acc: Vector) -> Vector:
    """Adds the dot product of each lane's four codes to `acc`. x86's `pmaddubsw` is not used, since it saturates."""
    k, words, total = x.kernel, _integers(x.kernel, 32), _bitcast(acc, 32)
    if unit.int8_dot == "vnni":
        types = f"({words}, {_integers(k, 8)}, {_integers(k, 8)}) -> {words}"
        operands = f"{total}, {_bitcast(x, 8)}, {_bitcast(weights, 8)}"
        total = k.op(f'llvm.call_intrinsic "llvm.x86.{_VPDPBUSD[k.lanes]}"({operands}) : {types}')
    else:
        bits = 16 if unit.int8_dot == "pmaddwd" else 32
        kind = _integers(k, bits)
        for place in range(0, bits, 8):
            operands = f"{_byte(x, place, bits, 'shrui')}, {_byte(weights, place, bits, 'shrsi')}"
            pairs = f'llvm.call_intrinsic "llvm.x86.{_PMADDWD[k.lanes]}"({operands}) : ({kind}, {kind}) -> {words}'
            term = k.op(pairs if bits == 16 else f"arith.muli {operands} : {kind}")
            total = k.op(f"arith.addi {total}, {term} : {words}")
    return Vector(k, k.op(f"vector.bitcast {total} : {words} to {k.vector_type}"))


def _byte(vector: Vector, place: int, bits: int, shift_back: str) -> str:
    """Returns the byte that begins at bit `place` of each integer, extended to the integer's width."""
    k, kind = vector.kernel, _integers(vector.kernel, bits)
    up, down = (k.constant(f"dense<{count}>", kind) for count in (bits - 8 - place, bits - 8))
    return k.op(f"arith.{shift_back} {k.op(f'arith.shli {_bitcast(vector, bits)}, {up} : {kind}')}, {down} : {kind}")


def _bitcast(vector: Vector, bits: int) -> str:
    k = vector.kernel
    return k.op(f"vector.bitcast {vector} : {k.vector_type} to {_integers(k, bits)}")


def _integers(k: Kernel, bits: int) -> str:
    return f"vector<{k.lanes * 32 // bits}xi{bits}>"
