"""Decomposes the comparisons, conversions, divisions and powers that IREE gets wrong."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor

from runner.graph.nodes import aten
from runner.graph.passes.decompositions.functions import signbit
from runner.graph.passes.decompositions.operands import promoted
from runner.graph.passes.decompositions.registry import LATE, replaces


def _keeping_nan(op: Any, x: Tensor, *bounds: Any, **named: Any) -> Any:
    """Propagates a NaN in the first operand. IREE drops it, which turns a model's failure into a plausible number."""
    return torch.where(x.isnan(), x, op(x, *bounds, **named)) if x.is_floating_point() else NotImplemented


def _ignoring_nan(op: Any, a: Tensor, b: Tensor) -> Any:
    """Computes `fmax` or `fmin` with `where`, because IREE's own do not broadcast."""
    a, b = promoted(a, b)
    return torch.where(a.isnan(), b, torch.where(b.isnan(), a, op(a, b))) if a.is_floating_point() else op(a, b)


def _self_comparison(op: Any, a: Tensor, b: Tensor) -> Any:
    """Keeps `x == x` a test for NaN, which `isfinite` and many models rely on. IREE would fold it to true."""
    if a is not b or not a.is_floating_point():
        return NotImplemented
    return a.isnan() if op is aten.ne.Tensor else a.isnan().logical_not()


def _number_first(op: Any, a: Any, b: Any, **named: Any) -> Any:
    """Converts a first operand that is a dynamic size to a tensor, because IREE's importer takes only a tensor."""
    return NotImplemented if isinstance(a, Tensor) else op(*promoted(a, b), **named)


def _with_a_tensor(op: Any, a: Tensor, number: int) -> Any:
    return op(*promoted(a, number))


def _shifted(op: Any, a: Any, count: Any) -> Tensor:
    """Shifts all bits out for a count that is negative or too large, as PyTorch does. IREE's result is undefined."""
    a, count = promoted(a, count)
    is_valid = (count >= 0) & (count < 8 * a.dtype.itemsize)
    shifted_out = torch.where(a < 0, -1, 0).to(a.dtype) if op is torch.bitwise_right_shift else 0
    return torch.where(is_valid, op(a, torch.where(is_valid, count, 0)), shifted_out)


for _op in (aten.maximum.default, aten.minimum.default, aten.hardtanh.default):
    LATE[_op] = functools.partial(_keeping_nan, _op)
for _op, _plain in ((aten.fmax.default, torch.maximum), (aten.fmin.default, torch.minimum)):
    LATE[_op] = functools.partial(_ignoring_nan, _plain)
for _op in (aten.eq.Tensor, aten.ne.Tensor, aten.le.Tensor, aten.ge.Tensor):
    LATE[_op] = functools.partial(_self_comparison, _op)
for _op in (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor):
    LATE[_op] = functools.partial(_number_first, _op)
for _packet in (aten.bitwise_or, aten.bitwise_xor):
    LATE[_packet.Scalar] = functools.partial(_with_a_tensor, _packet.Tensor)
for _name, _operator in (("bitwise_left_shift", aten.__lshift__), ("bitwise_right_shift", aten.__rshift__)):
    _packet = getattr(aten, _name)
    for _op in (_packet.Tensor, _packet.Tensor_Scalar, _packet.Scalar_Tensor, _operator.Tensor, _operator.Scalar):
        LATE[_op] = functools.partial(_shifted, getattr(torch, _name))


@replaces(aten.clamp.default, aten.clamp.Tensor, table=LATE)
def _clamped(x: Tensor, min: Any = None, max: Any = None) -> Any:
    """Clamps as PyTorch does. IREE drops NaN, does not promote an integer to its bounds' type, and has true < false."""
    for bound in (min, max):
        x = x if bound is None else x.to(torch.result_type(x, bound))
    if x.is_floating_point():
        return _keeping_nan(torch.clamp, x, min, max)
    return x.int().clamp(min, max) if x.dtype == torch.bool else x.clamp(min, max)


@replaces(aten._to_copy.default, table=LATE)
def _converted(x: Tensor, *, dtype: torch.dtype) -> Any:
    """Converts a float to a narrow integer through a wide one, as PyTorch does.

    IREE saturates at the signed limit, so that 200.0 gives a uint8 of 127. A conversion to uint16 or uint64 crashes its
    compiler, so those go through the signed type, which has the same bits.
    """
    if x.is_floating_point() and dtype in (torch.uint8, torch.int8, torch.int16, torch.uint32):
        return (x.long() if dtype == torch.uint32 else x.int()).to(dtype)
    if dtype == torch.uint16:
        return x.int().short().view(dtype)
    return x.long().view(dtype) if dtype == torch.uint64 and not x.is_floating_point() else NotImplemented


