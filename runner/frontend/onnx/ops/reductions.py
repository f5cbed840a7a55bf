"""Translates the ops that combine the elements along some axes."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from runner.frontend.onnx.fusions import OWN_DOMAIN
from runner.frontend.onnx.ops.table import op
from runner.graph.ops.opaque import reshaped

Reduction = Callable[[Tensor, list[int]], Tensor]
"""A reduction takes a tensor and axes, and keeps the reduced axes with size 1."""


def widened(x: Tensor) -> Tensor:
    """Casts 16-bit floats to float32, because sums and squares overflow long before the final results would."""
    return x.float() if x.is_floating_point() and x.itemsize < 4 else x


def _sum(x: Tensor, axes: list[int]) -> Tensor:
    return x.sum(axes, keepdim=True).to(x.dtype) if axes else x


def _mean(x: Tensor, axes: list[int]) -> Tensor:
    if x.is_floating_point():
        return x.mean(axes, keepdim=True) if axes else x
    return torch.div(_sum(x, axes), math.prod(x.shape[axis] for axis in axes), rounding_mode="trunc")


def _product(x: Tensor, axes: list[int]) -> Tensor:
    for axis in axes:
        x = x.prod(axis, keepdim=True).to(x.dtype)
    return x


def _extreme(x: Tensor, axes: list[int], largest: bool) -> Tensor:
    if x.dtype == torch.bool:
        return _extreme(x.int(), axes, largest) > 0
    if any(statically_known_true(x.shape[axis] == 0) for axis in axes):
        limits = None if x.is_floating_point() else torch.iinfo(x.dtype)
        low, high = (-math.inf, math.inf) if limits is None else (limits.min, limits.max)
        return x.new_full([1 if axis in axes else size for axis, size in enumerate(x.shape)], low if largest else high)
    return (x.amax if largest else x.amin)(axes, keepdim=True) if axes else x


def log_of_sum(x: Tensor, axes: list[int]) -> Tensor:
    """Returns log(sum(x)) with `log1p`. Adding tiny terms to a softmax's 1 would round a confident class's log to 0."""
    ones, others = _sum((x == 1).to(x.dtype), axes), _sum(torch.where(x == 1, 0, x), axes)
    return torch.where(ones > 0, (others + (ones - 1)).log1p(), others.log())


def _log_sum_exp(x: Tensor, axes: list[int]) -> Tensor:
    top = _extreme(x, axes, largest=True)
    top = torch.where(top.abs() == math.inf, 0, top)
    return log_of_sum((x - top).exp(), axes) + top


_REDUCTIONS: dict[str, Reduction] = {
    "ReduceSum": _sum,
    "ReduceMean": _mean,
    "ReduceProd": _product,
    "ReduceMax": lambda x, axes: _extreme(x, axes, largest=True),
    "ReduceMin": lambda x, axes: _extreme(x, axes, largest=False),
    "ReduceL1": lambda x, axes: _sum(x.abs(), axes),
    "ReduceL2": lambda x, axes: _sum(x * x, axes).sqrt(),
    "ReduceSumSquare": lambda x, axes: _sum(x * x, axes),
    "ReduceLogSum": log_of_sum,
    "ReduceLogSumExp": _log_sum_exp,
}


def _reducing(reduction: Reduction) -> Callable[..., Tensor]:
    def translation(
        x: Tensor, axes: list[int] | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Tensor:
        axes = [axis % x.dim() for axis in axes or ([] if noop_with_empty_axes else range(x.dim()))]
        result = reduction(widened(x), axes).to(x.dtype)
        return result if keepdims else reshaped(result, [size for n, size in enumerate(x.shape) if n not in axes])

    return translation


def _locating(locate: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def translation(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
        if select_last_index:
            return x.shape[axis] - 1 - locate(x.flip(axis), axis, bool(keepdims))
        return locate(x, axis, bool(keepdims))

    return translation


for _name, _reduction in _REDUCTIONS.items():
    op(_name)(_reducing(_reduction))
op(f"{OWN_DOMAIN}.ReduceSumLog", folds=False)(_reducing(log_of_sum))
op("ArgMax")(_locating(torch.argmax))
op("ArgMin")(_locating(torch.argmin))


@op("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return _mean(x, list(range(2, x.dim())))


@op("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return _extreme(x, list(range(2, x.dim())), largest=True)


@op("GlobalLpPool")
def global_lp_pool(x: Tensor, *, p: float = 2) -> Tensor:
    return _sum(x.abs() ** p, list(range(2, x.dim()))) ** (1 / p)


@op("CumSum")
def cumulative_sum(x: Tensor, axis: int, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    if reverse:
        return cumulative_sum(x.flip(axis), axis, exclusive=exclusive).flip(axis)
    if exclusive:
        x = torch.cat([torch.zeros_like(x.narrow(axis, 0, 1)), x.narrow(axis, 0, x.shape[axis] - 1)], axis)
    return x.cumsum(axis).to(x.dtype)
