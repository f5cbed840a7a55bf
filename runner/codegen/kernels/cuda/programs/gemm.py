"""Computes linear layers and convolutions."""

# mypy: ignore-errors

import triton
import triton.language as tl

from runner.codegen.kernels.cuda.programs.common import SCALE_BYTES, below, flush, multiply, rounded, wait_for_inputs
from runner.codegen.kernels.cuda.programs.epilogue import finish
from runner.codegen.kernels.cuda.programs.window import under_tap, window_at

GROUP_M = tl.constexpr(8)
"""This many M blocks go through the columns together, and so share their weights in L2."""
SCALE_BLOCK = tl.constexpr(64)
"""This many 8-bit weights along K share a scale. See `runner.graph.ops.blocks`."""


@triton.jit
def gemm(
    x, weights, scales, operands, out, M, image, row_strides,
    GROUPS: tl.constexpr, N: tl.constexpr, RUN: tl.constexpr, WINDOW: tl.constexpr, PANEL: tl.constexpr,
    EPILOGUE: tl.constexpr, GEMM_DTYPE: tl.constexpr, SPAN: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PREFETCH: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Computes a linear layer, or with a WINDOW a convolution that gathers the rows of A from the image as it goes.

    With `scales`, the weights are the 8-bit codes of `runner.graph.ops.blocks`.
    """
    K: tl.constexpr = RUN * WINDOW[0] * WINDOW[1] if len(image) else RUN
    PADDED_N: tl.constexpr = (N + PANEL - 1) // PANEL * PANEL
    m_blocks, n_blocks = (M + BLOCK_M - 1) // BLOCK_M, (N + BLOCK_N - 1) // BLOCK_N
    group, tile = tl.program_id(0) // (m_blocks * n_blocks), tl.program_id(0) % (m_blocks * n_blocks)
    first_m, within = tile // (GROUP_M * n_blocks) * GROUP_M, tile % (GROUP_M * n_blocks)
    group_m = tl.minimum(m_blocks - first_m, GROUP_M)
    row = (first_m + within % group_m) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    column = within // group_m * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]

    if len(image):
        top, left, corner = window_at(row, image, WINDOW)
    else:
        corner = row.to(tl.int64)
    x += corner * (RUN + SCALE_BYTES if GEMM_DTYPE == "float8" else GROUPS * RUN) + group * RUN
    if PREFETCH:
        first = within // group_m * BLOCK_N
        own = weights + (group * PADDED_N + first).to(tl.int64) * K
        prefetch(own, tl.minimum(BLOCK_N, PADDED_N - first) * K, PREFETCH)
    weights += (group * PADDED_N + column // PANEL * PANEL).to(tl.int64) * K + column % PANEL * (
        4 if len(scales) else 1
    )
    wait_for_inputs(PDL)
    acc, earlier = tl.zeros((BLOCK_M, BLOCK_N), tl.float32), tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, K, BLOCK_K):
        ks = tl.arange(0, BLOCK_K)
        in_bounds, has_weight = below(row, M, BLOCK_M), below(column, PADDED_N, BLOCK_N)
        if K % BLOCK_K != 0:
            in_bounds = in_bounds & (ks[None, :] < K - start)
            has_weight = has_weight & (ks[:, None] < K - start)
        if len(image) == 0:
            offset = start + ks[None, :]
        else:
            if RUN % BLOCK_K == 0:
                tap, channel = start // RUN, start // BLOCK_K % (RUN // BLOCK_K) * BLOCK_K + ks[None, :]
            else:
                tap, channel = (start + ks[None, :]) // RUN, (start + ks[None, :]) % RUN
            pixel, is_inside = under_tap(top, left, tap, image, WINDOW)
            offset, in_bounds = pixel * (GROUPS * RUN) + channel, in_bounds & is_inside
        a = rounded(tl.load(x + offset, in_bounds, 0.0), GEMM_DTYPE)
        if len(scales):
            k = start + ks[:, None]
            block = (column // PANEL * (K // SCALE_BLOCK) + k // SCALE_BLOCK) * PANEL + column % PANEL
            codes = tl.load(weights + k // 4 * (4 * PANEL) + k % 4, has_weight, 0)
            b = codes.to(tl.float32) * tl.load(scales[0] + block, has_weight, 0.0).to(tl.float32)
        else:
            b = tl.load(weights + (start + ks[:, None]) * PANEL, has_weight, 0.0)
        acc = multiply(a, b, acc, GEMM_DTYPE)
        acc, earlier = flush(acc, earlier, start + BLOCK_K, SPAN)
    if SPAN:
        acc += earlier
    if GEMM_DTYPE == "float8":
        acc *= tl.load((x + RUN).to(tl.pointer_type(tl.float32)), row < M, 0.0)
    place = row, below(row, M, BLOCK_M), group * N + column, below(column, N, BLOCK_N)
    finish(acc, place, operands, out, row_strides, GROUPS * N, EPILOGUE)


@triton.jit
def prefetch(start, count, LINES: tl.constexpr):
    """Prefetches the first LINES lines of 128 bytes into L2, as far as `count` elements reach."""
    line = tl.minimum(tl.arange(0, LINES) * (1024 // start.dtype.element_ty.primitive_bitwidth), count - 1)
    tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [start + line], tl.int32, is_pure=False, pack=1)
