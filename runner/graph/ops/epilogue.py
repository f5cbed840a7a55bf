"""Defines epilogues, which are the elementwise work that a kernel does on its results before it stores them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch.nn import functional

from runner.graph.ops.codes import CodeLayout
from runner.graph.ops.fused import FusedOp
from runner.graph.sizes import Size, fixed

T = TypeVar("T")

RESULT = "result"

_SHORT = 5
_POLYNOMIALS = ("erf", "tanh", "sigmoid", "gelu", "gelu_tanh", "sin", "cos")

TORCH_FUNCTIONS: Mapping[str, Callable[..., torch.Tensor]] = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "div": lambda a, b: a / b,
    "at_least": torch.clamp_min,
    "at_most": torch.clamp_max,
    "leaky_relu": functional.leaky_relu,
    "erf": torch.erf,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "sin": torch.sin,
    "cos": torch.cos,
}
"""An epilogue's step may name any of these functions. Every back end implements all but those in `CPU_ONLY`."""

CPU_ONLY = ("sin", "cos")


@dataclass(frozen=True)
class EpilogueStep:
    """Calls one function. An argument is a literal, or the name of the result, an operand or an earlier step."""

    function: str
    arguments: tuple[str | float, ...]


@dataclass(frozen=True)
class Operand:
    """Describes a tensor of `size` elements that is broadcast over the results, seen as rows and columns."""

    size: Size
    row_stride: Size
    per_column: bool
    codes: CodeLayout | None = None
    """If this is set, the tensor is stored as 8-bit codes. It then has an element for every result."""

    def as_matrix(self, tensor: torch.Tensor, sizes: torch.Size) -> torch.Tensor:
        values = self.codes.dequantize(tensor) if self.codes else tensor
        return values.contiguous().as_strided(sizes, (fixed(self.row_stride), int(self.per_column)))


@dataclass(frozen=True)
class Epilogue:
    """Holds a straight-line program whose last step gives the value to store."""

    operands: tuple[Operand, ...] = ()
    steps: tuple[EpilogueStep, ...] = ()

    @property
    def last(self) -> str:
        """Returns the name of the value that the epilogue computes so far."""
        return f"step{len(self.steps) - 1}" if self.steps else RESULT

    @property
    def is_long(self) -> bool:
        return len(self.steps) > _SHORT or any(step.function in _POLYNOMIALS for step in self.steps)

    def with_step(self, function: str, *arguments: str | float) -> Epilogue:
        return Epilogue(self.operands, (*self.steps, EpilogueStep(function, arguments)))

    def with_operand(self, operand: Operand) -> tuple[Epilogue, str]:
        return Epilogue((*self.operands, operand), self.steps), f"operand{len(self.operands)}"

    def run(self, functions: Mapping[str, Callable[..., T]], result: T, operands: Sequence[T]) -> T:
        """Interprets the steps over tensors, or over a kernel's vectors."""
        values: dict[str, Any] = {RESULT: result} | {f"operand{n}": item for n, item in enumerate(operands)}
        for n, step in enumerate(self.steps):
            arguments = [values[item] if isinstance(item, str) else item for item in step.arguments]
            values[f"step{n}"] = result = functions[step.function](*arguments)
        return result

    def reference(self, result: torch.Tensor, operands: Sequence[torch.Tensor]) -> torch.Tensor:
        matrix = result.reshape(-1, result.shape[-1])
        broadcast = [own.as_matrix(tensor, matrix.shape) for own, tensor in zip(self.operands, operands, strict=True)]
        return self.run(TORCH_FUNCTIONS, matrix, broadcast)


@dataclass(frozen=True, kw_only=True)
class EpilogueOp(FusedOp):
    """Adds an epilogue to a fused op. The result's last axis is its columns, and its operands follow the op's own."""

    epilogue: Epilogue = Epilogue()
