"""Generates layer and RMS normalisation, with a workgroup for each row."""

from __future__ import annotations

import operator
from collections.abc import Callable

from runner.codegen.kernels.functions import sqrt
from runner.codegen.kernels.results import Results
from runner.codegen.kernels.summation import summing_loop
from runner.codegen.kernels.values import Vector, ceil_div
from runner.codegen.kernels.vulkan.shader import LANES, THREADS, Shader, reduce_group
from runner.graph.ops.normalization import LayerNorm

_MIN_THREADS = 32


def layer_norm(k: Shader, op: LayerNorm) -> None:
    x, results = k.bind(op.size), Results(k, op)
    threads = min(THREADS, max(_MIN_THREADS, 1 << (ceil_div(op.columns, LANES) - 1).bit_length()))
    (row,), thread = k.workgroups(op.rows, threads=threads)
    columns = (thread * LANES, op.columns, threads * LANES)

    def average(term: Callable[[Vector], Vector]) -> Vector:
        totals = [k.vector(0.0)]
        with summing_loop(k, *columns, totals) as column:
            count = k.lanes_from(column, op.columns)
            terms = term(x.load(row * op.columns + column, count))
            totals[0] += terms if count == LANES else k.where(k.first_lanes(count), terms, 0.0)
        return k.sum_lanes(reduce_group(k, thread, totals[0], operator.add)) / op.columns

    first = x.broadcast(row * op.columns)  # The mean is taken about this, so that a constant row gives exact zeros.
    mean = first + average(lambda values: values - first) if op.is_centred else 0.0
    scale = 1.0 / sqrt(average(lambda values: (values - mean) * (values - mean)) + op.epsilon)
    with k.loop(*columns) as column:
        count = k.lanes_from(column, op.columns)
        results.finish(row, column, (x.load(row * op.columns + column, count) - mean) * scale, count)
