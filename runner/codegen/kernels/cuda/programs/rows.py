"""Normalises or quantizes the rows of a matrix."""

# mypy: ignore-errors

import triton
import triton.language as tl

from runner.codegen.kernels.cuda.programs.common import SCALE_BYTES, below, flush, wait_for_inputs
from runner.codegen.kernels.cuda.programs.epilogue import finish


@triton.jit
def layer_norm(
    x, operands, out, rows, row_strides,
    COLUMNS: tl.constexpr, EPSILON: tl.constexpr, CENTRED: tl.constexpr, EPILOGUE: tl.constexpr,
    HEIGHT: tl.constexpr, BLOCK: tl.constexpr, SPAN: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Normalises HEIGHT rows. The variance is taken about the mean, since E[x*x] - E[x]*E[x] would cancel."""
    row, lanes = tl.program_id(0) * HEIGHT + tl.arange(0, HEIGHT)[:, None], tl.arange(0, BLOCK)[None, :]
    x, is_row = x + row.to(tl.int64) * COLUMNS, below(row, rows, HEIGHT)
    wait_for_inputs(PDL)
    zeros = tl.zeros((HEIGHT, BLOCK), tl.float32)
    sums, squares, earlier_sums, earlier_squares = zeros, zeros, zeros, zeros
    mean = 0.0
    if CENTRED:
        # The mean is taken about this, so that a constant row gives exact zeros.
        first = tl.load(x, is_row, 0.0).to(tl.float32)
        for start in range(0, COLUMNS, BLOCK):
            in_bounds = is_row & below(start + lanes, COLUMNS, BLOCK)
            sums += tl.where(in_bounds, tl.load(x + start + lanes, in_bounds, 0.0).to(tl.float32) - first, 0.0)
            sums, earlier_sums = flush(sums, earlier_sums, start + BLOCK, SPAN)
        mean = first + tl.sum(sums + earlier_sums if SPAN else sums, 1, keep_dims=True) / COLUMNS
    for start in range(0, COLUMNS, BLOCK):
        in_bounds = is_row & below(start + lanes, COLUMNS, BLOCK)
        distance = tl.where(in_bounds, tl.load(x + start + lanes, in_bounds, 0.0).to(tl.float32) - mean, 0.0)
        squares, earlier_squares = flush(squares + distance * distance, earlier_squares, start + BLOCK, SPAN)
    variance = tl.sum(squares + earlier_squares if SPAN else squares, 1, keep_dims=True) / COLUMNS
    scale = 1.0 / tl.sqrt_rn(variance + EPSILON)
    for start in range(0, COLUMNS, BLOCK):
        is_column = below(start + lanes, COLUMNS, BLOCK)
        normal = (tl.load(x + start + lanes, is_row & is_column, 0.0).to(tl.float32) - mean) * scale
        finish(normal, (row, is_row, start + lanes, is_column), operands, out, row_strides, COLUMNS, EPILOGUE)


@triton.jit
def float8_rows(x, out, K: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr):
    """Quantizes one row to float8, with a scale that makes it fill float8's range."""
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    x, out = x + row * K, out + row * (K + SCALE_BYTES)
    wait_for_inputs(PDL)
    maxima, nan_flag = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, K, BLOCK):
        values = tl.load(x + start + lanes, start + lanes < K, 0.0).to(tl.float32)
        maxima, nan_flag = tl.maximum(maxima, tl.abs(values)), nan_flag + values * 0.0
    scale = tl.maximum(tl.max(maxima) / 448.0, 1e-30)
    for start in range(0, K, BLOCK):
        values = tl.load(x + start + lanes, start + lanes < K, 0.0).to(tl.float32)
        tl.store(out + start + lanes, values * (1.0 / scale), start + lanes < K)
    tl.store((out + K).to(tl.pointer_type(tl.float32)), scale + tl.sum(nan_flag))
