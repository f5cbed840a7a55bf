"""Generates layer and RMS normalisation, which take up to three passes over each row."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from operator import add

from runner.codegen.kernels.cpu.tiles import lane_counts, share, sweep
from runner.codegen.kernels.cpu.tokens import Rows
from runner.codegen.kernels.emitter import Kernel
from runner.codegen.kernels.functions import sqrt
from runner.codegen.kernels.results import Results
from runner.codegen.kernels.values import Buffer, Offset, Vector
from runner.core.targets.cpu import VectorUnit
from runner.graph.ops.normalization import LayerNorm

_CHAINS = 4
_BLOCK_STEPS = 32


def layer_norm(k: Kernel, op: LayerNorm, unit: VectorUnit) -> None:
    x, rows, results = k.bind(op.size), Rows(k, op.rows, skips_padding=op.skips_padding), Results(k, op)

    with k.loop(*share(k, op.rows, op.columns, rows.count)) as number:
        normalize_row(k, op, x, rows[number], results)


def normalize_row(k: Kernel, op: LayerNorm, x: Buffer, row: Offset, results: Results) -> None:
    def average(term: Callable[[Vector], Vector]) -> Vector:
        totals = [k.vector(0.0)] * _CHAINS

        def accumulate(column: Offset, columns: int) -> None:
            for j, count in enumerate(lane_counts(columns, k.lanes)):
                terms = term(x.load(row * op.columns + column + j * k.lanes, count))
                totals[j] += terms if count == k.lanes else k.where(k.first_lanes(count), terms, 0.0)

        sweep(k, op.columns, _CHAINS * k.lanes, accumulate, totals, _BLOCK_STEPS)
        return k.sum_lanes(reduce(add, totals)) / op.columns

    # The variance is taken about the mean, because E[x*x] - E[x]*E[x] cancels when the mean is large.
    # The mean is taken about the first element, so that a constant row gives exact zeros.
    first = x.broadcast(row * op.columns)
    mean = first + average(lambda values: values - first) if op.is_centred else 0.0
    scale = 1.0 / sqrt(average(lambda values: (values - mean) * (values - mean)) + op.epsilon)

    def normalize(column: Offset, count: int) -> None:
        results.finish(row, column, (x.load(row * op.columns + column, count) - mean) * scale, count)

    sweep(k, op.columns, k.lanes, normalize)
