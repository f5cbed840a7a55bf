"""Defines rotary position embeddings, as decoders write them: x * cos + cat(-x[half:], x[:half]) * sin."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node

from runner.graph.edit import apply, emit
from runner.graph.nodes import Shape, arguments, aten, is_constant, is_float32, numel, operand, shape
from runner.graph.ops.fused import FusedOp
from runner.graph.sizes import Size
from runner.graph.views import View, as_view


@dataclass(frozen=True)
class Rotary(FusedOp):
    """Rotates x. Its operands are views that are dense along the last axis, so it reads a fused projection in place."""

    x: View
    cos: View
    sin: View

    @property
    def shape(self) -> Shape:
        return self.x.shape

    @property
    def flops(self) -> Size:
        return 3 * self.size

    def reference(self, *operands: torch.Tensor) -> torch.Tensor:
        x, cos, sin = (view.read(buffer) for view, buffer in zip((self.x, self.cos, self.sin), operands, strict=True))
        first, second = x.chunk(2, -1)
        return x * cos + torch.cat([-second, first], -1) * sin


def fuse(graph: Graph) -> None:
    apply(graph, {aten.add.Tensor}, _fuse)


def _fuse(node: Node) -> Node | None:
    if arguments(node)["alpha"] != 1 or is_constant(node) or not numel(node):
        return None
    for plain, rotated in itertools.permutations(node.args):
        for (x, cos), (swapped, sin) in itertools.product(_factors(plain), _factors(rotated)):
            if _is_swapped(swapped, x) and shape(x) == shape(node) and is_float32(x, cos, sin):
                buffers, views = zip(*map(as_view, (x, cos, sin)), strict=True)
                spread = [view.broadcast(shape(x)) for view in views]
                return emit(Rotary(*spread), *buffers) if all(view.strides[-1] == 1 for view in spread) else None
    return None


def _factors(term: Any) -> list[tuple[Node, ...]]:
    """Returns the two factors of an elementwise product in both orders, or nothing if the term is not one."""
    is_product = isinstance(term, Node) and term.target is aten.mul.Tensor and len(term.all_input_nodes) == 2
    return list(itertools.permutations(term.all_input_nodes)) if is_product else []


def _is_swapped(node: Node, x: Node) -> bool:
    if node.target is not aten.cat.default or shape(node) != shape(x) or not isinstance(size := shape(x)[-1], int):
        return False
    parts, half = arguments(node)["tensors"], (*shape(x)[:-1], size // 2)
    if len(parts) != 2 or parts[0].target is not aten.neg.default or any(shape(part) != half for part in parts):
        return False
    whole = View.dense(shape(x))
    return all(
        part.target is aten.slice.Tensor
        and operand(part) is x
        and arguments(part)["step"] == 1
        and (view := whole.after(part)) is not None
        and view.offset == start
        for part, start in ((operand(parts[0]), size // 2), (parts[1], 0))
    )
