"""Translates the ops that create a tensor from shapes and numbers."""

from __future__ import annotations

import math
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from runner.core.interface.arrays import Array
from runner.errors import ModelError
from runner.frontend.onnx.ops.table import op
from runner.frontend.onnx.sites import Site
from runner.frontend.onnx.values import OnnxValue, torch_dtype
from runner.graph.ops.opaque import at_least


@op("Constant", folds=False)
def constant(
    *,
    value: Array | None = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
    value_int: int | None = None,
    value_ints: list[int] | None = None,
) -> OnnxValue:
    if value is not None:
        return OnnxValue.of_array(value)
    if value_float is not None or value_floats is not None:
        return OnnxValue.of_array(np.array(value_float if value_floats is None else value_floats, np.float32))
    return OnnxValue.of_array(np.array(value_int if value_ints is None else value_ints, np.int64))


@op("Shape", folds=False)
def shape(x: OnnxValue, *, start: int = 0, end: int | None = None) -> OnnxValue:
    sizes = x.shape[start:end]
    return OnnxValue.of_items(sizes, [len(sizes)])


@op("Size", folds=False)
def size(x: OnnxValue) -> OnnxValue:
    return OnnxValue.of_items([math.prod(x.shape)], [])


@op("ConstantOfShape")
def constant_of_shape(shape: list[int], *, value: Array | None = None) -> Tensor:
    fill = OnnxValue.of_array(np.zeros(1, np.float32) if value is None else value)
    return torch.full(shape, fill.known.item(), dtype=fill.dtype)


@op("Range")
def arange(start: OnnxValue, limit: OnnxValue, delta: OnnxValue, *, stash_type: int = 1, site: Site) -> Tensor:
    bounds = start, limit, delta
    numbers: list[Any] = []
    if all(value.is_knowable and not value.varies for value in bounds) or (start.may_be_sizes and delta.number()):
        numbers = [value.known.item() for value in bounds]
    if numbers and all(isinstance(number, int | float) for number in numbers):
        is_empty = (numbers[1] - numbers[0]) * numbers[2] <= 0
        return torch.zeros(0, dtype=start.dtype) if is_empty else torch.arange(*numbers, dtype=start.dtype)
    whole = [int(x) if isinstance(x, float) and x.is_integer() else x for x in numbers]
    if whole and all(isinstance(x, int | torch.SymInt) for x in whole) and isinstance(step := whole[2], int):
        distance = (whole[1] - whole[0]) * (1 if step > 0 else -1)
        positions = torch.arange(at_least((distance + abs(step) - 1) // abs(step), 0))
        positions = positions if step == 1 else positions * step
        return (positions if isinstance(whole[0], int) and not whole[0] else positions + whole[0]).to(start.dtype)
    first, stop, stride = (value.tensor.reshape(()) for value in bounds)
    count = site.number(((stop - first).double() / stride).ceil().clamp(min=0).long())
    return first + torch.arange(count).to(start.dtype) * stride


@op("EyeLike")
def eye_like(x: OnnxValue, *, dtype: int | None = None, k: int = 0) -> Tensor:
    return (_diagonals(x.shape) == k).to(x.dtype if dtype is None else torch_dtype(dtype))


@op("Trilu")
def trilu(x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    diagonals = _diagonals(x.shape) if k is None else _diagonals(x.shape) - k
    return torch.where(diagonals >= 0 if upper else diagonals <= 0, x, x.new_zeros(()))


@op("OneHot")
def one_hot(indices: Tensor, depth: int, values: Tensor, *, axis: int = -1) -> Tensor:
    depth, indices = int(depth), indices.long().unsqueeze(-1)
    is_hot = torch.where(indices < 0, indices + depth, indices) == torch.arange(depth)
    return torch.where(is_hot, values[1], values[0]).movedim(-1, axis)


@op("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Multinomial", folds=False)
def refuse_random(*inputs: OnnxValue, **attributes: Any) -> NoReturn:
    """Refuses the random ops that `frontend.onnx.noise` does not replace."""
    raise ModelError(
        "The model draws random numbers by Multinomial, by Dropout or within a Scan, so it cannot be verified.\n"
        "Export it for inference, or pass them in."
    )


def _diagonals(shape: tuple[int, ...]) -> Tensor:
    return torch.arange(shape[-1]) - torch.arange(shape[-2]).unsqueeze(1)
