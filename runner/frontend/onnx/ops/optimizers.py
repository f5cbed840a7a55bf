"""Translates the steps of ONNX's optimizers. After the rate and the step count come weights, gradients and states."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from runner.frontend.onnx.ops.table import op

_DOMAIN = "ai.onnx.preview.training"


@op(f"{_DOMAIN}.Momentum", folds=False)
def momentum(
    rate: Tensor, count: Tensor, *tensors: Tensor, alpha: float, beta: float, mode: str, norm_coefficient: float
) -> list[Tensor]:
    def step(x: Tensor, gradient: Tensor, velocity: Tensor) -> list[Tensor]:
        velocity = alpha * velocity + torch.where(count > 0, beta, 1) * gradient
        return [x - rate * (gradient + alpha * velocity if mode == "nesterov" else velocity), velocity]

    return _for_each_weight(step, tensors, 3, norm_coefficient)


@op(f"{_DOMAIN}.Adagrad", folds=False)
def adagrad(
    rate: Tensor,
    count: Tensor,
    *tensors: Tensor,
    decay_factor: float = 0,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0,
) -> list[Tensor]:
    def step(x: Tensor, gradient: Tensor, squares: Tensor) -> list[Tensor]:
        squares = squares + gradient * gradient
        return [x - rate / (1 + count * decay_factor) * gradient / (squares.sqrt() + epsilon), squares]

    return _for_each_weight(step, tensors, 3, norm_coefficient)


@op(f"{_DOMAIN}.Adam", folds=False)
def adam(
    rate: Tensor,
    count: Tensor,
    *tensors: Tensor,
    alpha: float = 0.9,
    beta: float = 0.999,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0,
    norm_coefficient_post: float = 0,
) -> list[Tensor]:
    steps = count.clamp(min=1).to(rate.dtype)
    rate = torch.where(count > 0, rate * (1 - beta**steps).sqrt() / (1 - alpha**steps), rate)

    def step(x: Tensor, gradient: Tensor, mean: Tensor, squares: Tensor) -> list[Tensor]:
        mean, squares = alpha * mean + (1 - alpha) * gradient, beta * squares + (1 - beta) * gradient * gradient
        return [(1 - norm_coefficient_post) * (x - rate * mean / (squares.sqrt() + epsilon)), mean, squares]

    return _for_each_weight(step, tensors, 4, norm_coefficient)


def _for_each_weight(
    step: Callable[..., list[Tensor]], tensors: Sequence[Tensor], kinds: int, weight_decay: float
) -> list[Tensor]:
    count = len(tensors) // kinds
    groups = (tensors[n::count] for n in range(count))
    results = [step(x, gradient + weight_decay * x, *states) for x, gradient, *states in groups]
    return [result for kind in zip(*results, strict=True) for result in kind]
