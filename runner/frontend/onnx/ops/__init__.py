"""Translates each ONNX op into PyTorch ops, with one module for each family of ops."""

from runner.frontend.onnx.ops import (  # noqa: F401
    control,
    creation,
    elementwise,
    indexing,
    matmul,
    movement,
    normalization,
    quantization,
    recurrent,
    reductions,
    resampling,
    selection,
    signals,
    windows,
)
from runner.frontend.onnx.ops.table import TABLE

__all__ = ["TABLE"]
