"""Generates the CPU's kernels as MLIR, for any shape and vector width."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from runner.codegen.kernels.cpu import (
    attention,
    blocks,
    elementwise,
    gemm,
    int16,
    integer,
    normalization,
    planes,
    quantization,
    recurrent,
    reductions,
    rotary,
    tokens,
    window,
    winograd,
)
from runner.codegen.kernels.emitter import Kernel
from runner.core.targets.cpu import VectorUnit
from runner.graph.ops.attention import Attention, Bfloat16Attention
from runner.graph.ops.blocks import BlockLinear, QuantizeBlocks
from runner.graph.ops.cache import CacheWrite
from runner.graph.ops.convolution import Convolution
from runner.graph.ops.depthwise import Depthwise
from runner.graph.ops.elementwise import Elementwise
from runner.graph.ops.fused import FusedOp
from runner.graph.ops.int16 import Int16Linear, Int16Rows
from runner.graph.ops.integer import IntegerProduct, LimitedIntegerProduct
from runner.graph.ops.linear import Linear
from runner.graph.ops.normalization import LayerNorm, RmsNorm
from runner.graph.ops.planes import InterleavePlanes
from runner.graph.ops.pooling import MaxPool
from runner.graph.ops.quantized import Dequantize, Quantize, QuantizedDepthwise, QuantizedMaxPool
from runner.graph.ops.recurrent import Recurrence
from runner.graph.ops.reductions import BatchedProduct, Maximum, Minimum, RunningSum, Softmax, Sum
from runner.graph.ops.rotary import Rotary
from runner.graph.ops.tokens import ValidRows
from runner.graph.ops.winograd import WinogradInput, WinogradOutput

GENERATORS: Mapping[type[FusedOp], Callable[[Kernel, Any, VectorUnit], None]] = {
    Attention: attention.attention,
    BatchedProduct: reductions.batched_gemm,
    Bfloat16Attention: attention.attention,
    BlockLinear: blocks.gemm,
    CacheWrite: rotary.cache_write,
    Convolution: gemm.convolution,
    Depthwise: window.on_floats,
    Dequantize: quantization.dequantize,
    Elementwise: elementwise.elementwise,
    Int16Linear: int16.gemm,
    Int16Rows: int16.quantize,
    IntegerProduct: integer.gemm,
    InterleavePlanes: planes.interleave,
    LayerNorm: normalization.layer_norm,
    LimitedIntegerProduct: integer.gemm,
    Linear: gemm.linear,
    MaxPool: window.on_floats,
    Maximum: reductions.extreme,
    Minimum: reductions.extreme,
    Quantize: quantization.quantize,
    QuantizeBlocks: blocks.quantize,
    QuantizedDepthwise: window.on_codes,
    QuantizedMaxPool: window.on_codes,
    Recurrence: recurrent.recurrence,
    RmsNorm: normalization.layer_norm,
    Rotary: rotary.rotary,
    RunningSum: reductions.cumsum,
    Softmax: reductions.softmax,
    Sum: reductions.reduce_sum,
    ValidRows: tokens.valid_rows,
    WinogradInput: winograd.transform_input,
    WinogradOutput: winograd.transform_output,
}
