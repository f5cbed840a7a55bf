"""Defines the kernel that computes each element of its result on its own, from elements of its operands.

It stands for a group of elementwise ops, views, concatenations and pads. The views become arithmetic on indices, and
each part of a concatenation becomes a masked load, so nothing between the operands and the result is stored.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from runner.graph.nodes import Shape
from runner.graph.ops.epilogue import TORCH_FUNCTIONS
from runner.graph.ops.fused import FusedOp
from runner.graph.sizes import Formula, Size, fixed

ROW, COLUMN, INSIDE = "row", "column", "inside"
"""These name an element's place in the result, and the mask that is false past the result's edges."""

Term: TypeAlias = str | float | int | Formula
"""An instruction's argument is a float literal, a size, or the name of a place, an operand or an earlier step."""


def _load(buffer: torch.Tensor, offset: torch.Tensor | int, mask: torch.Tensor) -> torch.Tensor:
    values = buffer.reshape(-1).to(torch.promote_types(buffer.dtype, torch.float32))
    return torch.where(mask, values[offset * mask], 0.0) if len(values) else values.new_zeros(mask.shape)


_FUNCTIONS: Mapping[str, Callable[..., Any]] = {
    **TORCH_FUNCTIONS,
    "quotient": operator.floordiv,
    "remainder": operator.mod,
    "less": operator.lt,
    "not_less": operator.ge,
    "both": operator.and_,
    "where": lambda condition, yes, no: torch.where(torch.as_tensor(condition), yes, no),
    "load": _load,
}


@dataclass(frozen=True)
class ElementwiseStep:
    function: str
    arguments: tuple[Term, ...]


@dataclass(frozen=True)
class Elementwise(FusedOp):
    """Runs a straight-line program for each element of a matrix. The last step gives the value to store."""

    rows: Size
    columns: Size
    operand_sizes: tuple[Size, ...]
    steps: tuple[ElementwiseStep, ...]
    arithmetic: int
    """This many of the steps compute with the operands' values, and not with indices."""

    dtype = torch.float32

    @property
    def shape(self) -> Shape:
        return self.rows, self.columns

    @property
    def flops(self) -> Size:
        return self.arithmetic * self.size

    @property
    def only_moves(self) -> bool:
        """Tells whether every result is a copy of an operand's element, or zero."""
        literals = (term for step in self.steps for term in step.arguments if isinstance(term, float))
        return not self.arithmetic and not any(literals)

    def reference(self, *operands: torch.Tensor) -> torch.Tensor:
        inside = torch.ones(fixed(self.rows), fixed(self.columns), dtype=torch.bool)
        values = {ROW: torch.arange(inside.shape[0])[:, None], COLUMN: torch.arange(inside.shape[1]), INSIDE: inside}
        values |= {f"operand{n}": tensor for n, tensor in enumerate(operands)}
        for n, step in enumerate(self.steps):
            arguments = (values[term] if isinstance(term, str) else term for term in step.arguments)
            values[f"step{n}"] = _FUNCTIONS[step.function](*arguments)
        return values[f"step{len(self.steps) - 1}"]
