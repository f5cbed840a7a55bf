"""A matrix product with a constant weight."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import torch
from torch.fx import Graph, Node

from runner.graph.edit import apply, emit, permute, reshape
from runner.graph.nodes import Shape, arguments, aten, is_constant, is_float32, operand, shape
from runner.graph.ops import float8, integer, panels
from runner.graph.ops.epilogue import EpilogueOp
from runner.graph.ops.panels import Packing
from runner.graph.ops.window import Window
from runner.graph.sizes import Size, fixed, formulas_in, product
from runner.graph.views import View, as_view


@dataclass(frozen=True)
class Linear(EpilogueOp):
    """epilogue(x @ weight.T), with x as [rows, depth] and the weight packed in panels."""

    rows: Size
    columns: int
    depth: int
    packing: Packing = Packing()

    @property
    def shape(self) -> Shape:
        return self.rows, self.columns

    @property
    def flops(self) -> Size:
        return 2 * self.rows * self.columns * self.depth

    def reference(self, *operands: torch.Tensor) -> torch.Tensor:
        x, packed, *extra = operands
        weight = panels.unpack(packed, self.columns)[0].to(x.dtype)
        return self.epilogue.reference(x @ weight.T, extra)


def recognize(graph: Graph) -> None:
    """Spells every product with a constant matrix as `aten.linear`."""
    apply(graph, {aten.mm.default, aten.addmm.default}, _from_matrix_product)
    apply(graph, {aten.bmm.default}, _from_batched_product)


def fuse(graph: Graph, packing: Packing) -> None:
    apply(graph, {aten.linear.default}, partial(_fuse, packing=packing))


def is_supported(node: Node) -> bool:
    x, weight = operand(node, 0), operand(node, 1)
    return is_float32(x, weight) and is_constant(weight) and not is_constant(x) and len(shape(weight)) == 2


def _from_matrix_product(node: Node) -> Node | None:
    *addend, x, matrix = node.args
    assert isinstance(x, Node) and isinstance(matrix, Node)
    scales = arguments(node)
    if (
        not is_constant(matrix)
        or not is_float32(x, matrix)
        or (scales.get("alpha", 1), scales.get("beta", 1)) != (1, 1)
    ):
        return None
    weight = permute(matrix, (1, 0))
    if addend and shape(operand(node)) != shape(weight)[:1]:
        return emit(aten.add.Tensor, emit(aten.linear.default, x, weight), *addend)
    return emit(aten.linear.default, x, weight, *addend)


def _from_batched_product(node: Node) -> Node | None:
    x, matrices = operand(node, 0), operand(node, 1)
    source, view = as_view(matrices)
    if not is_constant(source) or not is_float32(x, matrices) or view.strides[0] or formulas_in(view.shape[1:]):
        return None
    depth, columns = view.shape[1:]
    matrix = View(view.shape[1:], view.strides[1:], view.offset, view.extent)
    if matrix.is_whole_buffer:
        return emit(aten.linear.default, x, permute(reshape(source, (depth, columns)), (1, 0)))
    if matrix.permute((1, 0)).is_whole_buffer:
        return emit(aten.linear.default, x, reshape(source, (columns, depth)))
    return emit(aten.linear.default, x, permute(emit(aten.select.int, matrices, 0, 0), (1, 0)))


def _fuse(node: Node, packing: Packing) -> Node | None:
    if not is_supported(node):
        return None
    x, weight, bias = arguments(node).values()
    columns, depth = map(fixed, shape(weight))
    op = Linear(product(shape(x)[:-1]), columns, depth, packing)
    if integer.is_rounded(x):
        result = integer.multiply(x, operand(x), weight, weight, Window(op.rows, (1, 1), (1, 1), (1, 1)))
    elif float8.is_rounded(x):
        result = float8.multiply(x, weight)
    else:
        result = emit(
            op, reshape(x, (op.rows, depth)), emit(panels.pack, reshape(weight, (1, columns, depth)), packing)
        )
    result = reshape(result, shape(node))
    return result if bias is None else emit(aten.add.Tensor, result, bias)
