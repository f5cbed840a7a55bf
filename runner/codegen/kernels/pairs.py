"""Extends the emitter with registers and memory whose lanes each hold two bfloat16 values."""

from __future__ import annotations

from runner.codegen.kernels.values import Memory, Offset, Register, Vector


class Halves(Register):
    """Holds one register of bfloat16 values."""

    @property
    def type(self) -> str:
        return f"vector<{2 * self.kernel.lanes}xbf16>"


class Pairs(Register):
    """Holds the same as `Halves`, seen as 32-bit lanes, so that a shuffle or a broadcast keeps each pair together."""

    @property
    def type(self) -> str:
        return f"vector<{self.kernel.lanes}xi32>"

    @classmethod
    def joined(cls, first: Vector, second: Vector) -> Pairs:
        """Rounds two vectors, and lays one after the other."""
        return cls._rounded(first, second, [*range(2 * first.kernel.lanes)])

    @classmethod
    def interleaved(cls, first: Vector, second: Vector) -> Pairs:
        """Rounds two vectors, and pairs each lane of one with that lane of the other."""
        lanes = first.kernel.lanes
        return cls._rounded(first, second, [n // 2 + n % 2 * lanes for n in range(2 * lanes)])

    def as_elements(self) -> Halves:
        return self.kernel.bitcast(self, Halves(self.kernel, ""))

    @classmethod
    def _rounded(cls, first: Vector, second: Vector, order: list[int]) -> Pairs:
        k = first.kernel
        a, b, half = k.narrow(first, "bf16"), k.narrow(second, "bf16"), f"vector<{k.lanes}xbf16>"
        return k.bitcast(Halves(k, k.op(f"vector.shuffle {a}, {b} {order} : {half}, {half}")), cls(k, ""))


class PairBuffer(Memory):
    """Addresses pairs in memory that has any element of 32 bits."""

    def load(self, offset: Offset) -> Pairs:
        return self._as_pairs(self.kernel.op(f"vector.load {self._at(offset)} : {self.type}, {self._stored}"))

    def broadcast(self, offset: Offset) -> Pairs:
        lane = self._element(offset)
        return self._as_pairs(self.kernel.op(f"vector.broadcast {lane} : {self.element} to {self._stored}"))

    def store(self, offset: Offset, pairs: Pairs) -> None:
        stored = self.kernel.op(f"llvm.bitcast {pairs} : {pairs.type} to {self._stored}")
        self.kernel.line(f"vector.store {stored}, {self._at(offset)} : {self.type}, {self._stored}")

    def _as_pairs(self, name: str) -> Pairs:
        k = self.kernel
        return Pairs(k, k.op(f"llvm.bitcast {name} : {self._stored} to {Pairs(k, '').type}"))
