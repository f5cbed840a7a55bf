"""Defines views, pads and convolutions that tracing sees only the shapes of, for tensors of dynamic size.

PyTorch's own ops reason about strides, which mean nothing to a compiled program. That takes SymPy long, and each of its
decisions becomes a condition on the sizes, such as that a slice never covers its whole axis. These ops state only the
conditions that their results need. `expand` replaces them by ATen's once tracing is over.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._sympy.functions import FloorDiv

from runner.graph.nodes import aten

_IN_ATEN: dict[Any, tuple[Any, Callable[..., Sequence[Any]]]] = {}
"""Each opaque op maps to its ATen op, and to a function that gives that op's arguments."""


def _opaque(
    name: str, target: Any, schema: str, arguments: Callable[..., Sequence[Any]] = lambda *given: given[:-1]
) -> Any:
    """Defines an op whose last argument is its result's shape. It is the ATen op itself if no size is dynamic."""

    def run(*given: Any) -> Any:
        return target(*arguments(*given))

    op = torch.library.custom_op(
        f"tankrun::{name}",
        lambda *given: run(*given).clone(memory_format=torch.contiguous_format),
        mutates_args=(),
        schema=f"(Tensor x, {schema}SymInt[] shape) -> Tensor",
    )
    op.register_fake(lambda x, *rest: x.new_empty(rest[-1]))
    _IN_ATEN[overload := getattr(torch.ops.tankrun, name).default] = target, arguments

    def call(x: Tensor, *rest: Any) -> Any:
        is_static = all(isinstance(size, int) for size in (*x.shape, *rest[-1]))
        return (run if is_static else overload)(x, *rest)

    return call


_reshape = _opaque("reshape", aten.reshape.default, "", lambda x, shape: (x, shape))
_expand = _opaque("expand", aten.expand.default, "", lambda x, shape: (x, shape))
_permute = _opaque("permute", aten.permute.default, "int[] order, ")
_pad = _opaque("pad", aten.constant_pad_nd.default, "SymInt[] sides, Scalar fill, ")
_slice = _opaque("slice", aten.slice.Tensor, "int axis, SymInt start, SymInt stop, int step, ")
_convolve = _opaque(
    "convolution",
    aten.convolution.default,
    "Tensor weight, Tensor? bias, int[] stride, int[] padding, int[] dilation, int groups, ",
    lambda x, weight, bias, stride, padding, dilation, groups, _: (
        (x, weight, bias, stride, padding, dilation, False, [0] * len(stride), groups)
    ),
)


def reshaped(x: Tensor, sizes: Sequence[Any]) -> Tensor:
    """Reshapes a tensor. Sizes that both shapes have are left out of the condition that their products are equal."""
    before, after = [*x.shape], []
    for size in (size for size in sizes if not _is(size, -1)):
        same = next((n for n, own in enumerate(before) if _is(own, size)), None)
        after += [size] if same is None else []
        before = [own for n, own in enumerate(before) if n != same]
    total, known = math.prod(before), math.prod(after)
    if any(_is(size, -1) for size in sizes):
        sizes, known = [total // known if _is(size, -1) else size for size in sizes], total // known * known
    if not any(_is(size, 0) for size in x.shape):
        torch._check(total == known, lambda: f"a tensor of {list(x.shape)} cannot have the shape {list(sizes)}")
    result: Tensor = _reshape(x, [*sizes])
    return result


def expanded(x: Tensor, sizes: Sequence[Any]) -> Tensor:
    """Broadcasts a tensor and a shape against each other."""
    result: Tensor = _expand(x, [*torch.broadcast_shapes(x.shape, sizes)])
    return result


def permuted(x: Tensor, order: Sequence[int]) -> Tensor:
    result: Tensor = _permute(x, [axis % x.dim() for axis in order], [x.shape[axis] for axis in order])
    return result


def moved(x: Tensor, source: int, destination: int) -> Tensor:
    """Does what `Tensor.movedim` does."""
    order = [axis for axis in range(x.dim()) if axis != source % x.dim()]
    order.insert(destination % x.dim(), source)
    return permuted(x, order)


def padded(x: Tensor, widths: Sequence[tuple[Any, Any]], fill: float) -> Tensor:
    """Pads the last axes, each by (before, after)."""
    if all(_is(width, 0) for pair in widths for width in pair):
        return x
    kept = x.dim() - len(widths)
    sizes = [*x.shape[:kept], *(size + sum(pair) for size, pair in zip(x.shape[kept:], widths, strict=True))]
    result: Tensor = _pad(x, [width for pair in reversed(widths) for width in pair], fill, sizes)
    return result


def narrowed(x: Tensor, axis: int, start: Any, length: Any, step: int = 1) -> Tensor:
    """Takes `length` elements along an axis, which the caller knows to have them."""
    if _is(start, 0) and step == 1 and _is(length, x.shape[axis]):
        return x
    sizes = [length if n == axis % x.dim() else size for n, size in enumerate(x.shape)]
    result: Tensor = _slice(x, axis % x.dim(), start, start + length * step, step, sizes)
    return result


def sliced(x: Tensor, axis: int, start: Any, stop: Any, step: int = 1) -> Tensor:
    """Slices an axis as Python does, for any size of it. Only the signs of `start` and `stop` become conditions."""
    size = x.shape[axis]
    start, stop = (at_least(at + size, 0) if at < 0 else at_most(at, size) for at in (start, stop))
    return narrowed(x, axis, start, (at_least(stop - start, 0) + step - 1) // step, step)


def convolved(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> Tensor:
    torch._check(x.shape[1] == weight.shape[1] * groups, lambda: "the image and the weight differ in their channels")
    sizes = []
    for size, taps, step, margin, spacing in zip(x.shape[2:], weight.shape[2:], stride, padding, dilation, strict=True):
        torch._check((room := size + 2 * margin - spacing * (taps - 1) - 1) >= 0, lambda: "the window does not fit")
        sizes.append(_quotient(room + step, step))  # With no term outside the quotient, products of sizes stay short.
    result: Tensor = _convolve(x, weight, bias, stride, padding, dilation, groups, [x.shape[0], len(weight), *sizes])
    return result


def at_most(size: Any, limit: Any) -> Any:
    if statically_known_true(size <= limit):
        return size
    return limit if statically_known_true(limit <= size) else torch.sym_min(size, limit)


def at_least(size: Any, limit: Any) -> Any:
    if statically_known_true(size >= limit):
        return size
    return limit if statically_known_true(limit >= size) else torch.sym_max(size, limit)


def expand(graph: Graph) -> None:
    """Puts ATen's ops in. Their results are not dense as the traced ones were, so a later `view` may have to copy."""
    for node in graph.nodes if any(node.target in _IN_ATEN for node in graph.nodes) else ():
        if node.target in (aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default
        elif node.target in _IN_ATEN:
            node.target, arguments = _IN_ATEN[node.target]
            node.args = tuple(arguments(*node.args))


def _quotient(size: Any, divisor: int) -> Any:
    """Divides a size, and joins that with a division inside it. Chains of strides would nest ever deeper otherwise."""
    if isinstance(size, torch.SymInt) and divisor > 1:
        added, inner = size.node.expr.as_coeff_Add()
        if isinstance(inner, FloorDiv) and inner.args[1].is_Integer and inner.args[1] > 0:
            joined = FloorDiv(inner.args[0] + added * inner.args[1], inner.args[1] * divisor)
            return size.node.shape_env.create_symintnode(joined, hint=(size // divisor).node.hint)
    return size // divisor


def _is(size: Any, other: Any) -> bool:
    return statically_known_true(size == other)
