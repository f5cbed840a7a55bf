"""Multiplies in float32. Weights that are stored in 16 bits are widened as they are loaded."""

from __future__ import annotations

from runner.codegen.kernels.cpu.microkernels.contract import Microkernel
from runner.codegen.kernels.emitter import Buffer, Vector
from runner.graph.sizes import Size


class Fma(Microkernel[Vector]):
    def bind(self, size: Size, element: str) -> Buffer:
        return self.k.bind(size, element)

    def zero(self) -> Vector:
        return self.k.vector(0.0)

    def multiply_add(self, x: Vector, weights: Vector, acc: Vector) -> Vector:
        return self.k.fma(x, weights, acc)
