"""Recognises integer tensors that are built from `arange`, whose values are known at every size."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from runner.graph.nodes import Shape, arguments, aten, operand, shape, value
from runner.graph.sizes import Formula
from runner.graph.views import VIEW_OPS, View

_SIGNS = {aten.add.Tensor: 1, aten.add.Scalar: 1, aten.sub.Tensor: -1, aten.sub.Scalar: -1}


def iota_view(argument: Any) -> View | None:
    """Returns the tensor or number as a strided view of the sequence 0, 1, 2, ..., or None if it is not one."""
    if not isinstance(argument, Node):
        is_symbolic = isinstance(argument, Formula) and isinstance(argument.symbolic, torch.SymInt)
        return View((), (), argument, 0) if is_symbolic or type(argument) is int else None
    if argument.op != "call_function" or getattr(value(argument), "dtype", None) != torch.int64:
        return None
    if argument.target in VIEW_OPS:
        source = iota_view(operand(argument))
        return source and source.after(argument)
    if argument.target is aten.arange.start_step:
        named = arguments(argument)
        start = iota_view(named["start"])
        return start and replace(View.dense(shape(argument)), offset=start.offset) if named["step"] == 1 else None
    if argument.target in _SIGNS and arguments(argument)["alpha"] == 1:
        return iota_sum(argument.args[0], _SIGNS[argument.target], argument.args[1], shape(argument))
    return None


def iota_sum(a: Any, sign: int, b: Any, sizes: Shape) -> View | None:
    """Returns a + sign * b, broadcast to the sizes, as a view of 0, 1, 2, ..., or None if either is not one."""
    if not (left := iota_view(a)) or not (right := iota_view(b)):
        return None
    pairs = zip(left.broadcast(sizes).strides, right.broadcast(sizes).strides, strict=True)
    return View(sizes, tuple(x + sign * y for x, y in pairs), left.offset + sign * right.offset, 0)
