"""Defines layer and RMS normalisation over the last axes, and group normalisation as a case of the first."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch.fx import Graph, Node

from runner.graph.edit import apply, emit, reshape
from runner.graph.nodes import Shape, arguments, aten, is_constant, is_float32, operand, shape, sole_user
from runner.graph.ops.epilogue import EpilogueOp
from runner.graph.sizes import Size, fixed, formulas_in, product


@dataclass(frozen=True)
class LayerNorm(EpilogueOp):
    """Gives each row mean 0 and variance 1. The epilogue applies the learned scale and shift."""

    rows: Size
    columns: int
    epsilon: float
    skips_padding: bool = False
    """If true, the operand after x is a `ValidRows` table, and the result's other rows are undefined."""
    is_centred: ClassVar[bool] = True

    @property
    def shape(self) -> Shape:
        return self.rows, self.columns

    @property
    def flops(self) -> Size:
        return 6 * self.size

    def reference(self, *operands: torch.Tensor) -> torch.Tensor:
        x, *extra = operands
        norm = torch.layer_norm if self.is_centred else torch.rms_norm
        return self.epilogue.reference(norm(x, [self.columns], eps=self.epsilon), extra[self.skips_padding :])


@dataclass(frozen=True)
class RmsNorm(LayerNorm):
    """Divides each row by its root mean square, without subtracting its mean."""

    is_centred = False


def normalize(kind: type[LayerNorm], x: Node, axes: int, epsilon: float) -> Node:
    """Emits a normalisation of this kind over that many of the last axes."""
    op = kind(product(shape(x)[:-axes]), fixed(product(shape(x)[-axes:])), epsilon)
    return reshape(emit(op, reshape(x, op.shape)), shape(x))


def fuse(graph: Graph) -> None:
    apply(graph, {operator.getitem}, _fuse)


def _fuse(node: Node) -> Node | None:
    norm = operand(node)
    rewrite = _REWRITES.get(norm.target)
    if not rewrite or node.args[1] != 0 or not sole_user(norm):
        return None
    x = operand(norm)
    return rewrite(*arguments(norm).values()) if is_float32(x) and not is_constant(x) else None


def _layers(x: Node, axes: Shape, scale: Node | None, shift: Node | None, epsilon: float) -> Node | None:
    return None if formulas_in(axes) else _affine(normalize(LayerNorm, x, len(axes), epsilon), scale, shift)


def _groups(
    x: Node,
    scale: Node | None,
    shift: Node | None,
    batch: Size,
    channels: Size,
    pixels: Size,
    groups: int,
    epsilon: float,
) -> Node | None:
    if formulas_in((channels, pixels)):
        return None
    rows = normalize(LayerNorm, reshape(x, (batch * groups, channels // groups * pixels)), 1, epsilon)
    per_channel = (channels, *[1] * (len(shape(x)) - 2))
    return _affine(reshape(rows, shape(x)), *(vector and reshape(vector, per_channel) for vector in (scale, shift)))


def _affine(x: Node, scale: Node | None, shift: Node | None) -> Node:
    scaled = x if scale is None else emit(aten.mul.Tensor, x, scale)
    return scaled if shift is None else emit(aten.add.Tensor, scaled, shift)


_REWRITES: Mapping[object, Callable[..., Node | None]] = {
    aten.native_layer_norm.default: _layers,
    aten.native_group_norm.default: _groups,
}
