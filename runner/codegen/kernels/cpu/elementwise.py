"""Generates the kernel for a group of elementwise ops and views, with the result's columns along the vector lanes.

An index is kept as a scalar for as long as it grows evenly from lane to lane. That shows which loads are contiguous and
which are broadcasts, and only the others are gathers.
"""

from __future__ import annotations

import operator
from dataclasses import dataclass
from typing import Any

from runner.codegen.kernels.cpu.tiles import share
from runner.codegen.kernels.emitter import Kernel
from runner.codegen.kernels.functions import VECTOR_FUNCTIONS
from runner.codegen.kernels.values import Buffer, Offset, Vector, ceil_div
from runner.core.targets.cpu import VectorUnit
from runner.graph.ops.elementwise import COLUMN, INSIDE, ROW, Elementwise, ElementwiseStep
from runner.graph.sizes import smaller

# A row that is longer than this is shared between tasks.
_COLUMN_BLOCK = 4096
_ON_VECTORS = {"add": "addi", "mul": "muli", "quotient": "divui", "remainder": "remui"}
_ON_SCALARS = {"add": operator.add, "mul": operator.mul, "quotient": operator.floordiv, "remainder": operator.mod}


@dataclass(frozen=True)
class _Ramp:
    """Holds the index `first + lane * step`."""

    first: Offset
    step: Offset = 0


@dataclass(frozen=True)
class _Indices:
    """Holds any index in each lane."""

    name: str


def elementwise(k: Kernel, op: Elementwise, unit: VectorUnit) -> None:
    program = _Program(k, op)
    blocks = ceil_div(op.columns, _COLUMN_BLOCK)
    if blocks != 1:
        with k.loop(*share(k, op.rows * blocks, smaller(op.columns, _COLUMN_BLOCK))) as n:
            start = n % blocks * _COLUMN_BLOCK
            program.row(n // blocks, start, k.min(start + _COLUMN_BLOCK, op.columns), {})
        return
    first, stop = share(k, op.rows, op.columns)
    # The rows are counted as lines and places in them, which takes the divisions by their sizes out of the inner loop.
    length: Any = next(
        (step.arguments[1] for step in op.steps if step.arguments[0] == ROW and step.function == "remainder"), op.rows
    )
    lines = first // k.max(length, 1), ceil_div(stop, k.max(length, 1))
    with k.loop(*lines) as line, k.loop(k.max(first - line * length, 0), k.min(stop - line * length, length)) as place:
        known = {ElementwiseStep("quotient", (ROW, length)): line, ElementwiseStep("remainder", (ROW, length)): place}
        program.row(line * length + place, 0, op.columns, known)


class _Program:
    def __init__(self, k: Kernel, op: Elementwise) -> None:
        self.k, self.op, self.type = k, op, f"vector<{k.lanes}xindex>"
        self.operands = {f"operand{n}": k.bind(size) for n, size in enumerate(op.operand_sizes)}
        self.result = k.bind(op.size)

    def row(self, row: Offset, start: Offset, stop: Offset, known: dict[ElementwiseStep, Offset]) -> None:
        k, whole = self.k, start + (stop - start) // self.k.lanes * self.k.lanes
        with k.loop(start, whole, k.lanes) as column:
            self.result.store(row * self.op.columns + column, self.vector(row, column, None, known))
        if self.op.columns % k.lanes != 0:
            with k.loop(whole, stop, k.lanes) as column:
                values = self.vector(row, column, k.first_lanes(stop - column), known)
                self.result.store(row * self.op.columns + column, values, stop - column)

    def vector(self, row: Offset, column: Offset, inside: str | None, known: dict[ElementwiseStep, Offset]) -> Vector:
        """Runs the steps for one vector of results. A mask of None has every lane set."""
        values: dict[str, Any] = {ROW: _Ramp(row), COLUMN: _Ramp(column, 1), INSIDE: inside, **self.operands}
        for n, step in enumerate(self.op.steps):
            terms = (
                values[x] if isinstance(x, str) else x if isinstance(x, float) else _Ramp(x) for x in step.arguments
            )
            values[f"step{n}"] = _Ramp(known[step]) if step in known else self.apply(step.function, *terms)
        result: Vector = values[f"step{len(self.op.steps) - 1}"]
        return result

    def apply(self, function: str, a: Any, *rest: Any) -> Any:
        k = self.k
        if function == "load":
            return self.load(a, *rest)
        if function == "where":
            return k.where(a, *rest) if a else k.vector(rest[0])
        if function == "both":
            return k.op(f"arith.andi {a}, {rest[0]} : {k.mask_type}") if a else rest[0]
        if function in ("less", "not_less"):
            return self.compare(function == "less", a, *rest)
        return (
            self.arithmetic(function, a, *rest)
            if isinstance(a, _Ramp | _Indices)
            else VECTOR_FUNCTIONS[function](a, *rest)
        )

    def arithmetic(self, function: str, a: _Ramp | _Indices, b: _Ramp | _Indices) -> _Ramp | _Indices:
        if isinstance(a, _Ramp) and isinstance(b, _Ramp):
            if function == "add":
                return _Ramp(a.first + b.first, a.step + b.step)
            if function == "mul" or a.step == 0:
                divisor = b.first if function == "mul" else self.k.max(b.first, 1)  # An empty operand is never read.
                return _Ramp(_ON_SCALARS[function](a.first, divisor), a.step * b.first)
        return _Indices(
            self.k.op(f"arith.{_ON_VECTORS[function]} {self.lanes(a)}, {self.lanes(b, function)} : {self.type}")
        )

    def compare(self, is_less: bool, a: _Ramp | _Indices, b: _Ramp) -> str:
        k = self.k
        if not isinstance(a, _Ramp) or a.step not in (0, 1):
            return k.op(f"arith.cmpi {'slt' if is_less else 'sge'}, {self.lanes(a)}, {self.lanes(b)} : {self.type}")
        below = k.first_lanes(b.first - a.first if a.step else k.pick(k.less(a.first, b.first), k.lanes, 0))
        return (
            below if is_less else k.op(f"arith.xori {below}, {k.constant('dense<true>', k.mask_type)} : {k.mask_type}")
        )

    def load(self, buffer: Buffer, at: _Ramp | _Indices, mask: str | None) -> Vector:
        k = self.k
        if isinstance(at, _Ramp) and at.step == 0 and not mask:
            return buffer.broadcast(at.first)
        if isinstance(at, _Ramp) and at.step == 1:
            return buffer.masked_load(at.first, mask) if mask else buffer.load(at.first)
        return buffer.gather_lanes(self.lanes(at), self.type, mask or k.first_lanes(k.lanes))

    def lanes(self, index: _Ramp | _Indices, function: str = "") -> str:
        k = self.k
        if isinstance(index, _Indices):
            return index.name
        start = k.max(index.first, 1) if function in ("quotient", "remainder") else index.first
        first, step = (k.op(f"vector.broadcast {k.index(x)} : index to {self.type}") for x in (start, index.step))
        steps = k.op(f"arith.muli {step}, {k.constant(f'dense<{[*range(k.lanes)]}>', self.type)} : {self.type}")
        return k.op(f"arith.addi {first}, {steps} : {self.type}")
