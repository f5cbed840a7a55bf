"""Multiplies int8 codes with Arm's `sdot`. Both of its operands are signed, so the input is moved down by 128."""

from __future__ import annotations

from runner.codegen.kernels.cpu.microkernels.contract import IntegerMicrokernel
from runner.codegen.kernels.integers import TOP_BITS, IntVector, intrinsic


def sdot(a: IntVector, b: IntVector, acc: IntVector) -> IntVector:
    return intrinsic("aarch64.neon.sdot", acc, a.view(8), b.view(8))


class Sdot(IntegerMicrokernel):
    depth, input_offset = 4, 128

    def multiply_add(self, x: IntVector, weights: IntVector, acc: IntVector) -> IntVector:
        return sdot(x ^ TOP_BITS, weights, acc)
