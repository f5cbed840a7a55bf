"""Defines long reductions, softmaxes and GEMMs of two computed matrices. The CPU's kernels add up in blocks."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import torch
from torch.fx import Node

from runner.graph.edit import emit, permute, reshape
from runner.graph.nodes import Shape, arguments, aten, operand, shape
from runner.graph.ops.fused import FusedOp
from runner.graph.sizes import Size, product
from runner.graph.views import View, as_view


@dataclass(frozen=True)
class Sum(FusedOp):
    """Sums a tensor of [outer, length, inner] along its middle axis."""

    outer: Size
    length: Size
    inner: Size

    @property
    def shape(self) -> Shape:
        return self.outer, 1, self.inner

    @property
    def flops(self) -> Size:
        return self.outer * self.length * self.inner

    def reference(self, *operands: torch.Tensor) -> torch.Tensor:
        return operands[0].sum(1)


@dataclass(frozen=True)
class RunningSum(Sum):
    """Gives every partial sum along the middle axis, as `cumsum` does."""

    @property
    def shape(self) -> Shape:
        return self.outer, self.length, self.inner

    def reference(self, *operands: torch.Tensor) -> torch.Tensor:
        return operands[0].cumsum(1)


@dataclass(frozen=True)
class Maximum(Sum):
    def reference(self, *operands: torch.Tensor) -> torch.Tensor:
        return operands[0].amax(1)


@dataclass(frozen=True)
class Minimum(Sum):
    def reference(self, *operands: torch.Tensor) -> torch.Tensor:
        return operands[0].amin(1)


@dataclass(frozen=True)
class Softmax(FusedOp):
    """Computes the softmax of each row, or its logarithm."""

    rows: Size
    length: Size
    is_logarithm: bool

    @property
    def shape(self) -> Shape:
        return self.rows, self.length

    @property
    def flops(self) -> Size:
        return 4 * self.size

    def reference(self, *operands: torch.Tensor) -> torch.Tensor:
        return operands[0].log_softmax(1) if self.is_logarithm else operands[0].softmax(1)


@dataclass(frozen=True)
class BatchedProduct(FusedOp):
    """Multiplies a view of [batch, M, K] by a view of [batch, K, N], which must be contiguous along N."""

    left: View
    right: View

    @property
    def shape(self) -> Shape:
        return *self.left.shape[:2], self.right.shape[2]

    @property
    def flops(self) -> Size:
        return 2 * self.size * self.left.shape[2]

    def reference(self, *operands: torch.Tensor) -> torch.Tensor:
        return self.left.read(operands[0]) @ self.right.read(operands[1])


def along(kind: type[Sum], x: Node, axes: list[int]) -> Node:
    """Emits the op over some axes, which stay in the result. Each run of adjacent axes takes one dispatch."""
    if x.target is aten.permute.default:
        order = [axis % len(shape(x)) for axis in arguments(x)["dims"]]
        return permute(along(kind, operand(x), [order[axis] for axis in axes]), order)
    for is_summed, run in itertools.groupby(reversed(range(len(shape(x)))), axes.__contains__):
        adjacent, sizes = sorted(run), shape(x)
        parts = sizes[: adjacent[0]], sizes[adjacent[0] : adjacent[-1] + 1], sizes[adjacent[-1] + 1 :]
        if is_summed:
            op = kind(*map(product, parts))
            middle = parts[1] if kind is RunningSum else (1,) * len(adjacent)
            x = reshape(emit(op, reshape(x, (op.outer, op.length, op.inner))), (*parts[0], *middle, *parts[2]))
    return x


def multiply(a: Node, b: Node) -> Node:
    """Emits the GEMM of two batches of matrices."""
    (left, left_view), (right, right_view) = as_view(a), as_view(b)
    if right_view.strides[2] != 1:
        right, right_view = b, View.dense(shape(b))
    return emit(BatchedProduct(left_view, right_view), left, right)
