"""Multiplies narrow integers as 32-bit ones, which any processor can do."""

from __future__ import annotations

from runner.codegen.kernels.cpu.microkernels.contract import IntegerMicrokernel
from runner.codegen.kernels.integers import IntVector


class Portable(IntegerMicrokernel):
    depth = 4

    @property
    def tile(self) -> tuple[int, int]:
        """Returns a tile with fewer rows, because the widened operands need registers too."""
        return self.unit.tile[0] * 2 // 3, self.unit.tile[1]

    def multiply_add(self, x: IntVector, weights: IntVector, acc: IntVector) -> IntVector:
        for n in range(4):
            acc += x.byte(n, is_signed=False) * weights.byte(n, is_signed=True)
        return acc


class PortableInt16(Portable):
    depth = 2

    def multiply_add(self, x: IntVector, weights: IntVector, acc: IntVector) -> IntVector:
        return acc + (x << 16 >> 16) * (weights << 16 >> 16) + (x >> 16) * (weights >> 16)
