"""Sums the products over one block of `graph.ops.blocks`, exactly, in integers."""

from __future__ import annotations

from runner.codegen.kernels.cpu.microkernels.contract import IntegerMicrokernel
from runner.codegen.kernels.cpu.microkernels.pmadd import added_in_pairs, pmaddubsw
from runner.codegen.kernels.cpu.microkernels.sdot import sdot
from runner.codegen.kernels.integers import TOP_BITS, IntVector, intrinsic


class BlockDot:
    """Uses any int8 microkernel, with the weights as its unsigned operand. Their offset is taken out at the start."""

    def __init__(self, microkernel: IntegerMicrokernel, bits: int) -> None:
        self.k, self.bits, self._microkernel = microkernel.k, bits, microkernel
        # The float32 totals need registers too, if there are enough for them.
        rows, vectors = microkernel.tile
        self.tile = (rows // 2 if rows > 6 else min(rows, 4), vectors)

    def start(self, sums: IntVector) -> IntVector:
        """Returns an accumulator for an input block, given the two sums of its codes in every lane."""
        return ((sums << 16 >> 16) + (sums >> 16)) * IntVector.filled(self.k, -(1 << self.bits - 1))

    def weights(self, words: IntVector, half: int) -> IntVector:
        """Returns the operand for one word of the input. With 4 bits, `half` chooses the low or the high nibbles."""
        return words ^ TOP_BITS if self.bits == 8 else (words >> 4 if half else words) & 0x0F0F0F0F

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
        return self.k.pinned(acc + added_in_pairs(pmaddubsw(abs(weights), signed)))


class Avx2Int4(BlockDot):
    """Accumulates in 16 bits. The sums may wrap on the way, but those of a whole block are below 32 * 8 * 128."""

    def start(self, sums: IntVector) -> IntVector:
        return sums.view(16) * IntVector.filled(self.k, -8, 16)

    def multiply_add(self, x: IntVector, weights: IntVector, acc: IntVector) -> IntVector:
        return self.k.pinned(acc + pmaddubsw(weights, x))

    def finish(self, acc: IntVector) -> IntVector:
        return added_in_pairs(acc)


class Signed(BlockDot):
    """Uses `sdot`, which needs no offset. A nibble is moved to the top of its byte, which keeps its sign."""

    def start(self, sums: IntVector) -> IntVector:
        return IntVector.filled(self.k, 0)

    def weights(self, words: IntVector, half: int) -> IntVector:
        return words if self.bits == 8 else (words if half else words << 4) & -0x0F0F0F10 ^ TOP_BITS

    def multiply_add(self, x: IntVector, weights: IntVector, acc: IntVector) -> IntVector:
        return sdot(x, weights, acc)

    def finish(self, acc: IntVector) -> IntVector:
        return acc >> 8 - self.bits


def for_microkernel(microkernel: IntegerMicrokernel, bits: int) -> BlockDot:
    unit = microkernel.unit
    if (unit.lanes, unit.integer_dot) == (8, "pmaddubsw"):
        return (Avx2Int8 if bits == 8 else Avx2Int4)(microkernel, bits)
    return (Signed if unit.integer_dot == "sdot" else BlockDot)(microkernel, bits)
