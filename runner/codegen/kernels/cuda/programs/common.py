"""Holds what several of the Triton programs need."""

# mypy: ignore-errors

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

LOWEST = tl.constexpr(-3.4028234663852886e38)
LOG2_E = tl.constexpr(1.4426950408889634)
SCALE_BYTES = tl.constexpr(32)
"""This many bytes follow each row of float8 values, and hold its scale. See `runner.graph.ops.float8`."""


@triton.jit
def wait_for_inputs(PDL: tl.constexpr):
    """Waits for the previous kernel, under programmatic dependent launch. Before this, only weights may be read."""
    if PDL:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def below(index, size, BLOCK: tl.constexpr):
    """Returns `index < size`. If a static size is a whole number of blocks, that is a constant and costs nothing."""
    return tl.full(index.shape, True, tl.int1) if is_multiple(size, BLOCK) else index < size


@triton.constexpr_function
def is_multiple(size, block):
    return isinstance(size, int) and size % block == 0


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
