"""Recognises layer normalisation written out op by op, as (x - mean) / sqrt(variance + epsilon)."""

from __future__ import annotations

import operator
from typing import Any

from torch.fx import Graph, Node

from runner.graph.edit import apply, emit
from runner.graph.nodes import arguments, aten, is_float32, operand, shape


def recognize(graph: Graph) -> None:
    apply(graph, {aten.div.Tensor, aten.mul.Tensor}, _recognize)


def _recognize(node: Node) -> Node | None:
    pairs: list[Any] = [node.args, node.args[::-1]] if node.target is aten.mul.Tensor else [node.args]
    for centred, factor in pairs:
        if not _is(centred, aten.sub.Tensor) or not _is(centred.args[1], aten.mean.dim):
            continue
        x, mean = centred.args
        shifted = _under_root(factor, inverted=node.target is aten.mul.Tensor)
        if mean.args[0] is not x or not is_float32(x, node) or not _is(shifted, aten.add.Tensor):
            continue
        (variance, epsilon), axes = shifted.args, _last_axes(mean)
        if (
            axes
            and isinstance(epsilon, int | float)
            and _is_variance(variance, centred)
            and _last_axes(variance) == axes
        ):
            norm = emit(aten.native_layer_norm.default, x, list(shape(x)[-axes:]), None, None, float(epsilon))
            return emit(operator.getitem, norm, 0)
    return None


def _is(argument: Any, target: Any) -> bool:
    return isinstance(argument, Node) and argument.target is target and arguments(argument).get("alpha", 1) == 1


def _under_root(node: Any, inverted: bool) -> Any:
    """What the node is the square root of, or one over that. None if it is neither."""
    if inverted and _is(node, aten.reciprocal.default):
        return _under_root(node.args[0], inverted=False)
    is_power = _is(node, aten.pow.Tensor_Scalar) and node.args[1] == (-0.5 if inverted else 0.5)
    return node.args[0] if is_power or _is(node, aten.rsqrt.default if inverted else aten.sqrt.default) else None


def _is_variance(node: Any, centred: Node) -> bool:
    if _is(node, aten.var.correction):
        return node.args[0] is centred.args[0] and arguments(node)["correction"] == 0
    if not _is(node, aten.mean.dim):
        return False
    square = operand(node)
    is_power = _is(square, aten.pow.Tensor_Scalar) and square.args == (centred, 2)
    return is_power or (_is(square, aten.mul.Tensor) and square.args == (centred, centred))


def _last_axes(reduction: Node) -> int:
    """How many axes it reduces, if they are the last ones, of fixed size, and kept. Else 0."""
    named, sizes = arguments(reduction), shape(operand(reduction))
    if not named["keepdim"] or not named["dim"] or not sizes:
        return 0
    axes = sorted(axis % len(sizes) for axis in named["dim"])
    are_last = axes == list(range(len(sizes) - len(axes), len(sizes)))
    return len(axes) if are_last and all(isinstance(sizes[axis], int) for axis in axes) else 0
