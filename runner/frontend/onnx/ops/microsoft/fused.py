"""Translates ONNX Runtime's fused activations, norms, matmuls and convolutions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from runner.frontend.onnx.ops import elementwise
from runner.frontend.onnx.ops.matmul import gemm, matmul
from runner.frontend.onnx.ops.table import op
from runner.frontend.onnx.ops.windows import conv
from runner.frontend.onnx.values import Untranslatable
from runner.graph.ops.opaque import moved


@op("com.microsoft.Gelu", "com.microsoft.BiasGelu", folds=False)
def gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return functional.gelu(_plus(x, bias))


@op("com.microsoft.FastGelu", folds=False)
def fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return functional.gelu(_plus(x, bias), approximate="tanh")


@op("com.microsoft.QuickGelu", folds=False)
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return functional.silu(x) if alpha == 1 else x * (x * alpha).sigmoid()


@op("com.microsoft.SkipLayerNormalization", folds=False)
def skip_layer_norm(
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Tensor]:
    total = _plus(x, bias) + skip
    mean, deviation = total.mean(-1, keepdim=True), (total.var(-1, correction=0, keepdim=True) + epsilon).rsqrt()
    return [_plus(functional.layer_norm(total, total.shape[-1:], eps=epsilon) * scale, shift), mean, deviation, total]


@op("SimplifiedLayerNormalization", folds=False)
def rms_norm(x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> list[Tensor]:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    deviation = (wide.pow(2).mean([*range(axis % x.dim(), x.dim())], keepdim=True) + epsilon).rsqrt()
    return [(wide * deviation).to(scale.dtype) * scale, deviation]


@op("com.microsoft.SkipSimplifiedLayerNormalization", folds=False)
def skip_rms_norm(
    x: Tensor, skip: Tensor, scale: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12
) -> list[Tensor]:
    result, deviation = rms_norm(total := _plus(x, bias) + skip, scale, epsilon=epsilon)
    return [result, torch.zeros_like(deviation), deviation, total]


@op("com.microsoft.EmbedLayerNormalization", folds=False)
def embed(
    ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    positions: Tensor,
    segments: Tensor | None,
    scale: Tensor,
    shift: Tensor,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Tensor]:
    """Returns the embeddings, each sequence's number of tokens, and the embeddings before their norm."""
    places = torch.arange(ids.shape[1]) if position_ids is None else position_ids
    total = functional.embedding(ids, words) + functional.embedding(places, positions)
    if segment_ids is not None and segments is not None:
        total = total + functional.embedding(segment_ids, segments)
    lengths = ids.new_zeros(ids.shape[0]) if mask is None else (mask == 1).sum(1)
    return [functional.layer_norm(total, total.shape[-1:], eps=epsilon) * scale + shift, lengths.int(), total]


@op("com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul", folds=False)
def fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    def arranged(x: Tensor, moves_batch: int, transposes: int) -> Tensor:
        x = moved(x, 0, -2) if moves_batch else x
        return moved(x, -1, -2) if transposes and x.dim() > 1 else x

    result = matmul(arranged(a, transBatchA, transA), arranged(b, transBatchB, transB))
    return result if alpha == 1 else result * alpha


@op("com.microsoft.FusedGemm", folds=False)
def fused_gemm(a: Tensor, b: Tensor, c: Tensor | None = None, *, activation: str = "", **settings: Any) -> Tensor:
    own = {name: settings.pop(name) for name in [*settings] if name.startswith("activation_")}
    return _activated(gemm(a, b, c, **settings), activation, **{name[11:]: value for name, value in own.items()})


@op("com.microsoft.FusedConv", folds=False)
def fused_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **geometry: Any,
) -> Tensor:
    names = ("min", "max") if activation == "Clip" else ("alpha", "beta")
    settings = dict(zip(names, activation_params, strict=False))
    return _activated(_plus(conv(x, weight, bias, **geometry), residual), activation, **settings)


def _activated(x: Tensor, name: str, **settings: float) -> Tensor:
    functions: dict[str, Any] = {
        "": lambda x: x,
        "Clip": elementwise.clip,
        "Elu": functional.elu,
        "HardSigmoid": elementwise.hard_sigmoid,
        "HardSwish": lambda x, **_: functional.hardswish(x),
        "LeakyRelu": elementwise.leaky_relu,
        "Relu": torch.relu,
        "Sigmoid": torch.sigmoid,
        "Softplus": functional.softplus,
        "Softsign": functional.softsign,
        "Tanh": torch.tanh,
    }
    if name not in functions:
        raise Untranslatable(f"the activation `{name}` has no translation")
    result: Tensor = functions[name](x, **settings)
    return result


def _plus(x: Tensor, other: Tensor | None) -> Tensor:
    return x if other is None else x + other
