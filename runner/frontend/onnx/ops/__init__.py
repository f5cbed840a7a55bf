"""Translates each ONNX op into PyTorch ops, with one module for each family of ops."""

from runner.frontend.onnx.ops import (  # noqa: F401
    classical,
    control,
    creation,
    elementwise,
    indexing,
    matmul,
    microsoft,
    movement,
    normalization,
    optimizers,
    quantization,
    recurrent,
    reductions,
    regions,
    resampling,
    selection,
    sequences,
    signals,
    windows,
)
from runner.frontend.onnx.ops.table import TABLE

__all__ = ["TABLE"]
