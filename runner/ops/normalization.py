"""Layer and RMS normalisation over the last axes."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch.fx import Graph, Node

from runner.graph.edit import apply, emit, reshape
from runner.graph.nodes import Shape, arguments, aten, is_constant, is_float32, operand, shape, sole_user
from runner.graph.sizes import Size, fixed, formulas_in, product
from runner.ops.epilogue import EpilogueOp


@dataclass(frozen=True)
class LayerNorm(EpilogueOp):
    """Gives each row mean 0 and variance 1. The learned scale and shift are the epilogue's."""

    rows: Size
    columns: int
    epsilon: float
    is_centred: ClassVar[bool] = True

    @property
    def shape(self) -> Shape:
        return self.rows, self.columns

    @property
    def flops(self) -> Size:
        return 6 * self.size

    def reference(self, *operands: torch.Tensor) -> torch.Tensor:
        x, *extra = operands
        return self.epilogue.reference(torch.layer_norm(x, [self.columns], eps=self.epsilon), extra)


@dataclass(frozen=True)
class RmsNorm(LayerNorm):
    """The same about zero, in place of the row's mean."""

    is_centred = False

    def reference(self, *operands: torch.Tensor) -> torch.Tensor:
        x, *extra = operands
        return self.epilogue.reference(torch.rms_norm(x, [self.columns], eps=self.epsilon), extra)


def normalize(kind: type[LayerNorm], x: Node, axes: int, epsilon: float) -> Node:
    """Emits it over that many of the last axes."""
    op = kind(product(shape(x)[:-axes]), fixed(product(shape(x)[-axes:])), epsilon)
    return reshape(emit(op, reshape(x, op.shape)), shape(x))


def fuse(graph: Graph) -> None:
    apply(graph, {operator.getitem}, _fuse)


def _fuse(node: Node) -> Node | None:
    norm = operand(node)
    if norm.target is not aten.native_layer_norm.default or node.args[1] != 0 or not sole_user(norm):
        return None
    x, axes, scale, shift, epsilon = arguments(norm).values()
    if not is_float32(x) or is_constant(x) or formulas_in(axes):
        return None
    result = normalize(LayerNorm, x, len(axes), epsilon)
    if scale is not None:
        result = emit(aten.mul.Tensor, result, scale)
    return result if shift is None else emit(aten.add.Tensor, result, shift)
