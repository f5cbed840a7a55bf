"""Decomposes the special functions in the main `torch` namespace, which IREE lacks."""

from __future__ import annotations

import functools
import math
import statistics
from collections.abc import Callable

import numpy as np
import torch
from numpy.polynomial import Chebyshev, Polynomial
from torch import Tensor

from runner.graph.nodes import aten
from runner.graph.passes.decompositions.angles import sine_of_turns
from runner.graph.passes.decompositions.operands import floating
from runner.graph.passes.decompositions.registry import LATE, replaces

# The gamma functions' asymptotic series use the Bernoulli numbers, by their index, and are accurate from _FAR on.
_BERNOULLI = {2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30, 10: 5 / 66, 12: -691 / 2730}
_FAR = 10


@replaces(aten.lgamma.default, table=LATE)
def _log_gamma(x: Tensor) -> Tensor:
    """Sums Stirling's series. Negative arguments are reflected, and small ones raised by gamma(z) = gamma(z+1) / z."""
    x = x.double()
    z = torch.where(x < 0, 1 - x, x)
    far = torch.where(z < _FAR, z + _FAR, z)
    terms = sum(number / (n * (n - 1)) * far.reciprocal() ** (n - 1) for n, number in _BERNOULLI.items())
    stirling = (far - 0.5) * far.log() - far + math.log(math.tau) / 2 + terms
    result = stirling - torch.where(z < _FAR, math.prod((z + k for k in range(1, _FAR)), start=z), 1).log()
    result = torch.where(x < 0, math.log(math.pi) - sine_of_turns(x / 2, x.dtype).abs().log() - result, result)
    return torch.where(x.abs() == math.inf, math.inf, torch.where((x == 1) | (x == 2), 0, result))


@replaces(aten.digamma.default, table=LATE)
def _digamma(x: Tensor) -> Tensor:
    x = x.double()
    return torch.where((x < 0) & (x == x.floor()), math.nan, _derivative_of_digamma(0, x))


@replaces(aten.polygamma.default, table=LATE)
def _polygamma(order: int, x: Tensor) -> Tensor:
    if not order:
        return _digamma(x)
    x = x.double()
    is_pole = (x <= 0) & (x == x.floor())
    return torch.where(is_pole, math.inf if order % 2 else -math.inf, _derivative_of_digamma(order, x))


def _derivative_of_digamma(order: int, x: Tensor) -> Tensor:
    """Computes a derivative of digamma by differentiating the reflection, recurrence and series of `_log_gamma`."""
    z, scale = torch.where(x < 0, 1 - x, x), float(math.factorial(order))
    inverse = (z + _FAR).reciprocal()
    total = scale / order * inverse**order if order else -(z + _FAR).log()
    total = total + scale * sum((z + k).reciprocal() ** (order + 1) for k in range(1, _FAR))
    total = total + scale * (z.reciprocal() ** (order + 1) + inverse ** (order + 1) / 2)
    for n, number in _BERNOULLI.items():
        total = total + number * math.factorial(n + order - 1) / math.factorial(n) * inverse ** (n + order)
    # Each derivative of pi * cot(pi * x) is a polynomial in that cotangent.
    cotangent = sine_of_turns(x / 2 + 0.25, x.dtype) / sine_of_turns(x / 2, x.dtype)
    polynomial = Polynomial([0, math.pi])
    for _ in range(order):
        polynomial = polynomial.deriv() * Polynomial([-math.pi, 0, -math.pi])
    leading, *others = map(float, reversed(polynomial.coef))
    reflection = functools.reduce(lambda a, b: a * cotangent + b, others, torch.full((), leading, dtype=x.dtype))
    result: Tensor = torch.where(x < 0, -total - reflection, total if order % 2 else -total)
    return result


@replaces(aten.i0.default, table=LATE)
def _bessel(x: Tensor) -> Tensor:
    """Computes I0 as the mean of exp(x * cos(t)) over half a turn, which converges fast because it is periodic."""
    count = 96 if x.dtype == torch.float64 else 32
    angles = (torch.arange(count, dtype=torch.float64) + 0.5) * (math.pi / count)
    return ((floating(x)[..., None] * angles.cos().to(floating(x).dtype)).exp() / count).sum(-1)


@replaces(aten.erfc.default, table=LATE)
def _erfc(x: Tensor) -> Tensor:
    """Computes erfc from a polynomial, because 1 - erf(x) would have no digits left by x = 4."""
    x = floating(x)
    t = 2 / (2 + x.abs())
    tail = t * (-x * x).exp() * _interpolated(_scaled_erfc, 2 / 28, 1, 22 if x.dtype == torch.float64 else 10, t)
    return torch.where(x < 0, 2 - tail, tail)


def _scaled_erfc(t: float) -> float:
    x = 2 / t - 2
    return math.erfc(x) * math.exp(x * x) / t


@replaces(aten.erfinv.default, table=LATE)
def _erfinv(x: Tensor) -> Tensor:
    x = floating(x)
    t = (-((1 - x) * (1 + x)).log()).sqrt()
    limit, degree = (6.1, 64) if x.dtype == torch.float64 else (4.1, 24)
    return torch.where(x.abs() == 1, x * math.inf, x * _interpolated(_scaled_erfinv, 0, limit, degree, t))


def _scaled_erfinv(t: float) -> float:
    x = math.sqrt(-math.expm1(-t * t))
    return -statistics.NormalDist().inv_cdf(math.exp(-t * t) / (1 + x) / 2) / math.sqrt(2) / x


def _interpolated(function: Callable[[float], float], low: float, high: float, degree: int, x: Tensor) -> Tensor:
    """Evaluates at x the Chebyshev interpolant of a smooth function between two bounds, by Clenshaw's recurrence."""
    first, *others = map(float, Chebyshev.interpolate(np.vectorize(function), degree, (low, high)).coef)
    twice = (x - (low + high) / 2) * (4 / (high - low))
    latest = before = torch.zeros((), dtype=x.dtype)
    for coefficient in reversed(others):
        latest, before = twice * latest - before + coefficient, latest
    return twice / 2 * latest - before + first
