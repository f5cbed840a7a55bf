"""Sums the products over one block of `graph.ops.blocks`, exactly, in integers."""

from __future__ import annotations

from runner.codegen.kernels.cpu.microkernels.contract import Int8Microkernel
from runner.codegen.kernels.emitter import Kernel
from runner.codegen.kernels.integers import IntVector, intrinsic


class BlockDot:
    """Uses any int8 microkernel, with the weights as its unsigned operand. Their offset is taken out at the start."""

    def __init__(self, microkernel: Int8Microkernel, bits: int) -> None:
        self.k, self.bits, self._microkernel = microkernel.k, bits, microkernel
        # The float32 totals need registers too, if there are enough for them.
        rows, vectors = microkernel.tile
        self.tile = (rows // 2 if rows > 6 else min(rows, 4), vectors)

    def start(self, sums: IntVector) -> IntVector:
        """Returns an accumulator for an input block, given the two sums of its codes in every lane."""
        return ((sums << 16 >> 16) + (sums >> 16)) * IntVector.filled(self.k, -(1 << self.bits - 1))

    def weights(self, words: IntVector, half: int) -> IntVector:
        """Returns the operand for one word of the input. With 4 bits, `half` chooses the low or the high nibbles."""
        return words ^ -0x7F7F7F80 if self.bits == 8 else (words >> 4 if half else words) & 0x0F0F0F0F

    def multiply_add(self, x: IntVector, weights: IntVector, acc: IntVector) -> IntVector:
        return self._microkernel.multiply_add(weights, x, acc)

    def finish(self, acc: IntVector) -> IntVector:
        """Returns the sums as 32-bit integers."""
        return self._microkernel.finish(acc)


class Avx2Int8(BlockDot):
    """Moves the weights' signs to the input, so that a pair of products is too small to saturate `pmaddubsw`."""

    def start(self, sums: IntVector) -> IntVector:
        return IntVector.filled(self.k, 0)

    def weights(self, words: IntVector, half: int) -> IntVector:
        return words.view(8)

    def multiply_add(self, x: IntVector, weights: IntVector, acc: IntVector) -> IntVector:
        signed = intrinsic("x86.avx2.psign.b", x.view(8), weights, bits=8)
        return self.k.pinned(acc + _add_pairs(self.k, _multiply_pairs(abs(weights), signed)))


class Avx2Int4(BlockDot):
    """Accumulates in 16 bits. The sums may wrap on the way, but those of a whole block are below 32 * 8 * 128."""

    def start(self, sums: IntVector) -> IntVector:
        return sums.view(16) * IntVector.filled(self.k, -8, 16)

    def multiply_add(self, x: IntVector, weights: IntVector, acc: IntVector) -> IntVector:
        return self.k.pinned(acc + _multiply_pairs(weights.view(8), x.view(8)))

    def finish(self, acc: IntVector) -> IntVector:
        return _add_pairs(self.k, acc)


def for_microkernel(microkernel: Int8Microkernel, bits: int) -> BlockDot:
    is_avx2 = (microkernel.unit.lanes, microkernel.unit.int8_dot) == (8, "pmaddwd")
    return ((Avx2Int8 if bits == 8 else Avx2Int4) if is_avx2 else BlockDot)(microkernel, bits)


def _multiply_pairs(unsigned: IntVector, signed: IntVector) -> IntVector:
    return intrinsic("x86.avx2.pmadd.ub.sw", unsigned, signed, bits=16)


def _add_pairs(k: Kernel, halves: IntVector) -> IntVector:
    return intrinsic("x86.avx2.pmadd.wd", halves, IntVector.filled(k, 1, 16))
