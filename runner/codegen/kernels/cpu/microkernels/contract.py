"""Defines what the GEMM's loop nest needs from an instruction set.

The loop nest counts K in lanes. A lane holds one float, or four int8 codes that are adjacent along K. One step
broadcasts a lane of the input, loads a vector of the packed weights, and multiplies them into an accumulator.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Generic, Protocol, TypeVar

from runner.codegen.kernels.emitter import Kernel, Offset, R, Register
from runner.codegen.kernels.integers import IntBuffer, IntVector
from runner.core.targets.cpu import VectorUnit
from runner.graph.sizes import Size

R_co = TypeVar("R_co", bound=Register, covariant=True)


class Matrix(Protocol[R_co]):
    def load(self, offset: Offset, /) -> R_co: ...

    def broadcast(self, offset: Offset, /) -> R_co: ...

    def prefetch(self, offset: Offset, /, *, is_near: bool = False) -> None: ...


class Microkernel(ABC, Generic[R]):
    def __init__(self, k: Kernel, unit: VectorUnit) -> None:
        self.k, self.unit = k, unit

    @property
    def tile(self) -> tuple[int, int]:
        """Returns how many rows and vectors of accumulators fit in the registers, beside the operands."""
        return self.unit.tile

    @abstractmethod
    def bind(self, size: Size, element: str) -> Matrix[R]:
        """Binds the kernel's next buffer as an operand that is stored in the given MLIR type."""

    @abstractmethod
    def zero(self) -> R:
        """Returns an empty accumulator."""

    @abstractmethod
    def multiply_add(self, x: R, weights: R, acc: R) -> R:
        """Adds the product of each lane of `x` and of `weights` to that lane of `acc`."""

    def finish(self, acc: R) -> R:
        """Returns an accumulator's sums after its last step."""
        return acc


class Int8Microkernel(Microkernel[IntVector]):
    """Multiplies unsigned codes by signed ones, and adds each lane's four products to an int32 without saturating."""

    def bind(self, size: Size, element: str) -> IntBuffer:
        return IntBuffer.bind(self.k, size)

    def zero(self) -> IntVector:
        return IntVector.filled(self.k, 0)
