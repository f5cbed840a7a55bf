"""Translates MatMul, Gemm, Einsum and Det."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch._decomp.decompositions import should_fold
from torch.nn import functional

from runner.frontend.onnx.fusions import OWN_DOMAIN
from runner.frontend.onnx.ops.table import op


@op("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    return _linear(a, b) if _is_linear(a, b) else a @ b


@op(f"{OWN_DOMAIN}.MatMulAdd", folds=False)
def matmul_add(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    is_bias = _is_linear(a, b) and c.dim() == 1 and c.shape[0] == b.shape[1]
    return _linear(a, b, c) if is_bias else matmul(a, b) + c


@op("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    a, b = a.mT if transA else a, b.mT if transB else b
    if c is not None and (alpha, beta) == (1, 1):
        return matmul_add(a, b, c)
    result = matmul(a, b) if alpha == 1 else matmul(a, b) * alpha
    return (result if c is None or beta == 0 else result + c * beta).to(a.dtype)


@op("Einsum")
def einsum(*tensors: Tensor, equation: str) -> Tensor:
    return torch.einsum(equation.replace(" ", ""), *tensors).to(tensors[0].dtype)


@op("Det", folds=False)
def determinant(x: Tensor) -> Tensor:
    """Eliminates one column after another, each with the row that has its largest element."""
    result = x.new_ones(x.shape[:-2])
    for size in range(x.shape[-1], 0, -1):
        best = x[..., :1].abs().argmax(-2, keepdim=True)
        row = x.gather(-2, best.expand(*best.shape[:-1], size))
        pivot, rest = row[..., :1], torch.where(torch.arange(size)[:, None] == best, x[..., :1, :], x)[..., 1:, :]
        result = result * torch.where(best == 0, pivot, -pivot)[..., 0, 0]
        x = rest[..., 1:] - rest[..., :1] / torch.where(pivot == 0, 1, pivot) * row[..., 1:]
    return result


def _linear(x: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    """Where PyTorch cannot fold a batch into the rows, it repeats the matrix, and assumes that the batch is not 1."""
    if x.dim() == 2 or isinstance(x.shape[0], int) or should_fold(x, matrix, False):
        return functional.linear(x, matrix.T, bias)
    rows = x.contiguous().reshape(math.prod(x.shape[:-1]), x.shape[-1])
    return functional.linear(rows, matrix.T, bias).reshape(*x.shape[:-1], matrix.shape[1])


def _is_linear(a: Tensor, b: Tensor) -> bool:
    return a.is_floating_point() and a.dim() >= 2 and b.dim() == 2
