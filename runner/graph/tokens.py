"""Tracks where the tokens of a padded batch lie in a tensor, through reshapes, transposes and slices."""

from __future__ import annotations

from dataclasses import dataclass

from runner.graph.nodes import Shape
from runner.graph.sizes import Size
from runner.graph.views import View

Axes = tuple[int | None, int]
"""These are a tensor's batch axis and its position axis. A batch whose size is fixed at 1 needs no axis."""


@dataclass(frozen=True)
class TokenLayout:
    """Says which token each element of a dense tensor belongs to. A reshape leaves it unchanged.

    Element `n` is at the position `n // position_stride % length` of the sequence `n // batch_stride % batch`.
    """

    batch_stride: Size
    position_stride: Size


@dataclass(frozen=True)
class PaddedBatch:
    batch: Size
    length: Size

    def layout(self, sizes: Shape, axes: Axes) -> TokenLayout | None:
        """Returns the layout of a dense tensor with its tokens on these axes, or None if they have other sizes."""
        return self.strides_in(View.dense(sizes), axes)

    def axes(self, sizes: Shape, layout: TokenLayout) -> Axes | None:
        """Returns the axes that hold the tokens, or None if a reshape has merged or split them."""
        axes = {pair: axis for axis, pair in enumerate(zip(sizes, View.dense(sizes).strides, strict=True))}
        batch, position = axes.get((self.batch, layout.batch_stride)), axes.get((self.length, layout.position_stride))
        if position is None or (batch is None and self.batch != 1):
            return None
        return None if self.batch == 1 else batch, position

    def in_rows(self, columns: int, *, is_batch_first: bool) -> TokenLayout:
        """Returns the layout of a matrix that has one row for each token."""
        if is_batch_first:
            return TokenLayout(0 if self.batch == 1 else self.length * columns, columns)
        return TokenLayout(0 if self.batch == 1 else columns, self.batch * columns)

    def behind(self, view: View, axes: Axes) -> TokenLayout | None:
        """Returns the layout of the buffer that a view reads, or None if the view may shift or mix the tokens.

        The view's innermost axes must stay within the elements of one token, and its others must tile a block. The
        buffer may be several such blocks, as queries, keys and values are.
        """
        layout = self.strides_in(view, axes)
        strides = (
            [n for n in (layout.batch_stride, layout.position_stride) if isinstance(n, int) and n] if layout else []
        )
        if not strides:
            return None
        token, steps = min(strides), [step for step in zip(view.strides, view.shape, strict=True) if step[0] != 0]
        inner = [(stride, size) for stride, size in steps if isinstance(stride, int) and stride < token]
        outer = [step for step in steps if step not in inner]
        block: Size = token
        while step := next((step for step in outer if step[0] == block), None):
            outer.remove(step)
            block = block * step[1]
        if outer or not isinstance(blocks := view.extent // block, int) or blocks * block != view.extent:
            return None
        last = sum((stride * (size - 1) for stride, size in inner), view.offset)
        starts = ((view.offset - n * block, last - n * block) for n in range(blocks))
        is_within_a_token = any(isinstance(a, int) and isinstance(b, int) and 0 <= a <= b < token for a, b in starts)
        return layout if is_within_a_token else None

    def strides_in(self, view: View, axes: Axes) -> TokenLayout | None:
        """Returns the view's strides along these axes, or None if they do not have one step for each token."""
        batch, position = axes
        if view.shape[position] != self.length or view.strides[position] == 0:
            return None
        if self.batch == 1:
            return TokenLayout(0, view.strides[position])
        if batch is None or view.shape[batch] != self.batch or view.strides[batch] == 0:
            return None
        return TokenLayout(view.strides[batch], view.strides[position])
