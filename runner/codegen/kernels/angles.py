"""Computes sines and cosines on the CPU's vectors, as `runner.graph.passes.decompositions.angles` does on tensors.

The angle is reduced in float64, so the result is accurate for an angle of any size.
"""

from __future__ import annotations

import functools
import math
import operator

from runner.codegen.kernels.emitter import Kernel
from runner.codegen.kernels.values import Register, Vector
from runner.graph.passes.decompositions.angles import TURNS_PER_RADIAN

_TERMS = 6


class _Doubles(Register):
    """Holds as many float64 values as a `Vector` has lanes."""

    @property
    def type(self) -> str:
        return f"vector<{self.kernel.lanes}xf64>"

    @classmethod
    def of(cls, k: Kernel, value: _Doubles | Vector | float) -> _Doubles:
        kind = cls(k, "").type
        if isinstance(value, Vector):
            return cls(k, k.op(f"arith.extf {value} : {value.type} to {kind}"))
        return value if isinstance(value, _Doubles) else cls(k, k.constant(f"dense<{value:.17e}>", kind))

    def apply(self, op: str, *others: _Doubles | float) -> _Doubles:
        operands = ", ".join(str(_Doubles.of(self.kernel, item)) for item in (self, *others))
        return _Doubles(self.kernel, self.kernel.op(f"{op} {operands} : {self.type}"))

    def __add__(self, other: _Doubles | float) -> _Doubles:
        return self.apply("arith.addf", other)

    def __sub__(self, other: _Doubles | float) -> _Doubles:
        return self.apply("arith.subf", other)

    def __mul__(self, other: float) -> _Doubles:
        return self.apply("arith.mulf", other)

    def floor(self) -> _Doubles:
        return self.apply("math.floor")

    def narrowed(self) -> Vector:
        return Vector(self.kernel, self.kernel.op(f"arith.truncf {self} : {self.type} to {self.kernel.vector_type}"))


def sin(x: Vector) -> Vector:
    sign = x.kernel.vector_op(f"math.copysign {x.kernel.vector(1.0)}, {x}")
    return _sine_of_turns(_turns(x)) * sign


def cos(x: Vector) -> Vector:
    return _sine_of_turns(_turns(x) + 0.25)


def _turns(x: Vector) -> _Doubles:
    """Returns the magnitude of an angle in turns, without most of the whole ones."""
    angle = _Doubles.of(x.kernel, x.kernel.vector_op(f"math.absf {x}"))
    products = (angle * part for part in TURNS_PER_RADIAN)
    return functools.reduce(operator.add, (product - product.floor() for product in products))


def _sine_of_turns(turns: _Doubles) -> Vector:
    """Sums Taylor's series around the nearest half turn. The sine is negated around an odd one."""
    k, halves = turns.kernel, (turns * 2.0 + 0.5).floor()
    angle, is_odd = ((turns - halves * 0.5) * math.tau).narrowed(), (halves - (halves * 0.5).floor() * 2.0).narrowed()
    square, total = angle * angle, k.vector(1.0)
    for n in range(_TERMS, 0, -1):
        total = k.fma(total, square * (-1 / (2 * n * (2 * n + 1))), 1.0)
    return angle * total * k.fma(is_odd, -2.0, 1.0)
