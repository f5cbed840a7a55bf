"""Defines the ops that write and read a key-value cache.

A model is traced with `append` and `window`, which are opaque to PyTorch. Its own slicing would restrict the model to
sizes that relate as the example's do, such as to a cache that is never empty and never full.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch.fx import Graph, Node

from runner.graph.edit import apply, emit, narrow
from runner.graph.nodes import Shape, arguments, aten, is_float32, operand, shape, sole_user
from runner.graph.ops.fused import FusedOp
from runner.graph.ops.rotary import Rotary
from runner.graph.sizes import Size, fixed, product
from runner.graph.views import View, as_view, start_along

_POSITIONS = 2


@torch.library.custom_op("tankrun::append", mutates_args=())
def append(cache: torch.Tensor, new: torch.Tensor, start: int) -> torch.Tensor:
    """Returns the cache, which is [batch, head, position, feature], with `new` at the positions from `start` on."""
    return cache.slice_scatter(new, _POSITIONS, start, start + new.shape[_POSITIONS])


@torch.library.custom_op("tankrun::window", mutates_args=())
def window(x: torch.Tensor, dim: int, start: int, length: int) -> torch.Tensor:
    return x.narrow(dim, start, length).clone(memory_format=torch.contiguous_format)


append.register_fake(lambda cache, new, start: torch.empty_like(cache))
window.register_fake(lambda x, dim, start, length: x.new_empty((*x.shape[:dim], length, *x.shape[dim + 1 :])))


def expand(graph: Graph) -> None:
    """Replaces the opaque ops by ATen's, once tracing is over."""

    def as_scatter(node: Node) -> Node:
        cache, new, start = arguments(node).values()
        return emit(aten.slice_scatter.default, cache, new, _POSITIONS, start, start + shape(new)[_POSITIONS])

    apply(graph, {torch.ops.tankrun.append.default}, as_scatter)
    apply(graph, {torch.ops.tankrun.window.default}, lambda node: narrow(*arguments(node).values()))


@dataclass(frozen=True)
class CacheWrite(FusedOp):
    """Writes a view into some positions of the cache, which is its last operand. It may rotate the view on the way."""

    source: View | Rotary
    cache: Shape
    start: Size
    is_in_place: ClassVar[bool] = True

    @property
    def shape(self) -> Shape:
        return self.cache

    @property
    def flops(self) -> Size:
        return self.source.flops if isinstance(self.source, Rotary) else product(self.source.shape)

    def reference(self, *operands: torch.Tensor) -> torch.Tensor:
        *sources, cache = operands
        new = self.source(*sources) if isinstance(self.source, Rotary) else self.source.read(*sources)
        return cache.slice_scatter(new, _POSITIONS, fixed(self.start), fixed(self.start) + new.shape[_POSITIONS])


def fuse(graph: Graph, writes: set[Node]) -> None:
    """Gives a kernel to each of these scatters, which write in place, if it appends to a cache."""
    apply(graph, {aten.slice_scatter.default}, lambda node: _fuse(node) if node in writes else None)


def _fuse(node: Node) -> Node | None:
    cache, new, dim, start, _, step = arguments(node).values()
    if len(shape(node)) != 4 or (dim, step) != (_POSITIONS, 1) or not is_float32(cache, new):
        return None
    if (place := start_along(shape(node)[dim], start)) is None or not isinstance(shape(node)[-1], int):
        return None
    if isinstance(new.target, Rotary) and sole_user(new):
        return emit(CacheWrite(new.target, shape(node), place), *(operand(new, n) for n in range(3)), cache)
    source, view = as_view(new)
    return emit(CacheWrite(view, shape(node), place), source, cache) if view.strides[-1] == 1 else None
