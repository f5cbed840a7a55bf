"""Describes strided views, which let a kernel read through reshapes, transposes and slices without a copy."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch.fx import Node

from runner.graph.nodes import Shape, arguments, aten, operand, shape
from runner.graph.sizes import Formula, Size, fixed, is_never_negative, product

VIEW_OPS = frozenset(
    {aten.reshape.default, aten.permute.default, aten.expand.default, aten.slice.Tensor, aten.select.int}
)


@dataclass(frozen=True)
class View:
    """Locates a tensor's elements in a dense buffer of `extent` elements. Axes of size 1 have stride 0."""

    shape: Shape
    strides: Shape
    offset: Size
    extent: Size

    @classmethod
    def dense(cls, sizes: Shape) -> View:
        return cls((), (), 0, product(sizes))._with(sizes, [product(sizes[n + 1 :]) for n in range(len(sizes))])

    @property
    def is_whole_buffer(self) -> bool:
        """Returns whether the view holds every element of the buffer, in order."""
        return self == View.dense(self.shape)

    def read(self, buffer: torch.Tensor) -> torch.Tensor:
        flat, sizes, strides = buffer.contiguous().view(-1), map(fixed, self.shape), map(fixed, self.strides)
        return flat.as_strided([*sizes], [*strides], flat.storage_offset() + fixed(self.offset))

    def permute(self, order: Sequence[int]) -> View:
        return self._with([self.shape[axis] for axis in order], [self.strides[axis] for axis in order])

    def broadcast(self, sizes: Shape) -> View:
        return self._with(sizes, (0,) * (len(sizes) - len(self.shape)) + self.strides)

    def reshape(self, sizes: Shape) -> View | None:
        """Returns the reshaped view, or None if no strides can describe it."""
        runs: list[tuple[Size, Size]] = []  # Each is the count and stride of evenly spaced elements, innermost first.
        for size, stride in zip(reversed(self.shape), reversed(self.strides), strict=True):
            if runs and stride == runs[-1][0] * runs[-1][1]:
                runs[-1] = (runs[-1][0] * size, runs[-1][1])
            elif size != 1:
                runs.append((size, stride))
        strides: list[Size] = []
        covered: Size = 1
        for size in reversed(sizes):
            strides.insert(0, covered * runs[0][1] if runs else 0)
            covered = covered * size
            if runs and covered == runs[0][0]:
                runs, covered = runs[1:], 1
        return self._with(sizes, strides) if not runs and covered == 1 else None

    def after(self, node: Node) -> View | None:
        """Applies `node`, a call of one of `VIEW_OPS`, to this view. Returns None if no view describes the result."""
        named, sizes = arguments(node), shape(node)
        if node.target is aten.reshape.default:
            return self.reshape(sizes)
        if node.target is aten.permute.default:
            return self.permute(named["dims"])
        if node.target is aten.expand.default:
            return self.broadcast(sizes)
        axis, strides = named["dim"], list(self.strides)
        if (start := start_along(self.shape[axis], named.get("index") or named.get("start"))) is None:
            return None
        offset = self.offset + strides[axis] * start
        if node.target is aten.select.int:
            del strides[axis]
        else:
            strides[axis] *= named["step"]
        return replace(self._with(sizes, strides), offset=offset)

    def _with(self, sizes: Sequence[Size], strides: Sequence[Size]) -> View:
        steps = tuple(0 if size == 1 else stride for size, stride in zip(sizes, strides, strict=True))
        return replace(self, shape=tuple(sizes), strides=steps)


def start_along(length: Size, start: Size | None) -> Size | None:
    """Returns where a slice begins, counted from the front of its axis, or None if that depends on a sign."""
    if isinstance(start, Formula):
        return start if is_never_negative(start) else None
    if start and start < 0:
        return max(0, start + length) if isinstance(length, int) else None
    return start or 0


def view_sources(node: Node) -> list[tuple[Node, View]]:
    """Returns every node that `node` is a view of, each with that view, from `node` itself back to the earliest."""
    sources = [(node, View.dense(shape(node)))]
    chain: list[Node] = []
    while node.target in VIEW_OPS:
        chain.insert(0, node)
        node = operand(node)
        view: View | None = View.dense(shape(node))
        for op in chain:
            view = view and view.after(op)
        if view:
            sources.append((node, view))
    return sources


def as_view(node: Node) -> tuple[Node, View]:
    """Returns the buffer that a kernel should bind to read `node` in place, and the view of that buffer."""
    return view_sources(node)[-1]


def dense_source(node: Node) -> Node:
    """Returns the earliest node in a chain of views that holds exactly the elements of `node`, in the same order."""
    return next(source for source, view in reversed(view_sources(node)) if view.is_whole_buffer)
