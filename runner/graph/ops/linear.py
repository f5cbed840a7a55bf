"""Defines the linear layer, which is a GEMM with a constant weight."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import torch
from torch.fx import Graph, Node

from runner.graph.edit import apply, emit, permute, reshape
from runner.graph.nodes import Shape, arguments, aten, is_constant, is_float32, operand, shape
from runner.graph.ops import blocks, float8, int16, integer, panels
from runner.graph.ops.epilogue import EpilogueOp
from runner.graph.ops.panels import Packing
from runner.graph.ops.window import Window
from runner.graph.sizes import Size, fixed, formulas_in, product
from runner.graph.views import View, as_view


@dataclass(frozen=True)
class Linear(EpilogueOp):
    """Computes epilogue(x @ weight.T), where x is [M, K] and the weight is [N, K], packed in panels."""

    M: Size
    N: int
    K: int
    packing: Packing = Packing()
    skips_padding: bool = False
    """If true, the operand after the weight is a `ValidRows` table, and the result's other rows are undefined."""
    has_few_rows: bool = False
    """If true, a dynamic M is usually small, so the time goes into reading the weight."""

    @property
    def shape(self) -> Shape:
        return self.M, self.N

    @property
    def flops(self) -> Size:
        return 2 * self.M * self.N * self.K

    def reference(self, *operands: torch.Tensor) -> torch.Tensor:
        x, packed, *extra = operands
        weight = panels.unpack(packed, self.N, self.packing.depth)[0].to(x.dtype)
        return self.epilogue.reference(x @ weight.T, extra[self.skips_padding :])


def recognize(graph: Graph) -> None:
    """Rewrites every matrix multiplication by a constant matrix as `aten.linear`."""
    apply(graph, {aten.mm.default, aten.addmm.default}, _from_mm)
    apply(graph, {aten.bmm.default}, _from_bmm)


def fuse(graph: Graph, packing: Packing, *, has_few_rows: bool = False) -> None:
    apply(graph, {aten.linear.default}, partial(_fuse, packing=packing, has_few_rows=has_few_rows))


def is_supported(node: Node) -> bool:
    x, weight = operand(node, 0), operand(node, 1)
    return is_float32(x, weight) and is_constant(weight) and not is_constant(x) and len(shape(weight)) == 2


def _from_mm(node: Node) -> Node | None:
    *addend, x, matrix = node.args
    assert isinstance(x, Node) and isinstance(matrix, Node)
    is_scaled = any(arguments(node).get(name, 1) != 1 for name in ("alpha", "beta"))
    if not is_constant(matrix) or not is_float32(x, matrix) or is_scaled:
        return None
    weight = permute(matrix, (1, 0))
    if addend and shape(operand(node)) != shape(weight)[:1]:
        return emit(aten.add.Tensor, emit(aten.linear.default, x, weight), *addend)
    return emit(aten.linear.default, x, weight, *addend)


def _from_bmm(node: Node) -> Node | None:
    x, matrices = operand(node, 0), operand(node, 1)
    source, view = as_view(matrices)
    if not is_constant(source) or not is_float32(x, matrices) or view.strides[0] or formulas_in(view.shape[1:]):
        return None
    K, N = view.shape[1:]
    matrix = View(view.shape[1:], view.strides[1:], view.offset, view.extent)
    if matrix.is_whole_buffer:
        return emit(aten.linear.default, x, permute(reshape(source, (K, N)), (1, 0)))
    if matrix.permute((1, 0)).is_whole_buffer:
        return emit(aten.linear.default, x, reshape(source, (N, K)))
    return emit(aten.linear.default, x, permute(emit(aten.select.int, matrices, 0, 0), (1, 0)))


def _fuse(node: Node, packing: Packing, has_few_rows: bool) -> Node | None:
    if not is_supported(node):
        return None
    x, weight, bias = arguments(node).values()
    N, K = map(fixed, shape(weight))
    packing = packing.for_weight(weight).for_runs_of(K)
    op = Linear(product(shape(x)[:-1]), N, K, packing, has_few_rows=has_few_rows)
    if x.target is float8.fake_quantize:
        result = float8.multiply(x, weight)
    elif x.target is int16.fake_quantize:
        result = int16.multiply(x, weight)
    elif blocks.is_quantized(weight):
        result = blocks.multiply(x, weight, has_few_rows=has_few_rows)
    elif in_int8 := integer.multiply(x, weight, weight, Window(op.M, (1, 1), (1, 1), (1, 1))):
        result = in_int8
    else:
        result = emit(op, reshape(x, (op.M, K)), emit(panels.pack, reshape(weight, (1, N, K)), packing))
    result = reshape(result, shape(node))
    return result if bias is None else emit(aten.add.Tensor, result, bias)
