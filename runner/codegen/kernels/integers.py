"""Extends the emitter with vectors of integers, and with memory that holds them."""

from __future__ import annotations

from dataclasses import dataclass

from runner.codegen.kernels.emitter import Kernel
from runner.codegen.kernels.values import Index, Memory, Offset, Register, Vector
from runner.graph.sizes import Size

TOP_BITS = -0x7F7F7F80
"""This word has the top bit of each byte set. Flipping those turns unsigned codes into signed ones, 128 lower."""


@dataclass(frozen=True, eq=False)
class IntVector(Register):
    """Holds one register of integers, each `bits` wide. Whether they are signed is up to each operation."""

    bits: int = 32

    @classmethod
    def filled(cls, k: Kernel, number: int, bits: int = 32) -> IntVector:
        return cls(k, k.constant(f"dense<{number}>", _type(k, bits)), bits)

    @classmethod
    def bits_of(cls, floats: Vector) -> IntVector:
        k = floats.kernel
        return cls(k, k.op(f"vector.bitcast {floats} : {floats.type} to {_type(k, 32)}"))

    @property
    def type(self) -> str:
        return _type(self.kernel, self.bits)

    def __add__(self, other: IntVector) -> IntVector:
        return self._apply("addi", other)

    def __mul__(self, other: IntVector) -> IntVector:
        return self._apply("muli", other)

    def __and__(self, mask: int) -> IntVector:
        return self._apply("andi", IntVector.filled(self.kernel, mask, self.bits))

    def __xor__(self, mask: int) -> IntVector:
        return self._apply("xori", IntVector.filled(self.kernel, mask, self.bits))

    def __rshift__(self, places: int) -> IntVector:
        """Shifts right, and keeps the sign."""
        return self._apply("shrsi", IntVector.filled(self.kernel, places, self.bits))

    def __abs__(self) -> IntVector:
        return IntVector(self.kernel, self.kernel.op(f"math.absi {self} : {self.type}"), self.bits)

    def __lshift__(self, places: int) -> IntVector:
        return self._apply("shli", IntVector.filled(self.kernel, places, self.bits))

    def view(self, bits: int) -> IntVector:
        """Returns the same register, seen as integers of another width."""
        k = self.kernel
        return self if bits == self.bits else k.bitcast(self, IntVector(k, "", bits))

    def view_as_float(self) -> Vector:
        k = self.kernel
        return Vector(k, k.op(f"vector.bitcast {self} : {self.type} to {k.vector_type}"))

    def joined(self, other: IntVector) -> IntVector:
        """Returns words that hold the low 16 bits of each of these lanes, and then of each of the other's."""
        k, order = self.kernel, [*range(0, 4 * self.kernel.lanes, 2)]
        return k.shuffle(self.view(16), other.view(16), order).view(32)

    def to_float(self) -> Vector:
        """Converts signed 32-bit integers to the nearest floats."""
        k = self.kernel
        return Vector(k, k.op(f"arith.sitofp {self} : {self.type} to {k.vector_type}"))

    def byte(self, number: int, *, is_signed: bool) -> IntVector:
        """Returns one byte of each integer, counted from the lowest, and extended to the integer's width."""
        on_top = self << self.bits - 8 * (number + 1)
        return on_top._apply("shrsi" if is_signed else "shrui", IntVector.filled(self.kernel, self.bits - 8, self.bits))

    def _apply(self, op: str, other: IntVector) -> IntVector:
        return IntVector(self.kernel, self.kernel.op(f"arith.{op} {self}, {other} : {self.type}"), self.bits)


def intrinsic(name: str, *operands: IntVector, bits: int = 32) -> IntVector:
    """Calls an LLVM intrinsic that returns a register of integers of that width."""
    k = operands[0].kernel
    return k.intrinsic(name, IntVector(k, "", bits), *operands)


class IntBuffer(Memory):
    """Addresses 32-bit words. Every offset counts words, also where the words are read or written as bytes."""

    @classmethod
    def bind(cls, k: Kernel, words: Size) -> IntBuffer:
        return cls(k, *k.next_binding(words, "i32"), "i32")

    def load(self, offset: Offset) -> IntVector:
        return IntVector(self.kernel, self._load(offset, self.kernel.lanes))

    def broadcast(self, offset: Offset) -> IntVector:
        k = self.kernel
        return IntVector(k, k.op(f"vector.broadcast {self._element(offset)} : i32 to {_type(k, 32)}"))

    def store(self, offset: Offset, vector: IntVector, count: Offset | None = None) -> None:
        k = self.kernel
        if count is None:
            k.line(f"vector.store {vector}, {self._at(offset)} : {self.type}, {vector.type}")
        elif count == 1:
            word = k.op(f"vector.extract {vector}[0] : i32 from {vector.type}")
            k.line(f"memref.store {word}, {self._at(offset)} : {self.type}")
        else:
            operands = f"{self._at(offset)}, {k.first_lanes(count)}, {vector}"
            k.line(f"vector.maskedstore {operands} : {self.type}, {k.mask_type}, {vector.type}")

    def load_index(self, offset: Offset) -> Index:
        k = self.kernel
        return Index(k, k.op(f"arith.index_cast {self._element(offset)} : i32 to index"))

    def store_index(self, offset: Offset, number: Offset) -> None:
        k = self.kernel
        word = k.op(f"arith.index_cast {k.index(number)} : index to i32")
        k.line(f"memref.store {word}, {self._at(offset)} : {self.type}")

    def load_bytes(self, offset: Offset, words: int) -> IntVector:
        """Loads one unsigned byte into each lane. The lanes past those words repeat the last byte."""
        k, stored = self.kernel, f"vector<{4 * words}xi8>"
        own = k.op(f"llvm.bitcast {self._load(offset, words)} : vector<{words}xi32> to {stored}")
        lanes = [min(n, 4 * words - 1) for n in range(k.lanes)]
        every = k.op(f"vector.shuffle {own}, {own} {lanes} : {stored}, {stored}")
        return IntVector(k, k.op(f"arith.extui {every} : vector<{k.lanes}xi8> to {_type(k, 32)}"))

    def store_bytes(self, offset: Offset, vector: IntVector, words: int) -> None:
        """Stores the low byte of each lane, for as many lanes as fill those words."""
        k, narrow = self.kernel, f"vector<{self.kernel.lanes}xi8>"
        low = k.op(f"arith.trunci {vector} : {vector.type} to {narrow}")
        kept = k.op(f"vector.shuffle {low}, {low} {[*range(4 * words)]} : {narrow}, {narrow}")
        # IREE would fold a `vector.bitcast` into the truncation, which it then rejects.
        packed = k.op(f"llvm.bitcast {kept} : vector<{4 * words}xi8> to vector<{words}xi32>")
        k.line(f"vector.store {packed}, {self._at(offset)} : {self.type}, vector<{words}xi32>")

    def _load(self, offset: Offset, words: int) -> str:
        return self.kernel.op(f"vector.load {self._at(offset)} : {self.type}, vector<{words}xi32>")


def _type(k: Kernel, bits: int) -> str:
    return f"vector<{k.lanes * 32 // bits}xi{bits}>"
