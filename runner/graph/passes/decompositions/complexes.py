"""Decomposes complex arithmetic into real and imaginary parts. IREE can do little but move and multiply them."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from runner.graph.nodes import aten
from runner.graph.passes.decompositions import angles, functions
from runner.graph.passes.decompositions.registry import COMPLEX, replaces


def _parts(z: Any) -> tuple[Any, Any]:
    if isinstance(z, Tensor):
        return (z.real, z.imag) if z.is_complex() else (z, 0.0)
    return (z.real, z.imag) if isinstance(z, complex) else (z, 0.0)


def _complex(real: Tensor, imaginary: Any) -> Tensor:
    real = real if real.dtype == torch.float64 else real.float()
    return torch.complex(*torch.broadcast_tensors(real, torch.zeros_like(real) + imaginary))


@replaces(aten._to_copy.default, table=COMPLEX)
def _converted(z: Tensor, *, dtype: torch.dtype) -> Any:
    real, imaginary = _parts(z)
    if dtype == torch.bool:
        return (real != 0) | (imaginary != 0)
    if not dtype.is_complex:
        return real.to(dtype)
    return _complex(real.to(dtype.to_real()), imaginary.to(dtype.to_real()) if z.is_complex() else imaginary)


def _sum(sign: int, z: Any, w: Any, alpha: Any = 1) -> Tensor:
    (a, b), (c, d) = _parts(z), _parts(w if alpha == 1 else _product(w, alpha))
    return _complex(a + sign * c, b + sign * d)


@replaces(aten.mul.Tensor, aten.mul.Scalar, table=COMPLEX)
def _product(z: Any, w: Any) -> Tensor:
    (a, b), (c, d) = _parts(z), _parts(w)
    return _complex(a * c - b * d, a * d + b * c)


@replaces(aten.div.Tensor, aten.div.Scalar, table=COMPLEX)
def _quotient(z: Any, w: Any) -> Tensor:
    (a, b), (c, d) = _parts(z), _parts(w)
    magnitude = _abs(w) if isinstance(w, Tensor) and w.is_complex() else abs(w)
    c, d = c / magnitude, d / magnitude
    return _complex((a * c + b * d) / magnitude, (b * c - a * d) / magnitude)


@replaces(aten.abs.default, table=COMPLEX)
def _abs(z: Tensor) -> Tensor:
    return functions.hypot(z.real, z.imag)


@replaces(aten.angle.default, table=COMPLEX)
def _angle(z: Tensor) -> Tensor:
    return angles.atan2(z.imag, z.real)


@replaces(aten._conj.default, aten._conj_physical.default, table=COMPLEX)
def _conjugate(z: Tensor) -> Tensor:
    return _complex(z.real, -z.imag)


@replaces(aten.polar.default, table=COMPLEX)
def _polar(magnitude: Tensor, angle: Tensor) -> Tensor:
    return _complex(magnitude * angles.cosine(angle), magnitude * angles.sine(angle))


@replaces(aten.exp.default, table=COMPLEX)
def _exponential(z: Tensor) -> Tensor:
    return _polar(z.real.exp(), z.imag)


@replaces(aten.eq.Tensor, aten.eq.Scalar, table=COMPLEX)
def _equal(z: Tensor, w: Any) -> Any:
    (a, b), (c, d) = _parts(z), _parts(w)
    return (a == c) & (b == d)


@replaces(aten.ne.Tensor, aten.ne.Scalar, table=COMPLEX)
def _unequal(z: Tensor, w: Any) -> Any:
    return ~_equal(z, w)


def _on_each_part(op: Any, z: Tensor, *arguments: Any, **named: Any) -> Any:
    if not z.is_complex() or named.get("dtype"):
        return NotImplemented
    return _complex(op(z.real, *arguments, **named), op(z.imag, *arguments, **named))


for _op, _sign in ((aten.add.Tensor, 1), (aten.add.Scalar, 1), (aten.sub.Tensor, -1), (aten.sub.Scalar, -1)):
    COMPLEX[_op] = functools.partial(_sum, _sign)
for _op in (aten.neg.default, aten.sum.dim_IntList, aten.mean.dim, aten.mean.default):
    COMPLEX[_op] = functools.partial(_on_each_part, _op)
