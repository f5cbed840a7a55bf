"""Computes a group of elementwise ops, views and concatenations. See `runner.graph.ops.elementwise`."""

# mypy: ignore-errors
# ruff: noqa: RUF005

import triton
import triton.language as tl

from runner.codegen.kernels.cuda.programs.common import below, wait_for_inputs
from runner.codegen.kernels.cuda.programs.epilogue import apply, name_of


@triton.jit
def elementwise(
    operands, out, rows, columns, sizes,
    LITERALS: tl.constexpr, STEPS: tl.constexpr, WIDE: tl.constexpr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Runs the STEPS on one tile of the result. They are interpreted as the program is compiled.

    A step is a function and three values. Values are numbered in order: the row, the column, their mask, the operands,
    the sizes, the literals and the steps. With WIDE, indices have 64 bits.
    """
    INDEX: tl.constexpr = tl.int64 if WIDE else tl.int32
    across = (columns + WIDTH - 1) // WIDTH
    row = (tl.program_id(0) // across).to(INDEX) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    column = (tl.program_id(0) % across).to(INDEX) * WIDTH + tl.arange(0, WIDTH)[None, :]
    inside = below(row, rows, HEIGHT) & below(column, columns, WIDTH)
    values = (row, column, inside)
    for n in tl.static_range(len(operands)):
        values = values + (operands[n],)
    for n in tl.static_range(len(sizes)):
        values = values + (tl.full((1, 1), sizes[n], INDEX),)
    for n in tl.static_range(len(LITERALS)):
        values = values + (tl.full((1, 1), LITERALS[n], tl.float32),)
    wait_for_inputs(PDL)
    for n in tl.static_range(len(STEPS)):
        values = values + (step(name_of(STEPS[n][0]), values[STEPS[n][1]], values[STEPS[n][2]], values[STEPS[n][3]]),)
    tl.store(out + row * columns + column, values[len(values) - 1], inside)


@triton.jit
def step(FUNCTION: tl.constexpr, a, b, c):
    if FUNCTION == "load":
        result = tl.load(a + tl.broadcast_to(b, c.shape), c, 0.0).to(tl.float32)
    elif FUNCTION == "where":
        result = tl.where(a, b, c)
    elif FUNCTION == "quotient":
        result = a // b
    elif FUNCTION == "remainder":
        result = a % b
    elif FUNCTION == "less":
        result = a < b
    elif FUNCTION == "not_less":
        result = a >= b
    elif FUNCTION == "both":
        result = a & b
    else:
        result = apply(FUNCTION, a, b)
    return result
