"""Multiplies integers with x86's VNNI instructions, each of which does a whole step."""

from __future__ import annotations

from runner.codegen.kernels.cpu.microkernels.contract import IntegerMicrokernel
from runner.codegen.kernels.integers import IntVector, intrinsic


class Vpdpbusd(IntegerMicrokernel):
    depth, on_tiles = 4, "tdpbusd"

    def multiply_add(self, x: IntVector, weights: IntVector, acc: IntVector) -> IntVector:
        return intrinsic(f"x86.avx512.vpdpbusd.{32 * self.k.lanes}", acc, x.view(8), weights.view(8))

    def finish(self, acc: IntVector) -> IntVector:
        return self.k.pinned(acc)


class Vpdpwssd(IntegerMicrokernel):
    depth = 2

    def multiply_add(self, x: IntVector, weights: IntVector, acc: IntVector) -> IntVector:
        """Names the instruction itself, since LLVM would split its intrinsic in two for some processors."""
        prefix = "{vex} " * (self.k.lanes < 16)
        return self.k.in_place(f"{prefix}vpdpwssd $3, $2, $0", acc, x, weights)
