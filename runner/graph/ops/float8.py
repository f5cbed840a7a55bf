"""Linear layers in 8-bit floats, for Hopper's tensor cores. Each row of either operand has a scale of its own."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch.fx import Node
from torch.nn import functional

from runner.graph.edit import emit, reshape
from runner.graph.nodes import Shape, aten, operand, shape
from runner.graph.ops.epilogue import EpilogueOp
from runner.graph.ops.fused import FusedOp
from runner.graph.sizes import Size, fixed, product

E4M3 = torch.float8_e4m3fn
HIGHEST = 448.0
FINEST_SCALE = 1e-30
GRANULE = 32
"""A row's length is a multiple of this. So many bytes follow it too, of which the first four are its scale."""


def rounded(x: torch.Tensor) -> torch.Tensor:
    """Simulates the rounding of a layer's input, or of its weight."""
    return _levels(x).to(x.dtype) * _scales(x)


@dataclass(frozen=True)
class Float8Rows(FusedOp):
    """Rounds and scales each row. One that is not all finite gets a scale of NaN."""

    rows: Size
    depth: int
    dtype: ClassVar[torch.dtype] = torch.int8

    @property
    def shape(self) -> Shape:
        return self.rows, self.depth + GRANULE

    @property
    def flops(self) -> Size:
        return 3 * self.rows * self.depth

    def reference(self, *operands: torch.Tensor) -> torch.Tensor:
        x = operands[0].float()
        return torch.cat([_bytes(x), functional.pad(_scales(x).view(torch.int8), (0, GRANULE - 4))], 1)


@dataclass(frozen=True)
class Float8Linear(EpilogueOp):
    """The product of what `Float8Rows` gives and a weight's bytes, [columns, depth]. Its scales are the epilogue's."""

    rows: Size
    columns: int
    depth: int
    dtype: ClassVar[torch.dtype] = torch.float32

    @property
    def shape(self) -> Shape:
        return self.rows, self.columns

    @property
    def flops(self) -> Size:
        return 2 * self.size * self.depth

    def reference(self, *operands: torch.Tensor) -> torch.Tensor:
        rows, weight, *extra = operands
        x, scales = rows[:, : self.depth].view(E4M3), rows[:, self.depth :].view(torch.float32)[:, :1]
        return self.epilogue.reference(x.float() @ weight.view(E4M3).float().T * scales, extra)


def is_rounded(x: Node) -> bool:
    return x.target is rounded


def multiply(marker: Node, weight: Node) -> Node:
    """Emits a layer whose input is `marker`."""
    x, (columns, depth) = operand(marker), map(fixed, shape(weight))
    rows = product(shape(x)[:-1])
    scaled = emit(Float8Rows(rows, depth), reshape(x, (rows, depth)))
    sums = emit(Float8Linear(rows, columns, depth), scaled, emit(_bytes, weight))
    return emit(aten.mul.Tensor, sums, reshape(emit(_scales, weight), (columns,)))


def _scales(x: torch.Tensor) -> torch.Tensor:
    return (x.abs().amax(-1, True) / HIGHEST).clamp_min(FINEST_SCALE) + (x * 0).sum(-1, True)


def _levels(x: torch.Tensor) -> torch.Tensor:
    return (x / _scales(x)).clamp(-HIGHEST, HIGHEST).to(E4M3)


def _bytes(x: torch.Tensor) -> torch.Tensor:
    return _levels(x).view(torch.int8)
