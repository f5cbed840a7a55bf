"""Multiplies pairs of bfloat16 values with x86's `vdpbf16ps`. It takes subnormal numbers for zeros."""

from __future__ import annotations

from collections.abc import Sequence

from runner.codegen.kernels.cpu.microkernels.contract import FloatMicrokernel
from runner.codegen.kernels.pairs import PairBuffer, Pairs
from runner.codegen.kernels.values import Buffer, Offset, Vector
from runner.graph.sizes import Size


class Dpbf16(FloatMicrokernel[Pairs]):
    depth, on_tiles = 2, "tdpbf16ps"

    def bind(self, lanes: Size) -> PairBuffer:
        return PairBuffer(self.k, *self.k.next_binding(lanes, "i32"), "i32")

    def in_scratch(self, memory: Buffer) -> PairBuffer:
        return PairBuffer(self.k, memory.name, memory.type, memory.element)

    def pack(self, rows: Sequence[Vector]) -> Pairs:
        return Pairs.interleaved(*rows)

    def pack_run(self, source: Buffer, offset: Offset, count: int) -> Pairs:
        k = self.k
        rest = source.load(offset + k.lanes, count - k.lanes) if count > k.lanes else k.vector(0.0)
        return Pairs.joined(source.load(offset, min(count, k.lanes)), rest)

    def multiply_add(self, x: Pairs, weights: Pairs, acc: Vector) -> Vector:
        return self.k.intrinsic("x86.avx512bf16.dpbf16ps.512", acc, acc, x.as_elements(), weights.as_elements())

    def finish(self, acc: Vector) -> Vector:
        return self.k.pinned(acc)
