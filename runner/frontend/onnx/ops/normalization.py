"""Translates softmax and the normalisations."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from runner.frontend.onnx.ops.movement import along, flatten
from runner.frontend.onnx.ops.reductions import log_of_sum, widened
from runner.frontend.onnx.ops.table import op
from runner.frontend.onnx.values import Untranslatable, torch_dtype
from runner.graph.ops.opaque import padded


def _hardmax(x: Tensor, axis: int) -> Tensor:
    positions = torch.arange(x.shape[axis]).reshape(-1, *[1] * (x.dim() - 1 - axis % x.dim()))
    return (positions == x.argmax(axis, keepdim=True)).to(x.dtype)


def _log_softmax(x: Tensor, axis: int) -> Tensor:
    shifted = widened(x) - x.amax(axis, keepdim=True)
    return (shifted - log_of_sum(shifted.exp(), [axis])).to(x.dtype)


def _over_an_axis(function: Callable[[Tensor, int], Tensor]) -> Callable[..., Tensor]:
    def translation(x: Tensor, *, axis: int | None = None, opset: int) -> Tensor:
        if axis is None:
            axis = -1 if opset >= 13 else 1
        if opset >= 13 or axis in (-1, x.dim() - 1):
            return function(x, axis)
        # Before opset 13, it runs over every axis from this one on.
        return function(flatten(x, axis=axis), 1).reshape(x.shape)

    return translation


softmax = op("Softmax", folds=False)(_over_an_axis(torch.softmax))
op("LogSoftmax", folds=False)(_over_an_axis(_log_softmax))
op("Hardmax", folds=False)(_over_an_axis(_hardmax))


@op("LayerNormalization")
def layer_norm(
    x: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    outputs: int,
) -> list[Tensor]:
    result = functional.layer_norm(x, x.shape[axis:], eps=epsilon) * scale
    results = [result if shift is None else result + shift]
    if outputs > 1:
        mean, variance = _moments(x.to(torch_dtype(stash_type)), list(range(axis % x.dim(), x.dim())))
        results += [mean, (variance + epsilon).rsqrt()]
    return results


@op("BatchNormalization", folds=False)
def batch_norm(
    x: Tensor,
    scale: Tensor,
    shift: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
    outputs: int,
) -> list[Tensor]:
    if not spatial or (outputs > 1 and not training_mode):
        raise Untranslatable("this form, which opset 14 dropped, has no translation")
    running = []
    if training_mode:
        old, (mean, variance) = (mean, variance), map(torch.flatten, _moments(x, [0, *range(2, x.dim())]))
        running = [before * momentum + now * (1 - momentum) for before, now in zip(old, (mean, variance), strict=True)]
    # Use one scale and one shift, which can be folded into a convolution.
    factor = scale * (variance + epsilon).rsqrt()
    return [(x * _per_channel(factor, x) + _per_channel(shift - mean * factor, x)).to(x.dtype), *running]


@op("InstanceNormalization")
def instance_norm(x: Tensor, scale: Tensor, shift: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return functional.layer_norm(x, x.shape[2:], eps=epsilon) * _per_channel(scale, x) + _per_channel(shift, x)


@op("LpNormalization")
def lp_norm(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    norm = x.abs().sum(axis, keepdim=True) if p == 1 else (x * x).sum(axis, keepdim=True).sqrt()
    return torch.where(norm == 0, 0, x / norm)


@op("LRN", folds=False)
def local_response_norm(x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1) -> Tensor:
    squares = padded(widened(x).square(), [((size - 1) // 2, size // 2), *[(0, 0)] * (x.dim() - 2)], 0)
    first, *others = (along(squares, 1, slice(n, n + x.shape[1])) for n in range(size))
    return (x / (bias + alpha / size * sum(others, first)) ** beta).to(x.dtype)


def _moments(x: Tensor, axes: list[int]) -> tuple[Tensor, Tensor]:
    mean = x.mean(axes, keepdim=True)
    return mean, (x - mean).square().mean(axes, keepdim=True)


def _per_channel(vector: Tensor, x: Tensor) -> Tensor:
    return vector.reshape(-1, *[1] * (x.dim() - 2))
