"""Multiplies int8 codes with x86's `vpdpbusd`, which does a whole step in one instruction."""

from __future__ import annotations

from runner.codegen.kernels.cpu.microkernels.contract import Int8Microkernel
from runner.codegen.kernels.integers import IntVector, intrinsic


class Vnni(Int8Microkernel):
    def multiply_add(self, x: IntVector, weights: IntVector, acc: IntVector) -> IntVector:
        return intrinsic(f"x86.avx512.vpdpbusd.{32 * self.k.lanes}", acc, x.view(8), weights.view(8))

    def finish(self, acc: IntVector) -> IntVector:
        return self.k.pinned(acc)
