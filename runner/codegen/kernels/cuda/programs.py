"""The Triton programs. Each takes its buffers, then sizes that may be dynamic, and then constants in capitals.

An optional buffer is a tuple of one or none. Sums are float32, whatever the buffers hold.
"""

# mypy: ignore-errors
# ruff: noqa: RUF005

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from runner.codegen.kernels.cuda import launch

FUNCTIONS = tl.constexpr(launch.FUNCTIONS)
BAND = tl.constexpr(8)
"""Row blocks that go through the columns together, and so share their weights in L2."""
SCALE_BYTES = tl.constexpr(32)
"""They follow each row of float8 values. See `runner.graph.ops.float8`."""
LOWEST = tl.constexpr(-3.4028234663852886e38)


@triton.jit
def product(
    x, weights, operands, out, rows, image, row_strides,
    GROUPS: tl.constexpr, COLUMNS: tl.constexpr, RUN: tl.constexpr, WINDOW: tl.constexpr, PANEL: tl.constexpr,
    EPILOGUE: tl.constexpr, PRODUCTS: tl.constexpr, SPAN: tl.constexpr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, STEP: tl.constexpr, PREFETCH: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """A linear layer, or with a WINDOW a convolution that gathers its rows from the image as it goes."""
    DEPTH: tl.constexpr = RUN * WINDOW[0] * WINDOW[1] if len(image) else RUN
    PADDED: tl.constexpr = (COLUMNS + PANEL - 1) // PANEL * PANEL
    down, across = (rows + HEIGHT - 1) // HEIGHT, (COLUMNS + WIDTH - 1) // WIDTH
    group, tile = tl.program_id(0) // (down * across), tl.program_id(0) % (down * across)
    band, within = tile // (BAND * across) * BAND, tile % (BAND * across)
    deep = tl.minimum(down - band, BAND)
    row = (band + within % deep) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    column = within // deep * WIDTH + tl.arange(0, WIDTH)[None, :]

    if len(image):
        top, left, corner = window_at(row, image, WINDOW)
    else:
        corner = row.to(tl.int64)
    x += corner * (RUN + SCALE_BYTES if PRODUCTS == "float8" else GROUPS * RUN) + group * RUN
    if PREFETCH:
        first = within // deep * WIDTH
        own = weights + (group * PADDED + first).to(tl.int64) * DEPTH
        prefetch(own, tl.minimum(WIDTH, PADDED - first) * DEPTH, PREFETCH)
    weights += (group * PADDED + column // PANEL * PANEL).to(tl.int64) * DEPTH + column % PANEL
    wait_for_inputs(CHAINED)
    total, earlier = tl.zeros((HEIGHT, WIDTH), tl.float32), tl.zeros((HEIGHT, WIDTH), tl.float32)
    for start in range(0, DEPTH, STEP):
        steps = tl.arange(0, STEP)
        is_there, has_weight = row < rows, column < PADDED
        if DEPTH % STEP != 0:
            is_there, has_weight = (
                is_there & (steps[None, :] < DEPTH - start),
                has_weight & (steps[:, None] < DEPTH - start),
            )
        if len(image) == 0:
            offset = start + steps[None, :]
        else:
            if RUN % STEP == 0:
                tap, channel = start // RUN, start // STEP % (RUN // STEP) * STEP + steps[None, :]
            else:
                tap, channel = (start + steps[None, :]) // RUN, (start + steps[None, :]) % RUN
            pixel, is_inside = under_tap(top, left, tap, image, WINDOW)
            offset, is_there = pixel * (GROUPS * RUN) + channel, is_there & is_inside
        inputs = rounded(tl.load(x + offset, is_there, 0.0), PRODUCTS)
        total = multiply(inputs, tl.load(weights + (start + steps[:, None]) * PANEL, has_weight, 0.0), total, PRODUCTS)
        total, earlier = set_aside(total, earlier, start + STEP, SPAN)
    if SPAN:
        total += earlier
    if PRODUCTS == "float8":
        total *= tl.load((x + RUN).to(tl.pointer_type(tl.float32)), row < rows, 0.0)
    place = row, row < rows, group * COLUMNS + column, column < COLUMNS
    finish(total, place, operands, out, row_strides, GROUPS * COLUMNS, EPILOGUE)


@triton.jit
def attention(
    q, k, v, masks, out, heads, queries, keys, q_at, k_at, v_at, mask_at,
    FEATURES: tl.constexpr, OUTPUTS: tl.constexpr, SCALE: tl.constexpr, CAUSAL: tl.constexpr,
    PRODUCTS: tl.constexpr, FILLS: tl.constexpr, GUARDED: tl.constexpr, SPAN: tl.constexpr,
    QUERY_BLOCK: tl.constexpr, KEY_BLOCK: tl.constexpr, FEATURE_BLOCK: tl.constexpr, OUTPUT_BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
):  # fmt: skip
    """Flash attention: a block of queries meets the keys a block at a time, with a running softmax.

    FILLS is empty, or holds the mask value at which a score is replaced. See `runner.graph.ops.attention.Attention`.
    """
    blocks = (queries + QUERY_BLOCK - 1) // QUERY_BLOCK
    first, pair = tl.program_id(0) % blocks * QUERY_BLOCK, tl.program_id(0) // blocks
    batch, head = (pair // heads).to(tl.int64), (pair % heads).to(tl.int64)
    query, feature, output = first + tl.arange(0, QUERY_BLOCK), tl.arange(0, FEATURE_BLOCK), tl.arange(0, OUTPUT_BLOCK)
    wait_for_inputs(CHAINED)
    asking = rounded(read(q, q_at, batch, head, query[:, None], queries, feature[None, :], FEATURES), PRODUCTS)

    peak, weight = tl.full((QUERY_BLOCK,), LOWEST, tl.float32), tl.zeros((QUERY_BLOCK,), tl.float32)
    total = tl.zeros((QUERY_BLOCK, OUTPUT_BLOCK), tl.float32)
    earlier, earlier_weight = total, weight
    CLAMPS: tl.constexpr = len(masks) > 0 and PRODUCTS != "float16"  # Values that fit float16 cannot overflow.
    stop = tl.minimum(keys, first + QUERY_BLOCK) if CAUSAL else keys
    for start in range(0, stop, KEY_BLOCK):
        key = start + tl.arange(0, KEY_BLOCK)
        offered = rounded(read(k, k_at, batch, head, key[None, :], keys, feature[:, None], FEATURES), PRODUCTS)
        scores = multiply(asking, offered, tl.zeros((QUERY_BLOCK, KEY_BLOCK), tl.float32), PRODUCTS) * SCALE
        if len(masks):
            mask = read(masks[0], mask_at, batch, head, key[None, :], keys, query[:, None], queries)
            scores = (tl.where(mask > FILLS[0], scores, 0.0) if len(FILLS) else scores) + mask
        is_seen = (key[None, :] < keys) & (key[None, :] <= query[:, None]) if CAUSAL else key[None, :] < keys
        scores = tl.where(is_seen, scores, float("-inf"))

        higher = tl.maximum(peak, tl.max(scores, 1))
        shares, decay = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        values = rounded(read(v, v_at, batch, head, key[:, None], stop, output[None, :], OUTPUTS), PRODUCTS)
        total = multiply(rounded(shares, PRODUCTS), values, decayed(total, decay, CLAMPS), PRODUCTS)
        peak, weight = higher, weight * decay + tl.sum(shares, 1)
        if SPAN:
            total, earlier = set_aside(total, decayed(earlier, decay, CLAMPS), start + KEY_BLOCK, SPAN)
            weight, earlier_weight = set_aside(weight, earlier_weight * decay, start + KEY_BLOCK, SPAN)
    if SPAN:
        total, weight = total + earlier, weight + earlier_weight

    out += ((batch * queries + query[:, None]) * heads + head) * OUTPUTS + output[None, :]
    total /= tl.where(weight == 0, 1.0, weight)[:, None]
    if GUARDED:
        total = tl.where(weight[:, None] > 0, total, 0.0)
    tl.store(out, total, (query[:, None] < queries) & (output[None, :] < OUTPUTS))


@triton.jit
def layer_norm(
    x, operands, out, row_strides,
    COLUMNS: tl.constexpr, EPSILON: tl.constexpr, CENTRED: tl.constexpr, EPILOGUE: tl.constexpr,
    BLOCK: tl.constexpr, SPAN: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """A program for each row. The variance is taken about the mean, since E[x*x] - E[x]*E[x] would cancel."""
    row, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    x += row.to(tl.int64) * COLUMNS
    wait_for_inputs(CHAINED)
    zeros = tl.zeros((BLOCK,), tl.float32)
    sums, squares, earlier_sums, earlier_squares = zeros, zeros, zeros, zeros
    mean = 0.0
    if CENTRED:
        first = tl.load(x).to(tl.float32)  # The mean is taken about this, so that a constant row gives exact zeros.
        for start in range(0, COLUMNS, BLOCK):
            is_there = start + lanes < COLUMNS
            sums += tl.where(is_there, tl.load(x + start + lanes, is_there, 0.0).to(tl.float32) - first, 0.0)
            sums, earlier_sums = set_aside(sums, earlier_sums, start + BLOCK, SPAN)
        mean = first + tl.sum(sums + earlier_sums if SPAN else sums) / COLUMNS
    for start in range(0, COLUMNS, BLOCK):
        is_there = start + lanes < COLUMNS
        distance = tl.where(is_there, tl.load(x + start + lanes, is_there, 0.0).to(tl.float32) - mean, 0.0)
        squares, earlier_squares = set_aside(squares + distance * distance, earlier_squares, start + BLOCK, SPAN)
    scale = 1.0 / tl.sqrt_rn(tl.sum(squares + earlier_squares if SPAN else squares) / COLUMNS + EPSILON)
    for start in range(0, COLUMNS, BLOCK):
        is_there = start + lanes < COLUMNS
        normal = (tl.load(x + start + lanes, is_there, 0.0).to(tl.float32) - mean) * scale
        finish(normal, (row, row >= 0, start + lanes, is_there), operands, out, row_strides, COLUMNS, EPILOGUE)


@triton.jit
def float8_rows(x, out, DEPTH: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr):
    """A program for each row, which it scales to fill float8's range."""
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    x, out = x + row * DEPTH, out + row * (DEPTH + SCALE_BYTES)
    wait_for_inputs(CHAINED)
    peaks, poison = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, DEPTH, BLOCK):
        values = tl.load(x + start + lanes, start + lanes < DEPTH, 0.0).to(tl.float32)
        peaks, poison = tl.maximum(peaks, tl.abs(values)), poison + values * 0.0
    scale = tl.maximum(tl.max(peaks) / 448.0, 1e-30)
    for start in range(0, DEPTH, BLOCK):
        values = tl.load(x + start + lanes, start + lanes < DEPTH, 0.0).to(tl.float32)
        tl.store(out + start + lanes, values * (1.0 / scale), start + lanes < DEPTH)
    tl.store((out + DEPTH).to(tl.pointer_type(tl.float32)), scale + tl.sum(poison))


@triton.jit
def slide(
    x, taps, operands, out, rows, image, row_strides,
    CHANNELS: tl.constexpr, WINDOW: tl.constexpr, EPILOGUE: tl.constexpr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """A depthwise convolution, or with no taps a max pool."""
    across = (CHANNELS + WIDTH - 1) // WIDTH
    row = tl.program_id(0) // across * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    channel = tl.program_id(0) % across * WIDTH + tl.arange(0, WIDTH)[None, :]
    is_result = (row < rows) & (channel < CHANNELS)
    NEUTRAL: tl.constexpr = 0.0 if len(taps) else float("-inf")
    total = tl.full((HEIGHT, WIDTH), NEUTRAL, tl.float32)
    top, left, corner = window_at(row, image, WINDOW)
    x += corner * CHANNELS + channel
    wait_for_inputs(CHAINED)
    for tap in tl.range(WINDOW[0] * WINDOW[1], loop_unroll_factor=min(9, WINDOW[0] * WINDOW[1])):
        pixel, is_inside = under_tap(top, left, tap, image, WINDOW)
        values = tl.load(x + pixel * CHANNELS, is_result & is_inside, NEUTRAL).to(tl.float32)
        if len(taps):
            total += values * tl.load(taps[0] + tap * CHANNELS + channel, channel < CHANNELS, 0.0)
        else:
            total = tl.maximum(total, values, tl.PropagateNan.ALL)
    finish(total, (row, row < rows, channel, channel < CHANNELS), operands, out, row_strides, CHANNELS, EPILOGUE)


@triton.jit
def wait_for_inputs(CHAINED: tl.constexpr):
    """On Hopper a kernel may start while the one before still runs. Until this returns, it may only read weights."""
    if CHAINED:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def prefetch(start, count, LINES: tl.constexpr):
    """Asks L2 for the first LINES lines of 128 bytes, as far as `count` elements reach."""
    line = tl.minimum(tl.arange(0, LINES) * (1024 // start.dtype.element_ty.primitive_bitwidth), count - 1)
    tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [start + line], tl.int32, is_pure=False, pack=1)


@triton.jit
def window_at(row, image, WINDOW: tl.constexpr):
    """The top and left of a result pixel's window, and the number of the pixel there, which may lie outside.

    `image` is its height and width, then the result's. WINDOW is pairs of size, stride, padding and dilation.
    """
    top, left = row // image[3] % image[2] * WINDOW[2] - WINDOW[4], row % image[3] * WINDOW[3] - WINDOW[5]
    return top, left, ((row // (image[2] * image[3])).to(tl.int64) * image[0] + top) * image[1] + left


@triton.jit
def under_tap(top, left, tap, image, WINDOW: tl.constexpr):
    """How many pixels past the window's corner a tap lies, and whether that is in the image."""
    down, across = tap // WINDOW[1] * WINDOW[6], tap % WINDOW[1] * WINDOW[7]
    is_inside = (top >= -down) & (top < image[0] - down) & (left >= -across) & (left < image[1] - across)
    return down * image[1] + across, is_inside


@triton.jit
def read(buffer, at, batch, head, position, positions, last, lasts):
    """A block of a view, whose layout is its offset, its four strides, and the heads that share each of its own."""
    start = buffer + at[0] + batch * at[1] + head // at[5] * at[2]
    return tl.load(start + position.to(tl.int64) * at[3] + last * at[4], (position < positions) & (last < lasts), 0.0)


@triton.jit
def decayed(total, decay, CLAMPS: tl.constexpr):
    """The GPU's version of `runner.codegen.kernels.softmax.decayed`."""
    if CLAMPS:
        high = tl.where(decay > 0, float("inf"), -LOWEST)[:, None]
        total = tl.minimum(tl.maximum(total, -high, tl.PropagateNan.ALL), high, tl.PropagateNan.ALL)
    return total * decay[:, None]


@triton.jit
def set_aside(total, earlier, done, SPAN: tl.constexpr):
    """Moves a running total into `earlier` after every SPAN terms, so that a long sum is taken in blocks.

    That takes a second set of registers, so a short sum has a SPAN of 0, and is left alone.
    """
    if SPAN:  # noqa: SIM102  (The outer test is made as the program is compiled.)
        if done % SPAN == 0:
            total, earlier = tl.zeros_like(total), earlier + total
    return total, earlier


@triton.jit
def multiply(left, right, total, PRODUCTS: tl.constexpr):
    return tl.dot(left, right, total, "tf32" if PRODUCTS == "tf32" else "ieee")


@triton.jit
def rounded(x, PRODUCTS: tl.constexpr):
    """For TF32 it adds half of the 13 bits that tensor cores cut off. Else every layer's result would shrink."""
    if PRODUCTS == "float16":
        x = x.to(tl.float16)
    elif PRODUCTS == "bfloat16":
        x = x.to(tl.bfloat16)
    elif PRODUCTS == "tf32":
        x = tl.where(tl.abs(x) < -LOWEST, (x.to(tl.int32, bitcast=True) + 0x1000).to(tl.float32, bitcast=True), x)
    return x


@triton.jit
def finish(result, place, operands, out, row_strides, COLUMNS: tl.constexpr, EPILOGUE: tl.constexpr):
    """Stores through an EPILOGUE: whether each operand varies by row and by column, the literals, and the steps."""
    row, is_row, column, is_column = place
    row, values = row.to(tl.int64), (result,)
    for n in tl.static_range(len(operands)):
        # A bias that is loaded as one row leaves the registers to the sums.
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
    """The GPU's versions of `runner.graph.ops.epilogue.TORCH_FUNCTIONS`. One of a single argument ignores `b`."""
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
        a *= normal_share_below(a)
    else:
        tl.static_assert(FUNCTION == "gelu_tanh")
        a *= tl.sigmoid(1.5957691216057308 * (a + 0.044715 * a * a * a))
    return a


@triton.jit
def normal_share_below(x):
    """Within 7e-7, by a minimax fit of the tail's logarithm. `tl.erf` takes three times the instructions."""
    s = tl.abs(x)
    tail = tl.exp2(
        -1 - s * (1.15107018 + s * (0.459368102 + s * (0.052388198 - s * (7.30075866e-3 - s * 5.02886059e-4))))
    )
    return tl.where(x > 0, 1 - tail, tail)


@triton.jit
def tanh(x):
    """Near zero the quotient would cancel, and three terms of the series are exact there."""
    square = x * x
    near = x * (1.0 - square * (1.0 / 3.0 - square * (2.0 / 15.0)))
    return tl.where(square < 0.01, near, 2.0 * tl.sigmoid(2.0 * x) - 1.0)
