"""Strided views: how a kernel reads through reshapes, transposes and slices without a copy."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from runner.graph.nodes import Shape, aten, operand, shape

VIEW_OPS = frozenset(
    {aten.reshape.default, aten.permute.default, aten.expand.default, aten.slice.Tensor, aten.select.int}
)


@dataclass(frozen=True)
class View:
    """A tensor's place in a dense buffer of `extent` elements. Axes of size 1 have stride 0."""

    shape: Shape
    strides: Shape
    offset: int
    extent: int

    @classmethod
    def dense(cls, sizes: Shape) -> View:
        return cls._of(torch.empty(sizes, device="meta"), math.prod(sizes))

    @classmethod
    def _of(cls, tensor: torch.Tensor, extent: int) -> View:
        strides = tuple(0 if size == 1 else step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
        return cls(tuple(tensor.shape), strides, int(tensor.storage_offset()), extent)

    @property
    def is_whole_buffer(self) -> bool:
        """Whether the view holds every element of the buffer, in order."""
        return self == View.dense(self.shape)

    def read(self, buffer: torch.Tensor) -> torch.Tensor:
        flat = buffer.contiguous().view(-1)
        return flat.as_strided(self.shape, self.strides, flat.storage_offset() + self.offset)

    def then(self, op: Any, *args: Any) -> View | None:
        """This view after a view op, or None if no strides describe the result."""
        tensor = self.read(torch.empty(self.extent, device="meta"))
        try:
            return View._of((aten.view.default if op is aten.reshape.default else op)(tensor, *args), self.extent)
        except RuntimeError:
            return None

    def broadcast(self, sizes: Shape) -> View:
        view = self.then(aten.expand.default, sizes)
        assert view is not None
        return view


def view_sources(node: Node) -> list[tuple[Node, View]]:
    """Every node that `node` is a view of, each with that view: itself first, the furthest last."""
    sources = [(node, View.dense(shape(node)))]
    chain: list[Node] = []
    while node.target in VIEW_OPS:
        chain.insert(0, node)
        node = operand(node)
        view: View | None = View.dense(shape(node))
        for link in chain:
            view = view and view.then(link.target, *link.args[1:])
        if view:
            sources.append((node, view))
    return sources


def as_view(node: Node) -> tuple[Node, View]:
    """The buffer that a kernel should bind to read `node` in place, and the view of it."""
    return view_sources(node)[-1]
