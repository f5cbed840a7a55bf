"""Builds elementary functions on vectors from additions, multiplications and one division.

MLIR's own approximations are slower, and call out to scalar code on processors without FMA.
The coefficients are minimax fits of the relative error, which is under 4e-7 in float32.
All of them give NaN for NaN.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping, Sequence

from runner.codegen.kernels.angles import cos, sin
from runner.codegen.kernels.values import Vector

# exp(r) for |r| <= ln(2) / 2, in rising powers of r.
_EXP = (1.0, 0.999999707, 0.499991483, 0.166676376, 0.0418980981, 0.00829028365)
# ln(2) in two parts, the first short enough that its product with an exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
# Adding this rounds to an integer, and leaves that integer plus float32's exponent bias in the low bits.
_ROUND_TO_EXPONENT = 1.5 * 2**23 + 127

# f(x) / x as a ratio of polynomials in x * x, up to the point where f rounds to 1.
_ERF = (
    (1.12837915, 0.189667848, 0.0526682209, 0.00373839091, 0.00028506337, 2.06646746e-06),
    (1.0, 0.501421535, 0.113819384, 0.0149143664, 0.00115738736, 3.82700221e-05),
    3.9,
)
_TANH = (
    (0.999999979, 0.133810251, 0.00349558751, 2.06090733e-05, 1.33546509e-08),
    (1.0, 0.467143407, 0.0258769798, 0.000328563386, 7.77655358e-07),
    9.0,
)


def at_least(x: Vector, bound: Vector | float) -> Vector:
    """Returns max(x, bound), as a comparison because that is one instruction and keeps a NaN in x."""
    return x.kernel.where_less(x, bound, bound, x)


def at_most(x: Vector, bound: Vector | float) -> Vector:
    return x.kernel.where_less(bound, x, bound, x)


def maximum(a: Vector, b: Vector) -> Vector:
    """Returns max(a, b), and keeps a NaN in either argument."""
    return a.kernel.vector_op(f"arith.maximumf {a}, {b}")


def minimum(a: Vector, b: Vector) -> Vector:
    return a.kernel.vector_op(f"arith.minimumf {a}, {b}")


def sqrt(x: Vector) -> Vector:
    return x.kernel.vector_op(f"math.sqrt {x}")


def exp(x: Vector) -> Vector:
    """Returns exp(x) for x up to 88. Below -87.7 the result is exactly zero."""
    k = x.kernel
    if native := k.exp(x):
        return native
    x = at_least(x, -88.0)
    rounded = k.fma(x, 1 / math.log(2), _ROUND_TO_EXPONENT)
    exponent = rounded - _ROUND_TO_EXPONENT
    remainder = k.fma(exponent, -_LN2_LOW, k.fma(exponent, -_LN2_HIGH, x))
    return _polynomial(_EXP, remainder) * k.shift_bits(rounded, 23)


def erf(x: Vector) -> Vector:
    return _saturating(x, *_ERF)


def tanh(x: Vector) -> Vector:
    return _saturating(x, *_TANH)


def sigmoid(x: Vector) -> Vector:
    return x.kernel.where_less(x, -88.0, 0.0, 1.0 / (1.0 + exp(x * -1.0)))


def gelu(x: Vector) -> Vector:
    half = x * 0.5
    return x.kernel.fma(half, erf(x * math.sqrt(0.5)), half)


def gelu_tanh(x: Vector) -> Vector:
    half, scale = x * 0.5, math.sqrt(2 / math.pi)
    return x.kernel.fma(half, tanh(x * x.kernel.fma(x * x, 0.044715 * scale, scale)), half)


def leaky_relu(x: Vector, slope: float) -> Vector:
    return x.kernel.where_less(0.0, x, x, x * slope)


VECTOR_FUNCTIONS: Mapping[str, Callable[..., Vector]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    **{f.__name__: f for f in (at_least, at_most, leaky_relu, erf, tanh, sigmoid, gelu, gelu_tanh, sin, cos)},
}
"""These are the emitter's versions of `runner.graph.ops.epilogue.TORCH_FUNCTIONS`."""


def _polynomial(coefficients: Sequence[float], x: Vector) -> Vector:
    total = x.kernel.vector(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = x.kernel.fma(total, x, coefficient)
    return total


def _saturating(x: Vector, numerator: Sequence[float], denominator: Sequence[float], limit: float) -> Vector:
    """Evaluates an odd rational function that is taken to be 1 from `limit` on."""
    k, square = x.kernel, x * x
    ratio = x * _polynomial(numerator, square) / _polynomial(denominator, square)
    return k.where_less(limit * limit, square, k.vector_op(f"math.copysign {k.vector(1.0)}, {x}"), ratio)
