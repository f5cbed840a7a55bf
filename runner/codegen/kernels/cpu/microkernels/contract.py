"""Defines what the loop nests of the GEMM and of attention need from an instruction set.

A loop nest counts K in lanes. A lane holds one float, or two 16-bit values or four int8 codes that are adjacent along
K. One step broadcasts a lane of the input, loads a vector of the packed weights, and multiplies them into a vector of
accumulators.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, Generic, Protocol, TypeVar

from runner.codegen.kernels.emitter import Kernel
from runner.codegen.kernels.integers import IntBuffer, IntVector
from runner.codegen.kernels.values import Buffer, Offset, R, Register, Vector
from runner.core.targets.cpu import VectorUnit
from runner.graph.sizes import Size

Sums = TypeVar("Sums", bound=Register)


class Matrix(Protocol[R]):
    """Addresses an operand's lanes."""

    def load(self, offset: Offset, /) -> R: ...

    def broadcast(self, offset: Offset, /) -> R: ...

    def store(self, offset: Offset, vector: R, /) -> None: ...

    def address(self, offset: Offset, /) -> Offset: ...

    def prefetch(self, offset: Offset, /, *, is_near: bool = False) -> None: ...


class Microkernel(ABC, Generic[R, Sums]):
    """Multiplies registers of the type `R` into accumulators of the type `Sums`."""

    depth: ClassVar[int]
    """A lane holds this many elements."""
    on_tiles: ClassVar[str | None] = None
    """This instruction of AMX does the same for whole tiles."""

    def __init__(self, k: Kernel, unit: VectorUnit) -> None:
        self.k, self.unit = k, unit

    @property
    def tile(self) -> tuple[int, int]:
        """Returns how many rows and vectors of accumulators fit in the registers, beside the operands."""
        return self.unit.tile

    @abstractmethod
    def bind(self, lanes: Size) -> Matrix[R]:
        """Binds the kernel's next buffer as an operand."""

    @abstractmethod
    def zero(self) -> Sums:
        """Returns an empty accumulator."""

    @abstractmethod
    def multiply_add(self, x: R, weights: R, acc: Sums) -> Sums:
        """Adds the products within each lane of `x` and of `weights` to that lane of `acc`."""

    def finish(self, acc: Sums) -> Sums:
        """Returns an accumulator's sums after its last step."""
        return acc


class FloatMicrokernel(Microkernel[R, Vector]):
    """Sums in float32, and can pack operands from floats while the kernel runs."""

    def zero(self) -> Vector:
        return self.k.vector(0.0)

    @abstractmethod
    def in_scratch(self, memory: Buffer) -> Matrix[R]:
        """Returns scratch memory as an operand."""

    @abstractmethod
    def pack(self, rows: Sequence[Vector]) -> R:
        """Makes each lane from that lane of `depth` vectors, which are neighbours along K."""

    @abstractmethod
    def pack_run(self, source: Buffer, offset: Offset, count: int) -> R:
        """Makes a register from at most `depth` vectors' worth of neighbours along K. The other lanes are zero."""


class IntegerMicrokernel(Microkernel[IntVector, IntVector]):
    """Adds each lane's products to an int32. The weights are signed. The input is unsigned if it has 8 bits."""

    input_offset: ClassVar[int] = 0
    """The sums are those of the input's codes minus this."""

    def bind(self, lanes: Size) -> IntBuffer:
        return IntBuffer.bind(self.k, lanes)

    def zero(self) -> IntVector:
        return IntVector.filled(self.k, 0)
