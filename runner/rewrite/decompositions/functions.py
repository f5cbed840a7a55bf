"""Real functions of real numbers. In float64, IREE has little besides `exp`, `log` and `sqrt`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from runner.graph.nodes import aten
from runner.rewrite.decompositions.operands import alike, floating
from runner.rewrite.decompositions.registry import LATE, replaces


@replaces(aten.signbit.default, table=LATE)
def is_negative(x: Tensor) -> Tensor:
    """Minus zero too."""
    return (x < 0) | (x.reciprocal() < 0)


@replaces(aten.copysign.Tensor, aten.copysign.Scalar, table=LATE)
def with_sign(x: Tensor, sign: Any) -> Tensor:
    x, sign = map(floating, alike(x, sign))
    return torch.where(is_negative(sign), -x.abs(), x.abs())


@replaces(aten.sin.default, table=LATE)
def sine(x: Tensor) -> Tensor:
    """IREE's has no relative accuracy just below zero."""
    angle = _within_a_turn(x)
    if angle.dtype == torch.float64:
        return angle * _series(-angle * angle, [(2 * n) * (2 * n + 1) for n in range(1, 15)])
    return torch.where(angle < 0, -1, 1) * angle.abs().sin()


@replaces(aten.cos.default, table=LATE)
def cosine(x: Tensor) -> Tensor:
    angle = _within_a_turn(x)
    if angle.dtype == torch.float64:
        return _series(-angle * angle, [(2 * n - 1) * (2 * n) for n in range(1, 15)])
    return angle.cos()


@replaces(aten.tan.default, table=LATE)
def _tangent(x: Tensor) -> Tensor:
    return sine(x) / cosine(x)


def _within_a_turn(x: Tensor) -> Tensor:
    """IREE reduces an angle in float32, which costs a rotary embedding three digits by position 10,000."""
    wide = x.double()
    return (wide - (wide / math.tau).round() * math.tau).to(floating(x).dtype)


def _series(x: Tensor, divisors: Sequence[float]) -> Tensor:
    """1 + x / a * (1 + x / b * (1 + ...))"""
    total = torch.ones((), dtype=x.dtype)
    for divisor in reversed(divisors):
        total = 1 + total * x / divisor
    return total


@replaces(aten.tanh.default, table=LATE)
def _tanh(x: Tensor) -> Any:
    if x.dtype != torch.float64:
        return NotImplemented
    decay = (-2 * x.abs()).exp()
    return torch.where(x.abs() < 1e-3, x - x * x * x / 3, with_sign((1 - decay) / (1 + decay), x))


@replaces(aten.erf.default, table=LATE)
def _erf(x: Tensor) -> Tensor:
    if x.dtype != torch.float64:
        return x.erf()
    near = torch.where(x.abs() > 5, 5 * x.sign(), x)  # Beyond, it is 1 to eleven digits.
    return 2 / math.sqrt(math.pi) * near * (-near * near).exp() * _series(near * near, [n + 0.5 for n in range(1, 70)])


@replaces(aten.atan.default, table=LATE)
def _arctangent(x: Tensor) -> Tensor:
    if x.dtype != torch.float64:
        return x.atan()
    slope = torch.where(x.abs() > 1e30, 1e30 * x.sign(), x)
    guess = slope.float().atan().double()  # One step of Newton's method triples its digits.
    return guess + (slope * cosine(guess) - sine(guess)) / (cosine(guess) + slope * sine(guess))


@replaces(aten.atan2.default, table=LATE)
def angle_of(y: Tensor, x: Tensor) -> Tensor:
    """IREE's is NaN at the origin, which is the phase of every silent frame."""
    y, x = map(floating, alike(y, x))
    acute = _arctangent(torch.where(y.abs() == x.abs(), (y != 0).to(y.dtype), y.abs() / x.abs()))
    return with_sign(torch.where(is_negative(x), math.pi - acute, acute), y)


@replaces(aten.hypot.default, table=LATE)
def length_of(a: Tensor, b: Tensor) -> Tensor:
    a, b = (x.abs() for x in alike(a, b))
    long, short = torch.where(a < b, b, a), torch.where(a < b, a, b)
    ratio = torch.where(short == long, 1, short / long)
    return torch.where((a == math.inf) | (b == math.inf), math.inf, long * (1 + ratio * ratio).sqrt())


@replaces(aten.asinh.default, table=LATE)
def _asinh(x: Tensor) -> Tensor:
    """IREE's cancels far below zero, and overflows far above it."""
    size = floating(x).abs()
    near = (size + size * size / (1 + (1 + size * size).sqrt())).log1p()
    return with_sign(torch.where(size > 1e9, size.log() + math.log(2), near), x)


@replaces(aten.acosh.default, table=LATE)
def _acosh(x: Tensor) -> Tensor:
    x = floating(x)
    return (x - 1 + (x - 1).sqrt() * (x + 1).sqrt()).log1p()


@replaces(aten.sinh.default, table=LATE)
def _sinh(x: Tensor) -> Tensor:
    """IREE's cancels near zero, as does its `atanh`."""
    x = floating(x)
    return (x.expm1() - (-x).expm1()) / 2


@replaces(aten.atanh.default, table=LATE)
def _atanh(x: Tensor) -> Tensor:
    x = floating(x)
    return (x.log1p() - (-x).log1p()) / 2


@replaces(aten.log10.default, table=LATE)
def _log10(x: Tensor) -> Tensor:
    """IREE's calls a function that its linker lacks."""
    return floating(x).log() / math.log(10)


@replaces(aten.erfc.default, table=LATE)
def _erfc(x: Tensor) -> Tensor:
    return 1 - _erf(floating(x))
