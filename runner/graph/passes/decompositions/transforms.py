"""Decomposes the linear maps along an axis that IREE lacks: Fourier transforms and antialiased resizing.

Each becomes a matmul. The matrix is PyTorch's own op applied to the identity, which is a constant and so is computed at
build time.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from runner.graph.nodes import aten
from runner.graph.passes.decompositions.registry import ALWAYS, replaces

# The matrix grows with the square of the length: this is 256 MB for a complex transform.
_MAX_LENGTH = 4096


def _along(x: Tensor, dim: int, transform: Callable[[Tensor], Tensor]) -> Tensor:
    """Applies a linear map of a matrix's rows along an axis, as a matmul. A complex number counts as two reals."""
    rows = _as_reals(x.movedim(dim, -1))
    identity = torch.eye(rows.shape[-1], dtype=rows.dtype)
    matrix = transform(_as_complex(identity) if x.is_complex() else identity)
    result = torch.nn.functional.linear(rows, _as_reals(matrix).T)
    return (_as_complex(result) if matrix.is_complex() else result).movedim(-1, dim)


def _as_reals(x: Tensor) -> Tensor:
    return torch.view_as_real(x).flatten(-2) if x.is_complex() else x


def _as_complex(x: Tensor) -> Tensor:
    return torch.view_as_complex(x.unflatten(-1, (-1, 2)))


def _fits(x: Tensor, dims: Sequence[int]) -> bool:
    return all(isinstance(x.shape[dim], int) and x.shape[dim] <= _MAX_LENGTH for dim in dims)


@replaces(aten._fft_c2c.default)
def _complex_fourier(x: Tensor, dims: Sequence[int], scaling: int, is_forward: bool) -> Any:
    if not _fits(x, dims):
        return NotImplemented
    for dim in dims:
        x = _along(x, dim, lambda rows: aten._fft_c2c(rows, [1], scaling, is_forward))
    return x.contiguous()


@replaces(aten._fft_r2c.default)
def _real_fourier(x: Tensor, dims: Sequence[int], scaling: int, is_onesided: bool) -> Any:
    if not _fits(x, dims):
        return NotImplemented
    x = _along(x, dims[-1], lambda rows: aten._fft_r2c(rows, [1], scaling, is_onesided))
    return aten._fft_c2c(x, dims[:-1], scaling, True) if dims[:-1] else x.contiguous()


@replaces(aten._fft_c2r.default)
def _inverse_real_fourier(x: Tensor, dims: Sequence[int], scaling: int, length: int) -> Any:
    if not _fits(x, dims):
        return NotImplemented
    x = aten._fft_c2c(x, dims[:-1], scaling, False) if dims[:-1] else x
    return _along(x, dims[-1], lambda rows: aten._fft_c2r(rows, [1], scaling, length)).contiguous()


def _antialiased(op: Any, x: Tensor, size: Sequence[int], align_corners: bool, *scales: float | None) -> Any:
    def resize(rows: Tensor, length: int, scale: float | None) -> Any:
        return op(rows[None, None], [rows.shape[0], length], align_corners, None, scale)[0, 0]

    if not x.is_floating_point() or not _fits(x, (2, 3)):
        return NotImplemented
    for dim, length, scale in zip((2, 3), size, (*scales, None, None), strict=False):
        x = _along(x, dim, functools.partial(resize, length=length, scale=scale))
    return x.contiguous()


for _op in (aten._upsample_bilinear2d_aa.default, aten._upsample_bicubic2d_aa.default):
    ALWAYS[_op] = functools.partial(_antialiased, _op)
