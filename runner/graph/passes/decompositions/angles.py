"""Decomposes the trigonometric functions.

IREE reduces an angle in float32, which costs a rotary embedding three digits by position 10,000. Its sine also has no
relative accuracy near a zero, and in float64 it has none of these functions.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from runner.graph.nodes import aten
from runner.graph.passes.decompositions.functions import copysign, signbit
from runner.graph.passes.decompositions.operands import floating, promoted
from runner.graph.passes.decompositions.registry import LATE, replaces

# These parts add up to 1 / (2 pi), the turns in a radian. All but the last have 29 bits, so that their products with a
# float32 are exact in float64.
_HEX_PARTS = ("0x1.45f306dp-3", "0x1.9391054p-32", "0x1.4fe13abp-61", "0x1.d1f534dp-90", "0x1.b81b6c52b3279p-119")
TURNS_PER_RADIAN = tuple(map(float.fromhex, _HEX_PARTS))


@replaces(aten.sin.default, table=LATE)
def sine(x: Tensor) -> Tensor:
    x = floating(x)
    of_abs = sine_of_turns(_turns(x.abs()), x.dtype)
    return torch.where(x.abs() < 1e-9, x, torch.where(x < 0, -of_abs, of_abs))


@replaces(aten.cos.default, table=LATE)
def cosine(x: Tensor) -> Tensor:
    x = floating(x)
    return sine_of_turns(_turns(x.abs()) + 0.25, x.dtype)


@replaces(aten.tan.default, table=LATE)
def _tangent(x: Tensor) -> Tensor:
    return sine(x) / cosine(x)


def _turns(angle: Tensor) -> Tensor:
    """Converts a positive angle to float64 turns and drops most of the whole ones, by Payne and Hanek's reduction."""
    pieces = [angle.float().double()]
    if angle.dtype == torch.float64:  # It is cut into three pieces that each fit a float32.
        rest = angle - pieces[0]
        pieces += [middle := rest.float().double(), rest - middle]
    products = [piece * part for piece in pieces for part in TURNS_PER_RADIAN]
    first, *others = (product - product.trunc() for product in products)
    return sum(others, first)


def sine_of_turns(turns: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns the sine of float64 turns, by Taylor's series after folding them to within a quarter turn of zero."""
    turns = turns - (turns + 0.5).floor()
    folded = torch.where(turns > 0.25, 0.5 - turns, torch.where(turns < -0.25, -0.5 - turns, turns))
    angle = (folded * math.tau).to(dtype)
    square, total = angle * angle, torch.ones((), dtype=dtype)
    for n in range(11 if dtype == torch.float64 else 6, 0, -1):
        total = total * square * (-1 / (2 * n * (2 * n + 1))) + 1
    return angle * total


@replaces(aten.atan.default, table=LATE)
def _arctangent(x: Tensor) -> Tensor:
    if x.dtype != torch.float64:
        return x.atan()
    slope = torch.where(x.abs() > 1e30, 1e30 * x.sign(), x)
    guess = slope.float().atan().double()  # One step of Newton's method triples its digits.
    return guess + (slope * cosine(guess) - sine(guess)) / (cosine(guess) + slope * sine(guess))


@replaces(aten.atan2.default, table=LATE)
def atan2(y: Tensor, x: Tensor) -> Tensor:
    """Computes atan2 from atan. IREE's own is NaN at the origin, where every silent audio frame has its phase."""
    y, x = map(floating, promoted(y, x))
    acute = _arctangent(torch.where(y.abs() == x.abs(), (y != 0).to(y.dtype), y.abs() / x.abs()))
    return copysign(torch.where(signbit(x), math.pi - acute, acute), y)


@replaces(aten.angle.default, table=LATE)
def _angle_of_real(x: Tensor) -> Tensor:
    x = floating(x)
    return torch.where(x.isnan(), x, (x < 0).to(x.dtype) * math.pi)
