"""Defines the values that a kernel computes with. An operator or a load on one of them appends MLIR to its kernel."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias, TypeVar

from runner.graph.sizes import Size

if TYPE_CHECKING:
    from runner.codegen.kernels.emitter import Kernel

Offset: TypeAlias = "Size | Index"

Number = TypeVar("Number", int, Size, Offset)


@dataclass(frozen=True, eq=False)
class Value:
    kernel: Kernel
    name: str

    def __str__(self) -> str:
        return self.name


class Condition(Value):
    """Holds a scalar truth value that is known only when the kernel runs."""


class Index(Value):
    """Holds an integer that is known only when the kernel runs. Its division is unsigned."""

    def _apply(self, op: str, a: Offset, b: Offset) -> Index:
        k = self.kernel
        return Index(k, k.op(f"arith.{op} {k.index(a)}, {k.index(b)} : index"))

    def __add__(self, other: Offset) -> Offset:
        return self if other == 0 else self._apply("addi", self, other)

    def __sub__(self, other: Offset) -> Offset:
        return self if other == 0 else self._apply("subi", self, other)

    def __rsub__(self, other: Size) -> Offset:
        return self._apply("subi", other, self)

    def __mul__(self, other: Offset) -> Offset:
        return 0 if other == 0 else self if other == 1 else self._apply("muli", self, other)

    def __floordiv__(self, other: Offset) -> Offset:
        return self if other == 1 else self._apply("divui", self, other)

    def __rfloordiv__(self, other: Size) -> Offset:
        return self._apply("divui", other, self)

    def __rrshift__(self, other: int) -> Offset:
        return self._apply("shrui", other, self)

    def __mod__(self, other: Offset) -> Offset:
        return 0 if other == 1 else self._apply("remui", self, other)

    def __rmod__(self, other: Size) -> Offset:
        return self._apply("remui", other, self)

    __radd__ = __add__
    __rmul__ = __mul__


class Register(Value):
    """Holds one vector register. Loops and branches carry registers of any type."""

    @property
    def type(self) -> str:
        raise NotImplementedError


R = TypeVar("R", bound=Register)


class Vector(Register):
    """Holds one register of float32 values. A Python float in an expression fills every lane."""

    @property
    def type(self) -> str:
        return self.kernel.vector_type

    def _apply(self, op: str, a: Vector | float, b: Vector | float) -> Vector:
        k = self.kernel
        return k.vector_op(f"arith.{op} {k.vector(a)}, {k.vector(b)}")

    def __add__(self, other: Vector | float) -> Vector:
        return self._apply("addf", self, other)

    def __sub__(self, other: Vector | float) -> Vector:
        return self._apply("subf", self, other)

    def __rsub__(self, other: float) -> Vector:
        return self._apply("subf", other, self)

    def __mul__(self, other: Vector | float) -> Vector:
        return self._apply("mulf", self, other)

    def __truediv__(self, other: Vector | float) -> Vector:
        return self._apply("divf", self, other)

    def __rtruediv__(self, other: float) -> Vector:
        return self._apply("divf", other, self)

    __radd__ = __add__
    __rmul__ = __mul__


@dataclass(frozen=True)
class Memory:
    """Addresses flat memory. In a subclass's loads and stores, `count` limits the lanes that are accessed."""

    kernel: Kernel
    name: str
    type: str
    element: str = "f32"

    def prefetch(self, offset: Offset, *, is_near: bool = False) -> None:
        """Prefetches a line into L2, or with `is_near` into L1. The offset may lie outside the buffer."""
        self.kernel.line(f"memref.prefetch {self._at(offset)}, read, locality<{2 + is_near}>, data : {self.type}")

    def address(self, offset: Offset) -> Offset:
        """Returns where an element of 32 bits lies in the process's memory."""
        k = self.kernel
        return (
            Index(k, k.op(f"memref.extract_aligned_pointer_as_index {self.name} : {self.type} -> index")) + offset * 4
        )

    @property
    def _stored(self) -> str:
        return f"vector<{self.kernel.lanes}x{self.element}>"

    def _at(self, offset: Offset) -> str:
        return f"{self.name}[{self.kernel.index(offset)}]"

    def _element(self, offset: Offset) -> str:
        return self.kernel.op(f"memref.load {self._at(offset)} : {self.type}")


class Buffer(Memory):
    """Addresses floats. Loads give float32 and stores take it, whatever the `element` type."""

    def load(self, offset: Offset, count: Offset | None = None) -> Vector:
        """Loads a vector, in which the lanes past `count` are zero."""
        k = self.kernel
        if count is not None and count != k.lanes:
            return self.masked_load(offset, k.first_lanes(count))
        return k.widen(k.op(f"vector.load {self._at(offset)} : {self.type}, {self._stored}"), self.element)

    def masked_load(self, offset: Offset, mask: str) -> Vector:
        k, stored = self.kernel, self._stored
        operands = f"{self._at(offset)}, {mask}, {k.constant('dense<0.0>', stored)}"
        return k.widen(
            k.op(f"vector.maskedload {operands} : {self.type}, {k.mask_type}, {stored} into {stored}"), self.element
        )

    def gather_lanes(self, offsets: str, offsets_type: str, mask: str) -> Vector:
        """Loads each lane of the mask from its own offset."""
        k, stored = self.kernel, self._stored
        operands = f"{self._at(0)}[{offsets}], {mask}, {k.constant('dense<0.0>', stored)}"
        types = f"{self.type}, {offsets_type}, {k.mask_type}, {stored} into {stored}"
        return k.widen(k.op(f"vector.gather {operands} : {types}"), self.element)

    def store(self, offset: Offset, vector: Vector, count: Offset | None = None) -> None:
        k, stored = self.kernel, self.kernel.narrow(vector, self.element)
        if count in (None, k.lanes):
            k.line(f"vector.store {stored}, {self._at(offset)} : {self.type}, {self._stored}")
        else:
            operands = f"{self._at(offset)}, {k.first_lanes(count)}, {stored}"
            k.line(f"vector.maskedstore {operands} : {self.type}, {k.mask_type}, {self._stored}")

    def broadcast(self, offset: Offset) -> Vector:
        """Loads one element into every lane."""
        return self.kernel.splat(self._float(offset))

    def copy_element(self, offset: Offset, source: Buffer, source_offset: Offset) -> None:
        self.kernel.line(f"memref.store {source._float(source_offset)}, {self._at(offset)} : {self.type}")

    def _float(self, offset: Offset) -> str:
        element = self._element(offset)
        return element if self.element == "f32" else self.kernel.op(f"arith.extf {element} : {self.element} to f32")


def ceil_div(a: Number, b: Offset) -> Number:
    return (a + (b - 1)) // b  # type: ignore[return-value]


def unravel(position: Offset, counts: Sequence[Offset]) -> list[Offset]:
    """Returns the coordinates of a row-major position in a grid of these sizes."""
    coordinates: list[Offset] = []
    for count in reversed(counts[1:]):
        coordinates.insert(0, position % count)
        position //= count
    return [position if counts[0] != 1 else 0, *coordinates]
