"""Applies the elementwise functions that follow a kernel, and stores its result."""

# mypy: ignore-errors
# ruff: noqa: RUF005

import triton
import triton.language as tl

from runner.codegen.kernels.cuda import launch
from runner.codegen.kernels.cuda.programs.common import LOG2_E

FUNCTIONS = tl.constexpr(launch.FUNCTIONS)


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
        a = sigmoid(a)
    elif FUNCTION == "gelu":
        a *= normal_cdf(a)
    else:
        tl.static_assert(FUNCTION == "gelu_tanh")
        a *= sigmoid(1.5957691216057308 * (a + 0.044715 * a * a * a))
    return a


@triton.jit
def sigmoid(x):
    """Returns the logistic function. `tl.sigmoid` spends three more instructions on denormals, which 1 + e hides."""
    return 1 / (1 + tl.exp2(-LOG2_E * x))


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
    return tl.where(square < 0.01, near, 2.0 * sigmoid(2.0 * x) - 1.0)
