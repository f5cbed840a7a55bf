"""Holds the Triton programs. Each takes its buffers, then sizes that may be dynamic, and then `tl.constexpr`s.

An optional buffer is a tuple of one or none. Accumulators are float32, whatever the buffers hold.
"""

# mypy: ignore-errors
# ruff: noqa: RUF005

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from runner.codegen.kernels.cuda import launch

FUNCTIONS = tl.constexpr(launch.FUNCTIONS)
GROUP_M = tl.constexpr(8)
"""This many M blocks go through the columns together, and so share their weights in L2."""
SCALE_BYTES = tl.constexpr(32)
"""This many bytes follow each row of float8 values, and hold its scale. See `runner.graph.ops.float8`."""
SCALE_BLOCK = tl.constexpr(64)
"""This many 8-bit weights along K share a scale. See `runner.graph.ops.blocks`."""
LOWEST = tl.constexpr(-3.4028234663852886e38)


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
        in_bounds, has_weight = row < M, column < PADDED_N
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
    place = row, row < M, group * N + column, column < N
    finish(acc, place, operands, out, row_strides, GROUPS * N, EPILOGUE)


@triton.jit
def attention(
    q, k, v, masks, out, heads, queries, keys, past, q_layout, k_layout, v_layout, mask_layout,
    FEATURES: tl.constexpr, OUTPUTS: tl.constexpr, SCALE: tl.constexpr, CAUSAL: tl.constexpr,
    GEMM_DTYPE: tl.constexpr, FILLS: tl.constexpr, GUARDED: tl.constexpr, SPAN: tl.constexpr,
    QUERY_BLOCK: tl.constexpr, KEY_BLOCK: tl.constexpr, FEATURE_BLOCK: tl.constexpr, OUTPUT_BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """Computes flash attention for a block of queries, taking the keys a block at a time with an online softmax.

    FILLS is empty, or holds the mask value at which a score is replaced. See `runner.graph.ops.attention.Attention`.
    """
    blocks = (queries + QUERY_BLOCK - 1) // QUERY_BLOCK
    first, pair = tl.program_id(0) % blocks * QUERY_BLOCK, tl.program_id(0) // blocks
    batch, head = (pair // heads).to(tl.int64), (pair % heads).to(tl.int64)
    query, feature, output = first + tl.arange(0, QUERY_BLOCK), tl.arange(0, FEATURE_BLOCK), tl.arange(0, OUTPUT_BLOCK)
    wait_for_inputs(PDL)
    q_block = rounded(read(q, q_layout, batch, head, query[:, None], queries, feature[None, :], FEATURES), GEMM_DTYPE)

    maximum, weight = tl.full((QUERY_BLOCK,), LOWEST, tl.float32), tl.zeros((QUERY_BLOCK,), tl.float32)
    acc = tl.zeros((QUERY_BLOCK, OUTPUT_BLOCK), tl.float32)
    earlier, earlier_weight = acc, weight
    CLAMPS: tl.constexpr = len(masks) > 0 and GEMM_DTYPE != "float16"  # Values that fit float16 cannot overflow.
    stop = tl.minimum(keys, first + QUERY_BLOCK + past) if CAUSAL else keys
    for start in range(0, stop, KEY_BLOCK):
        key = start + tl.arange(0, KEY_BLOCK)
        k_block = rounded(read(k, k_layout, batch, head, key[None, :], keys, feature[:, None], FEATURES), GEMM_DTYPE)
        scores = multiply(q_block, k_block, tl.zeros((QUERY_BLOCK, KEY_BLOCK), tl.float32), GEMM_DTYPE) * SCALE
        if len(masks):
            mask = read(masks[0], mask_layout, batch, head, key[None, :], keys, query[:, None], queries)
            scores = (tl.where(mask > FILLS[0], scores, 0.0) if len(FILLS) else scores) + mask
        is_seen = (key[None, :] < keys) & (key[None, :] <= query[:, None] + past) if CAUSAL else key[None, :] < keys
        scores = tl.where(is_seen, scores, float("-inf"))

        new_maximum = tl.maximum(maximum, tl.max(scores, 1))
        exps, decay = tl.exp(scores - new_maximum[:, None]), tl.exp(maximum - new_maximum)
        values = rounded(read(v, v_layout, batch, head, key[:, None], stop, output[None, :], OUTPUTS), GEMM_DTYPE)
        acc = multiply(rounded(exps, GEMM_DTYPE), values, decayed(acc, decay, CLAMPS), GEMM_DTYPE)
        maximum, weight = new_maximum, weight * decay + tl.sum(exps, 1)
        if SPAN:
            acc, earlier = flush(acc, decayed(earlier, decay, CLAMPS), start + KEY_BLOCK, SPAN)
            weight, earlier_weight = flush(weight, earlier_weight * decay, start + KEY_BLOCK, SPAN)
    if SPAN:
        acc, weight = acc + earlier, weight + earlier_weight

    out += ((batch * queries + query[:, None]) * heads + head) * OUTPUTS + output[None, :]
    acc /= tl.where(weight == 0, 1.0, weight)[:, None]
    if GUARDED:
        acc = tl.where(weight[:, None] > 0, acc, 0.0)
    tl.store(out, acc, (query[:, None] < queries) & (output[None, :] < OUTPUTS))


@triton.jit
def layer_norm(
    x, operands, out, row_strides,
    COLUMNS: tl.constexpr, EPSILON: tl.constexpr, CENTRED: tl.constexpr, EPILOGUE: tl.constexpr,
    BLOCK: tl.constexpr, SPAN: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Normalises one row. The variance is taken about the mean, since E[x*x] - E[x]*E[x] would cancel."""
    row, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    x += row.to(tl.int64) * COLUMNS
    wait_for_inputs(PDL)
    zeros = tl.zeros((BLOCK,), tl.float32)
    sums, squares, earlier_sums, earlier_squares = zeros, zeros, zeros, zeros
    mean = 0.0
    if CENTRED:
        first = tl.load(x).to(tl.float32)  # The mean is taken about this, so that a constant row gives exact zeros.
        for start in range(0, COLUMNS, BLOCK):
            in_bounds = start + lanes < COLUMNS
            sums += tl.where(in_bounds, tl.load(x + start + lanes, in_bounds, 0.0).to(tl.float32) - first, 0.0)
            sums, earlier_sums = flush(sums, earlier_sums, start + BLOCK, SPAN)
        mean = first + tl.sum(sums + earlier_sums if SPAN else sums) / COLUMNS
    for start in range(0, COLUMNS, BLOCK):
        in_bounds = start + lanes < COLUMNS
        distance = tl.where(in_bounds, tl.load(x + start + lanes, in_bounds, 0.0).to(tl.float32) - mean, 0.0)
        squares, earlier_squares = flush(squares + distance * distance, earlier_squares, start + BLOCK, SPAN)
    scale = 1.0 / tl.sqrt_rn(tl.sum(squares + earlier_squares if SPAN else squares) / COLUMNS + EPSILON)
    for start in range(0, COLUMNS, BLOCK):
        in_bounds = start + lanes < COLUMNS
        normal = (tl.load(x + start + lanes, in_bounds, 0.0).to(tl.float32) - mean) * scale
        finish(normal, (row, row >= 0, start + lanes, in_bounds), operands, out, row_strides, COLUMNS, EPILOGUE)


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


@triton.jit
def sliding_window(
    x, taps, operands, out, rows, image, row_strides,
    CHANNELS: tl.constexpr, WINDOW: tl.constexpr, EPILOGUE: tl.constexpr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Computes a depthwise convolution, or a max pool if `taps` is empty."""
    across = (CHANNELS + WIDTH - 1) // WIDTH
    row = tl.program_id(0) // across * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    channel = tl.program_id(0) % across * WIDTH + tl.arange(0, WIDTH)[None, :]
    is_result = (row < rows) & (channel < CHANNELS)
    NEUTRAL: tl.constexpr = 0.0 if len(taps) else float("-inf")
    total = tl.full((HEIGHT, WIDTH), NEUTRAL, tl.float32)
    top, left, corner = window_at(row, image, WINDOW)
    x += corner * CHANNELS + channel
    wait_for_inputs(PDL)
    for tap in tl.range(WINDOW[0] * WINDOW[1], loop_unroll_factor=min(9, WINDOW[0] * WINDOW[1])):
        pixel, is_inside = under_tap(top, left, tap, image, WINDOW)
        values = tl.load(x + pixel * CHANNELS, is_result & is_inside, NEUTRAL).to(tl.float32)
        if len(taps):
            total += values * tl.load(taps[0] + tap * CHANNELS + channel, channel < CHANNELS, 0.0)
        else:
            total = tl.maximum(total, values, tl.PropagateNan.ALL)
    finish(total, (row, row < rows, channel, channel < CHANNELS), operands, out, row_strides, CHANNELS, EPILOGUE)


@triton.jit
def wait_for_inputs(PDL: tl.constexpr):
    """Waits for the previous kernel, under programmatic dependent launch. Before this, only weights may be read."""
    if PDL:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def prefetch(start, count, LINES: tl.constexpr):
    """Prefetches the first LINES lines of 128 bytes into L2, as far as `count` elements reach."""
    line = tl.minimum(tl.arange(0, LINES) * (1024 // start.dtype.element_ty.primitive_bitwidth), count - 1)
    tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [start + line], tl.int32, is_pure=False, pack=1)


@triton.jit
def window_at(row, image, WINDOW: tl.constexpr):
    """Returns the top and left of a result pixel's window, and the index of the pixel there, which may be padding.

    `image` is the input's height and width, then the result's. WINDOW is pairs of size, stride, padding and dilation.
    """
    top, left = row // image[3] % image[2] * WINDOW[2] - WINDOW[4], row % image[3] * WINDOW[3] - WINDOW[5]
    return top, left, ((row // (image[2] * image[3])).to(tl.int64) * image[0] + top) * image[1] + left


@triton.jit
def under_tap(top, left, tap, image, WINDOW: tl.constexpr):
    """Returns how many pixels past the window's corner a tap lies, and whether that is inside the image."""
    down, across = tap // WINDOW[1] * WINDOW[6], tap % WINDOW[1] * WINDOW[7]
    is_inside = (top >= -down) & (top < image[0] - down) & (left >= -across) & (left < image[1] - across)
    return down * image[1] + across, is_inside


@triton.jit
def read(buffer, layout, batch, head, position, positions, last, lasts):
    """Loads a block of a view. The layout is its offset, its four strides, and how many query heads share a head."""
    start = buffer + layout[0] + batch * layout[1] + head // layout[5] * layout[2]
    address = start + position.to(tl.int64) * layout[3] + last * layout[4]
    return tl.load(address, (position < positions) & (last < lasts), 0.0)


@triton.jit
def decayed(acc, decay, CLAMPS: tl.constexpr):
    """Rescales an accumulator to a new maximum, as `runner.codegen.kernels.softmax.decayed` does."""
    if CLAMPS:
        high = tl.where(decay > 0, float("inf"), -LOWEST)[:, None]
        acc = tl.minimum(tl.maximum(acc, -high, tl.PropagateNan.ALL), high, tl.PropagateNan.ALL)
    return acc * decay[:, None]


@triton.jit
def flush(acc, earlier, done, SPAN: tl.constexpr):
    """Moves an accumulator into `earlier` after every SPAN terms, so that a long sum is taken in blocks.

    That takes a second set of registers, so a short sum has a SPAN of 0, and is left alone.
    """
    if SPAN:  # noqa: SIM102  (The outer test is made as the program is compiled.)
        if done % SPAN == 0:
            acc, earlier = tl.zeros_like(acc), earlier + acc
    return acc, earlier


@triton.jit
def multiply(left, right, acc, GEMM_DTYPE: tl.constexpr):
    return tl.dot(left, right, acc, "tf32" if GEMM_DTYPE == "tf32" else "ieee")


@triton.jit
def rounded(x, GEMM_DTYPE: tl.constexpr):
    """Rounds a GEMM's operand. Tensor cores truncate 13 bits for TF32, which would shrink every layer's result."""
    if GEMM_DTYPE == "float16":
        x = x.to(tl.float16)
    elif GEMM_DTYPE == "bfloat16":
        x = x.to(tl.bfloat16)
    elif GEMM_DTYPE == "tf32":
        x = tl.where(tl.abs(x) < -LOWEST, (x.to(tl.int32, bitcast=True) + 0x1000).to(tl.float32, bitcast=True), x)
    return x


@triton.jit
def finish(result, place, operands, out, row_strides, COLUMNS: tl.constexpr, EPILOGUE: tl.constexpr):
    """Applies EPILOGUE and stores. It lists whether each operand varies by row and column, then literals and steps."""
    row, is_row, column, is_column = place
    row, values = row.to(tl.int64), (result,)
    for n in tl.static_range(len(operands)):
        # A bias that is loaded as one row leaves the registers to the accumulators.
        if not EPILOGUE[0][n][1]:
            operand = tl.load(operands[n] + row * row_strides[n], is_row, 0.0)
        elif not EPILOGUE[0][n][0]:
            operand = tl.load(operands[n] + column, is_column, 0.0)
        else:
            operand = tl.load(operands[n] + row * row_strides[n] + column, is_row & is_column, 0.0)
        values = values + (operand.to(tl.float32),)
    for n in tl.static_range(len(EPILOGUE[1])):
        values = values + (tl.full(result.shape, EPILOGUE[1][n], tl.float32),)
    for n in tl.static_range(len(EPILOGUE[2])):
        result = apply(name_of(EPILOGUE[2][n][0]), values[EPILOGUE[2][n][1]], values[EPILOGUE[2][n][2]])
        values = values + (result,)
    tl.store(out + row * COLUMNS + column, result, is_row & is_column)


@triton.constexpr_function
def name_of(function):
    return FUNCTIONS.value[function]


@triton.jit
def apply(FUNCTION: tl.constexpr, a, b):
    """Computes one of `runner.graph.ops.epilogue.TORCH_FUNCTIONS`. A function of one argument ignores `b`."""
    if FUNCTION == "add":
        a += b
    elif FUNCTION == "sub":
        a -= b
    elif FUNCTION == "mul":
        a *= b
    elif FUNCTION == "div":
        a = tl.div_rn(a, b)
    elif FUNCTION == "at_least":
        a = tl.maximum(a, b, tl.PropagateNan.ALL)
    elif FUNCTION == "at_most":
        a = tl.minimum(a, b, tl.PropagateNan.ALL)
    elif FUNCTION == "leaky_relu":
        a = tl.where(a > 0, a, a * b)
    elif FUNCTION == "erf":
        a = tl.erf(a)
    elif FUNCTION == "tanh":
        a = tanh(a)
    elif FUNCTION == "sigmoid":
        a = tl.sigmoid(a)
    elif FUNCTION == "gelu":
        a *= normal_cdf(a)
    else:
        tl.static_assert(FUNCTION == "gelu_tanh")
        a *= tl.sigmoid(1.5957691216057308 * (a + 0.044715 * a * a * a))
    return a


@triton.jit
def normal_cdf(x):
    """Returns the normal CDF within 7e-7, by a minimax fit of the log tail. `tl.erf` takes 3 times the instructions."""
    s = tl.abs(x)
    slope = 1.15107018 + s * (0.459368102 + s * (0.052388198 - s * (7.30075866e-3 - s * 5.02886059e-4)))
    tail = tl.exp2(-1 - s * slope)
    return tl.where(x > 0, 1 - tail, tail)


@triton.jit
def tanh(x):
    """Returns tanh(x). Near zero the sigmoid form would cancel, and three terms of the series are exact there."""
    square = x * x
    near = x * (1.0 - square * (1.0 / 3.0 - square * (2.0 / 15.0)))
    return tl.where(square < 0.01, near, 2.0 * tl.sigmoid(2.0 * x) - 1.0)
