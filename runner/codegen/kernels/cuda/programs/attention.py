"""Computes flash attention."""

# mypy: ignore-errors

import triton
import triton.language as tl

from runner.codegen.kernels.cuda.programs.common import LOG2_E, LOWEST, below, flush, multiply, rounded, wait_for_inputs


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
    # The GPU's exponential has base 2, so each score is multiplied by a constant anyway, which can hold the scale too.
    SCALES_LATE: tl.constexpr = len(masks) == 0 and SCALE > 0 and GEMM_DTYPE == "float16"
    FACTOR: tl.constexpr = LOG2_E * SCALE if SCALES_LATE else LOG2_E
    stop = tl.minimum(keys, first + QUERY_BLOCK + past) if CAUSAL else keys
    for start in range(0, stop, KEY_BLOCK):
        key = start + tl.arange(0, KEY_BLOCK)
        k_block = rounded(read(k, k_layout, batch, head, key[None, :], keys, feature[:, None], FEATURES), GEMM_DTYPE)
        scores = multiply(q_block, k_block, tl.zeros((QUERY_BLOCK, KEY_BLOCK), tl.float32), GEMM_DTYPE)
        if not SCALES_LATE:
            scores *= SCALE
        if len(masks):
            mask = read(masks[0], mask_layout, batch, head, key[None, :], keys, query[:, None], queries)
            scores = (tl.where(mask > FILLS[0], scores, 0.0) if len(FILLS) else scores) + mask
        is_seen = below(key[None, :], keys, KEY_BLOCK)
        if CAUSAL:
            is_seen = is_seen & (key[None, :] <= query[:, None] + past)
        scores = tl.where(is_seen, scores, float("-inf"))

        new_maximum = tl.maximum(maximum, tl.max(scores, 1))
        exps, decay = tl.exp2((scores - new_maximum[:, None]) * FACTOR), tl.exp2((maximum - new_maximum) * FACTOR)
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
