"""Applies a kernel's epilogue and stores its results."""

from __future__ import annotations

from runner.codegen.kernels.emitter import Kernel
from runner.codegen.kernels.functions import VECTOR_FUNCTIONS
from runner.codegen.kernels.values import Buffer, Offset, Vector
from runner.graph.ops.epilogue import Epilogue, EpilogueOp, Operand
from runner.graph.ops.fused import FusedOp


def load_operand(operand: Operand, buffer: Buffer, row: Offset, column: Offset, count: Offset) -> Vector:
    """Loads the values of an epilogue's operand that go with `count` adjacent results."""
    if operand.per_column:
        return buffer.load(row * operand.row_stride + column, count)
    return buffer.broadcast(row * operand.row_stride)


class Results:
    """Binds the epilogue's operands and the result, so a kernel must create it after binding its own operands."""

    def __init__(self, k: Kernel, op: FusedOp, one_row: Buffer | None = None) -> None:
        """With `one_row`, no result is bound, and every row is stored in that scratch memory."""
        self._epilogue = op.epilogue if isinstance(op, EpilogueOp) else Epilogue()
        self._operands = [(operand, k.bind(operand.size)) for operand in self._epilogue.operands]
        self._buffer = one_row or k.bind(op.size)
        self._columns = 0 if one_row else op.shape[-1]

    def finish(self, row: Offset, column: Offset, vector: Vector, count: Offset) -> None:
        """Applies the epilogue to `count` adjacent results, and stores them."""
        operands = [load_operand(operand, buffer, row, column, count) for operand, buffer in self._operands]
        self.store_partial(row, column, self._epilogue.run(VECTOR_FUNCTIONS, vector, operands), count)

    def prefetch(self, row: Offset, column: Offset) -> None:
        """Prefetches the cache lines that `finish` will touch at this position and that no other row shares."""
        self._buffer.prefetch(row * self._columns + column)
        for operand, buffer in self._operands:
            if operand.per_column and operand.row_stride != 0:
                buffer.prefetch(row * operand.row_stride + column)

    def store_partial(self, row: Offset, column: Offset, vector: Vector, count: Offset) -> None:
        """Stores accumulators without the epilogue, at the position where their results will go."""
        self._buffer.store(row * self._columns + column, vector, count)

    def load_partial(self, row: Offset, column: Offset, count: Offset) -> Vector:
        return self._buffer.load(row * self._columns + column, count)
