"""Folds shape arithmetic, by evaluating a node during tracing on numbers or symbolic sizes."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from onnx import NodeProto, helper
from onnx.reference import ReferenceEvaluator

from runner.core.interface.arrays import Array
from runner.core.interface.dtypes import name_of
from runner.core.interface.sizes import towards_zero
from runner.frontend.onnx import ratios
from runner.frontend.onnx.values import OnnxValue, torch_dtype

# These ops only move the elements of their first input, or of all inputs in the case of Concat.
_MOVES = {"Concat", "Expand", "Flatten", "Gather", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"}

_ARITHMETIC: Mapping[str, Callable[..., Any]] = {
    "Abs": abs,
    "Add": operator.add,
    "Div": towards_zero,
    "Max": lambda *items: functools.reduce(torch.sym_max, items),
    "Min": lambda *items: functools.reduce(torch.sym_min, items),
    "Mod": operator.mod,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Sub": operator.sub,
    "Where": lambda condition, a, b: a if condition else b,
}
# Each result becomes a condition on the dynamic sizes, which torch.export accepts or refuses.
_COMPARISONS: Mapping[str, Callable[..., Any]] = {
    "Equal": operator.eq,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
}


def fold(
    node: NodeProto, arrays: Sequence[Array | None], dtype: torch.dtype, opsets: Mapping[str, int]
) -> list[OnnxValue] | None:
    """Evaluates a node on numbers. Those that it computes with, as opposed to its indices or axes, have this dtype.

    Returns None if they hold symbolic sizes that the op cannot be folded on.
    """
    symbolic = [n for n, array in enumerate(arrays) if array is not None and array.dtype == object]
    if not symbolic:
        try:
            return [OnnxValue.of_array(array) for array in _run(node, arrays, opsets)]
        except (RuntimeError, TypeError, NotImplementedError):  # ONNX's evaluator lacks some forms of some ops.
            return None
    moved = len(arrays) if node.op_type == "Concat" else 1
    if node.op_type in _MOVES and symbolic[-1] < moved:
        return _move(node, arrays, moved, dtype, opsets)
    with contextlib.suppress(ratios.InexactError):
        if result := _compute(node, [array for array in arrays if array is not None], dtype):
            return [result]
    return None


def keeps_sizes(node: NodeProto) -> bool:
    """Tells whether the op can be folded on any integers, even if they are symbolic."""
    return node.op_type in (*_MOVES, *_ARITHMETIC, "Cast") and node.op_type != "Where"


def at_the_example(array: Array, dtype: torch.dtype) -> Array:
    """Returns the numbers for the example's sizes, which fixes those sizes."""
    items = (int(x.numerator) / x.denominator if isinstance(x, ratios.Ratio) else x for x in array.flat)
    numbers = [int(x) if isinstance(x, torch.SymInt) else x for x in items]
    return np.array(numbers, name_of(dtype)).reshape(array.shape) if array.dtype == object else array


def _run(node: NodeProto, arrays: Sequence[Array | None], opsets: Mapping[str, int]) -> list[Array]:
    feed = {name: array for name, array in zip(node.input, arrays, strict=True) if name}
    inputs, outputs = ([helper.make_empty_tensor_value_info(name) for name in names] for names in (feed, node.output))
    evaluator = ReferenceEvaluator(helper.make_graph([node], "fold", inputs, outputs), opsets=dict(opsets))
    with np.errstate(all="ignore"):
        return [np.asarray(result) for result in evaluator.run(None, feed)]


def _move(
    node: NodeProto, arrays: Sequence[Any], moved: int, dtype: torch.dtype, opsets: Mapping[str, int]
) -> list[OnnxValue]:
    """Runs a data-movement op on the elements' positions, and then looks up the element at each resulting position."""
    items: list[Any] = []
    positions = []
    for array in arrays[:moved]:
        positions.append(len(items) + np.arange(array.size).reshape(array.shape))
        items += array.reshape(-1).tolist()
    results = _run(node, [*positions, *arrays[moved:]], opsets)
    return [OnnxValue.of_items([items[n] for n in result.flat], result.shape, dtype) for result in results]


def _compute(node: NodeProto, arrays: Sequence[Array], dtype: torch.dtype) -> OnnxValue | None:
    def each(function: Callable[..., Any], dtype: torch.dtype) -> OnnxValue:
        columns = np.broadcast_arrays(*arrays)
        rows = zip(*(column.reshape(-1).tolist() for column in columns), strict=True)
        return OnnxValue.of_items([function(*row) for row in rows], columns[0].shape, dtype)

    attributes = {item.name: helper.get_attribute_value(item) for item in node.attribute}
    to = torch_dtype(attributes["to"]) if node.op_type == "Cast" else None
    if to in (torch.float32, torch.float64):
        return OnnxValue(to, literal=arrays[0])
    if dtype.is_floating_point:
        function = ratios.truncated if to in (torch.int32, torch.int64) else ratios.ARITHMETIC.get(node.op_type)
        return function and each(function, to or dtype)
    if node.op_type == "Mod" and attributes.get("fmod"):
        return each(lambda a, b: a - b * towards_zero(a, b), dtype)
    if node.op_type in _ARITHMETIC:
        return each(_ARITHMETIC[node.op_type], dtype)
    if node.op_type in _COMPARISONS:
        return each(lambda a, b: bool(_COMPARISONS[node.op_type](a, b)), torch.bool)
    if to in (torch.int32, torch.int64):
        return OnnxValue(to, literal=arrays[0])
    if node.op_type == "ReduceProd" and arrays[0].ndim == 1 and not attributes.get("noop_with_empty_axes"):
        return OnnxValue.of_items([math.prod(arrays[0].tolist())], (1,) if attributes.get("keepdims", 1) else (), dtype)
    return None
