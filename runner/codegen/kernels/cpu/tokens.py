"""Generates the table of a padded batch's valid rows, and reads it in the kernels that skip the padding."""

from __future__ import annotations

from runner.codegen.kernels.emitter import Kernel
from runner.codegen.kernels.integers import IntBuffer
from runner.codegen.kernels.values import Offset
from runner.core.targets.cpu import VectorUnit
from runner.graph.ops.tokens import ValidRows
from runner.graph.sizes import Size


def valid_rows(k: Kernel, op: ValidRows, unit: VectorUnit) -> None:
    lengths, table = IntBuffer.bind(k, op.batch), IntBuffer.bind(k, op.size)
    table.store_index(0, 0)
    with k.loop(0, op.batch) as sequence:
        count, length = table.load_index(0), lengths.load_index(sequence)
        with k.loop(0, length) as position:
            row = sequence * op.length + position if op.is_batch_first else position * op.batch + sequence
            table.store_index(1 + count + position, row)
        table.store_index(0, count + length)


class Rows:
    """Numbers the rows that a kernel computes. If it skips the padding, this binds the table as its next buffer."""

    def __init__(self, k: Kernel, rows: Size, *, skips_padding: bool) -> None:
        self._table = IntBuffer.bind(k, 1 + rows) if skips_padding else None
        self.count: Offset = self._table.load_index(0) if self._table else rows

    def __getitem__(self, number: Offset) -> Offset:
        """Returns where the row with this number lies in the operands and the result."""
        return self._table.load_index(1 + number) if self._table else number
