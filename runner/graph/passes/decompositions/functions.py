"""Decomposes elementwise real functions. In float64, IREE has few besides `exp`, `log` and `sqrt`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from runner.graph.nodes import aten
from runner.graph.passes.decompositions.operands import floating, promoted
from runner.graph.passes.decompositions.registry import LATE, replaces


@replaces(aten.signbit.default, table=LATE)
def signbit(x: Tensor) -> Tensor:
    """Returns whether each element is negative or minus zero."""
    return (x < 0) | (x.reciprocal() < 0)


@replaces(aten.copysign.Tensor, aten.copysign.Scalar, table=LATE)
def copysign(x: Tensor, sign: Any) -> Tensor:
    x, sign = map(floating, promoted(x, sign))
    return torch.where(signbit(sign), -x.abs(), x.abs())


def series(x: Tensor, divisors: Sequence[float]) -> Tensor:
    """Returns 1 + x / a * (1 + x / b * (1 + ...)) for the divisors a, b and so on."""
    total = torch.ones((), dtype=x.dtype)
    for divisor in reversed(divisors):
        total = 1 + total * x / divisor
    return total


@replaces(aten.tanh.default, table=LATE)
def _tanh(x: Tensor) -> Any:
    if x.dtype != torch.float64:
        return NotImplemented
    decay = (-2 * x.abs()).exp()
    return torch.where(x.abs() < 1e-3, x - x * x * x / 3, copysign((1 - decay) / (1 + decay), x))


@replaces(aten.erf.default, table=LATE)
def _erf(x: Tensor) -> Tensor:
    if x.dtype != torch.float64:
        return x.erf()
    near = torch.where(x.abs() > 5, 5 * x.sign(), x)  # Beyond 5, erf is 1 to eleven digits.
    return 2 / math.sqrt(math.pi) * near * (-near * near).exp() * series(near * near, [n + 0.5 for n in range(1, 70)])


@replaces(aten.hypot.default, table=LATE)
def hypot(a: Tensor, b: Tensor) -> Tensor:
    a, b = (x.abs() for x in promoted(a, b))
    long, short = torch.where(a < b, b, a), torch.where(a < b, a, b)
    ratio = torch.where(short == long, 1, short / long)
    return torch.where((a == math.inf) | (b == math.inf), math.inf, long * (1 + ratio * ratio).sqrt())


@replaces(aten.asinh.default, table=LATE)
def _asinh(x: Tensor) -> Tensor:
    """Computes asinh from |x|. IREE's own loses its digits far below zero, and overflows far above it."""
    magnitude = floating(x).abs()
    near = (magnitude + magnitude * magnitude / (1 + (1 + magnitude * magnitude).sqrt())).log1p()
    return copysign(torch.where(magnitude > 1e9, magnitude.log() + math.log(2), near), x)


@replaces(aten.acosh.default, table=LATE)
def _acosh(x: Tensor) -> Tensor:
    x = floating(x)
    return torch.where(x > 1e9, x.log() + math.log(2), (x - 1 + (x - 1).sqrt() * (x + 1).sqrt()).log1p())


@replaces(aten.elu.default, table=LATE)
def _elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    """Computes ELU with `expm1`. IREE's own subtracts 1 from an exponential, which loses its digits near zero."""
    return torch.where(x > 0, x * scale, (x * input_scale).expm1() * (alpha * scale))


@replaces(aten.sinh.default, table=LATE)
def _sinh(x: Tensor) -> Tensor:
    """Computes sinh with `expm1`. IREE's own loses its digits near zero, as does its `atanh`."""
    x = floating(x)
    return (x.expm1() - (-x).expm1()) / 2


@replaces(aten.atanh.default, table=LATE)
def _atanh(x: Tensor) -> Tensor:
    x = floating(x)
    return (x.log1p() - (-x).log1p()) / 2


@replaces(aten.log10.default, table=LATE)
def _log10(x: Tensor) -> Tensor:
    """Computes log10 from `log`, because IREE's own calls a function that its linker lacks."""
    return floating(x).log() / math.log(10)
