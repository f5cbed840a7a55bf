"""Defines the table that lets a kernel visit only the tokens of a padded batch that are not padding."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from runner.graph.nodes import Shape
from runner.graph.ops.fused import FusedOp
from runner.graph.sizes import Size, fixed


@dataclass(frozen=True)
class ValidRows(FusedOp):
    """Lists the rows of a matrix that hold valid tokens, given each sequence's length as int32.

    The result starts with the number of those rows, and their indices follow. Whatever comes after them is undefined.
    """

    batch: Size
    length: Size
    is_batch_first: bool
    """If true, the matrix is [batch, length] flattened, and otherwise it is [length, batch]."""

    @property
    def shape(self) -> Shape:
        return (1 + self.batch * self.length,)

    @property
    def flops(self) -> Size:
        return 0

    def reference(self, *operands: torch.Tensor) -> torch.Tensor:
        (lengths,), batch, length = operands, fixed(self.batch), fixed(self.length)
        strides = (length, 1) if self.is_batch_first else (1, batch)
        rows = torch.arange(batch * length).as_strided((batch, length), strides)
        valid = rows[torch.arange(length) < lengths[:, None]]
        return torch.cat([torch.tensor([len(valid)]), valid, valid.new_zeros(batch * length - len(valid))]).int()
