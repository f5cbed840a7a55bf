"""Translates MatMul, Gemm and Einsum."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from runner.frontend.onnx.ops.table import op
from runner.frontend.onnx.schedule import OWN_DOMAIN


@op("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    return functional.linear(a, b.T) if _is_linear(a, b) else a @ b


@op(f"{OWN_DOMAIN}.MatMulAdd", folds=False)
def matmul_add(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    is_bias = _is_linear(a, b) and c.dim() == 1 and c.shape[0] == b.shape[1]
    return functional.linear(a, b.T, c) if is_bias else matmul(a, b) + c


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


def _is_linear(a: Tensor, b: Tensor) -> bool:
    return a.is_floating_point() and a.dim() >= 2 and b.dim() == 2