@replaces(aten.neg.default, table=LATE)
def _negative(x: Tensor) -> Any:
    """Negates an integer by subtraction, because IREE would negate it as a float32."""
    return NotImplemented if x.is_floating_point() else torch.zeros((), dtype=x.dtype) - x


@replaces(aten.fmod.Tensor, aten.fmod.Scalar, table=LATE)
def _fmod(a: Tensor, b: Any) -> Tensor:
    """Computes `fmod` exactly. IREE subtracts a rounded multiple of the divisor, which can be one too many.

    IREE's `remainder` of floats is exact, except on Vulkan, where it can be a whole divisor off near a multiple of it.
    """
    a, b = promoted(a, b)
    if not a.is_floating_point():
        return torch.fmod(a, b)
    magnitude, modulus = a.abs(), b.abs()
    if a.dtype == torch.float64:
        rest = torch.where(magnitude < modulus, magnitude, torch.fmod(magnitude, modulus))
        rest = torch.where(rest < 0, rest + modulus, rest)
    else:
        rest = torch.remainder(magnitude, modulus)
    return torch.where(a < 0, -rest, rest)


@replaces(aten.remainder.Tensor, aten.remainder.Scalar, aten.remainder.Scalar_Tensor, table=LATE)
def _remainder(a: Any, b: Any) -> Tensor:
    """Uses `fmod`. IREE's `remainder` fails to link in float64, and is wrong for the smallest integer on Vulkan."""
    a, b = promoted(a, b)
    if a.dtype not in (torch.float64, torch.int32, torch.int64):
        return torch.remainder(a, b)
    rest = _fmod(a, b)
    return torch.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)


@replaces(aten.div.Tensor_mode, aten.div.Scalar_mode, table=LATE)
def _quotient(a: Tensor, b: Any, *, rounding_mode: str | None) -> Any:
    """Floor-divides exactly. IREE floors a quotient that is already rounded, even for integers."""
    a, b = promoted(a, b)
    if rounding_mode != "floor":
        return torch.div(a, b, rounding_mode=rounding_mode)
    rest = _fmod(a, b)
    overshoot = ((rest != 0) & ((rest < 0) != (b < 0))).to(a.dtype)
    if not a.is_floating_point():
        return torch.div(a, b, rounding_mode="trunc") - overshoot
    return torch.where(b == 0, a / b, ((a - rest) / b).round() - overshoot)


@replaces(aten.pow.Tensor_Scalar, aten.pow.Tensor_Tensor, aten.pow.Scalar, table=LATE)
def _power(base: Any, exponent: Any) -> Any:
    """Computes a power. IREE has none for integers, and its use of a logarithm makes (-2) ** 3 and 0 ** 0 NaN."""
    dtype = torch.result_type(base, exponent)
    if dtype.is_floating_point and isinstance(exponent, int | float) and math.isfinite(exponent):
        base = base.to(dtype)
        # PyTorch takes an exponent of a half as a square root, which is NaN at minus infinity.
        is_plain = exponent % 1 == 0 or abs(exponent) == 0.5
        return (base if is_plain else torch.where(base == -math.inf, math.inf, base)) ** exponent
    if not dtype.is_floating_point:
        return _integer_power(*promoted(base, exponent), exponent if isinstance(exponent, int) else None)
    base, exponent = promoted(base, exponent)
    is_odd = exponent - 2 * (exponent / 2).floor() == 1
    magnitude = torch.where((exponent == 0) | (base.abs() == 1), 1, base.abs() ** exponent)
    is_undefined = (base < 0) & (base > -math.inf) & (exponent != exponent.floor())
    return torch.where(is_undefined, math.nan, torch.where(signbit(base) & is_odd, -magnitude, magnitude))


def _integer_power(base: Tensor, exponent: Tensor, known: int | None) -> Tensor:
    """Computes an integer power by squaring once for each bit of the exponent. It wraps around, as PyTorch's does."""
    bits = 8 * base.itemsize - base.dtype.is_signed if known is None else known.bit_length()
    # If only one operand depended on the inputs, each step would store a constant, and a dispatch reads 32 at most.
    both = base + exponent
    result, square, exponent = torch.ones_like(both), both - exponent, both - base
    for bit in range(bits):
        result, square = torch.where(exponent & 2**bit != 0, result * square, result), square * square
    return torch.where((exponent < 0) & (base.abs() != 1), 0, result)
