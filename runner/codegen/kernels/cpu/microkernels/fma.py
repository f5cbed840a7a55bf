"""Multiplies in float32. Operands that are stored in 16 bits are widened as they are loaded."""

from __future__ import annotations

from collections.abc import Sequence

from runner.codegen.kernels.cpu.microkernels.contract import FloatMicrokernel
from runner.codegen.kernels.values import Buffer, Offset, Vector
from runner.graph.sizes import Size


class Fma(FloatMicrokernel[Vector]):
    depth = 1

    def bind(self, lanes: Size) -> Buffer:
        return self.k.bind(lanes)

    def in_scratch(self, memory: Buffer) -> Buffer:
        return memory

    def pack(self, rows: Sequence[Vector]) -> Vector:
        return rows[0]

    def pack_run(self, source: Buffer, offset: Offset, count: int) -> Vector:
        return source.load(offset, count)

    def multiply_add(self, x: Vector, weights: Vector, acc: Vector) -> Vector:
        return self.k.fma(x, weights, acc)
