"""Recognises a norm written out op by op, as (x - mean) / sqrt(variance + epsilon), or the same with no mean."""

from __future__ import annotations

from typing import Any

from torch.fx import Graph, Node

from runner.graph.edit import apply
from runner.graph.nodes import arguments, aten, is_constant, is_float32, numel, operand, shape
from runner.graph.ops.normalization import LayerNorm, RmsNorm, normalize


def recognize(graph: Graph) -> None:
    apply(graph, {aten.div.Tensor, aten.mul.Tensor}, _recognize)


def _recognize(node: Node) -> Node | None:
    pairs: list[Any] = [node.args, node.args[::-1]] if node.target is aten.mul.Tensor else [node.args]
    for values, factor in pairs:
        shifted = _under_root(factor, inverted=node.target is aten.mul.Tensor)
        is_sum = _is(shifted, aten.add.Tensor) or _is(shifted, aten.add.Scalar)
        if not is_sum or not isinstance(values, Node) or not is_float32(values, node):
            continue
        spread, epsilon = shifted.args
        is_square = _is_mean_square(spread, values)
        if not (is_square or _is(spread, aten.var.correction)) or not isinstance(epsilon, int | float):
            continue
        if not (axes := _last_axes(spread)) or is_constant(node) or not numel(node):
            continue
        x = _before_centring(values, axes)
        if x and (is_square or (spread.args[0] is x and arguments(spread)["correction"] == 0)):
            return normalize(LayerNorm, x, axes, float(epsilon))
        if is_square:
            return normalize(RmsNorm, values, axes, float(epsilon))
    return None


def _before_centring(node: Node, axes: int) -> Node | None:
    if not _is(node, aten.sub.Tensor) or not _is(node.args[1], aten.mean.dim):
        return None
    x, mean = operand(node), operand(node, 1)
    return x if mean.args[0] is x and is_float32(x) and _last_axes(mean) == axes else None


def _is(argument: Any, target: Any) -> bool:
    return isinstance(argument, Node) and argument.target is target and arguments(argument).get("alpha", 1) == 1


def _under_root(node: Any, inverted: bool) -> Any:
    """Returns x if the node is sqrt(x), or with `inverted` if it is 1 / sqrt(x). Otherwise it returns None."""
    if inverted and _is(node, aten.reciprocal.default):
        return _under_root(node.args[0], inverted=False)
    is_power = _is(node, aten.pow.Tensor_Scalar) and node.args[1] == (-0.5 if inverted else 0.5)
    return node.args[0] if is_power or _is(node, aten.rsqrt.default if inverted else aten.sqrt.default) else None


def _is_mean_square(node: Any, values: Node) -> bool:
    if not _is(node, aten.mean.dim):
        return False
    square = operand(node)
    is_power = _is(square, aten.pow.Tensor_Scalar) and square.args == (values, 2)
    return is_power or (_is(square, aten.mul.Tensor) and square.args == (values, values))


def _last_axes(reduction: Node) -> int:
    """Returns how many axes are reduced, if they are the last ones, are of fixed size and are kept, and else 0."""
    named, sizes = arguments(reduction), shape(operand(reduction))
    if not named["keepdim"] or not named["dim"] or not sizes:
        return 0
    axes = sorted(axis % len(sizes) for axis in named["dim"])
    are_last = axes == list(range(len(sizes) - len(axes), len(sizes)))
    return len(axes) if are_last and all(isinstance(sizes[axis], int) for axis in axes) else 0
