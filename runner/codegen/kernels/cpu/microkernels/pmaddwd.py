"""Multiplies int8 codes with x86's `pmaddwd`, after widening them to 16 bits. `pmaddubsw` would saturate."""

from __future__ import annotations

from runner.codegen.kernels.cpu.microkernels.portable import Portable
from runner.codegen.kernels.integers import IntVector, intrinsic

_BY_LANES = {16: "x86.avx512.pmaddw.d.512", 8: "x86.avx2.pmadd.wd", 4: "x86.sse2.pmadd.wd"}


class Pmaddwd(Portable):
    def multiply_add(self, x: IntVector, weights: IntVector, acc: IntVector) -> IntVector:
        for n in range(2):
            widened = x.view(16).byte(n, is_signed=False), weights.view(16).byte(n, is_signed=True)
            acc += intrinsic(_BY_LANES[self.k.lanes], *widened)
        return acc
