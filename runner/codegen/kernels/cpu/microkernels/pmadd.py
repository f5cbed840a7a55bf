"""Multiplies integers with x86's `pmaddwd` and `pmaddubsw`, which add the products of neighbouring elements."""

from __future__ import annotations

from runner.codegen.kernels.cpu.microkernels.contract import IntegerMicrokernel
from runner.codegen.kernels.cpu.microkernels.portable import Portable
from runner.codegen.kernels.integers import IntVector, intrinsic

_PMADDWD = {16: "x86.avx512.pmaddw.d.512", 8: "x86.avx2.pmadd.wd", 4: "x86.sse2.pmadd.wd"}
_PMADDUBSW = {16: "x86.avx512.pmaddubs.w.512", 8: "x86.avx2.pmadd.ub.sw", 4: "x86.ssse3.pmadd.ub.sw.128"}


def pmaddwd(a: IntVector, b: IntVector) -> IntVector:
    return intrinsic(_PMADDWD[a.kernel.lanes], a.view(16), b.view(16))


def pmaddubsw(unsigned: IntVector, signed: IntVector) -> IntVector:
    """Returns the sum of each pair's products in 16 bits, where it saturates."""
    return intrinsic(_PMADDUBSW[signed.kernel.lanes], unsigned.view(8), signed.view(8), bits=16)


def added_in_pairs(halves: IntVector) -> IntVector:
    return pmaddwd(halves, IntVector.filled(halves.kernel, 1, 16))


class Pmaddwd(IntegerMicrokernel):
    depth = 2

    def multiply_add(self, x: IntVector, weights: IntVector, acc: IntVector) -> IntVector:
        return self.k.pinned(acc + pmaddwd(x, weights))


class PmaddwdOfBytes(Portable):
    """Widens int8 codes to 16 bits first, and so is exact for all of them."""

    def multiply_add(self, x: IntVector, weights: IntVector, acc: IntVector) -> IntVector:
        for n in range(2):
            acc += pmaddwd(x.view(16).byte(n, is_signed=False), weights.view(16).byte(n, is_signed=True))
        return acc


class Pmaddubsw(IntegerMicrokernel):
    """Is exact only if each pair of weights adds up to at most 128 in magnitude, since 255 times that fits 16 bits."""

    depth = 4

    @property
    def tile(self) -> tuple[int, int]:
        """Returns a tile that leaves registers for a product and for the vector of ones."""
        return min(self.unit.tile[0], 5 if self.unit.lanes < 16 else 10), self.unit.tile[1]

    def multiply_add(self, x: IntVector, weights: IntVector, acc: IntVector) -> IntVector:
        return self.k.pinned(acc + added_in_pairs(pmaddubsw(x, weights)))
