"""CPU kernels, generated as MLIR for any shape and vector width."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from runner.kernels.cpu import attention, gemm, integer, normalization, reductions, rotary, window, winograd
from runner.kernels.emitter import Kernel
from runner.kernels.executable import Executable
from runner.ops.attention import Attention
from runner.ops.convolution import Convolution
from runner.ops.depthwise import Depthwise
from runner.ops.fused import FusedOp
from runner.ops.integer import IntegerProduct, Quantize
from runner.ops.linear import Linear
from runner.ops.normalization import LayerNorm, RmsNorm
from runner.ops.pooling import MaxPool
from runner.ops.reductions import BatchedProduct, RunningSum, Softmax, Sum
from runner.ops.rotary import Rotary
from runner.ops.winograd import WinogradInput, WinogradOutput
from runner.schedules import Knobs
from runner.targets.cpu import VectorUnit

GENERATORS: Mapping[type[FusedOp], Callable[[Kernel, Any, VectorUnit], None]] = {
    Attention: attention.attention,
    BatchedProduct: reductions.batched_product,
    Convolution: gemm.convolution,
    Depthwise: window.depthwise,
    IntegerProduct: integer.product,
    LayerNorm: normalization.layer_norm,
    Linear: gemm.linear,
    MaxPool: window.max_pool,
    Quantize: integer.quantize,
    RmsNorm: normalization.layer_norm,
    Rotary: rotary.rotary,
    RunningSum: reductions.running_total,
    Softmax: reductions.softmax,
    Sum: reductions.total,
    WinogradInput: winograd.transform_input,
    WinogradOutput: winograd.transform_output,
}


def generate(op: FusedOp, name: str, unit: VectorUnit, knobs: Knobs | None = None) -> Executable:
    """A `stream.executable` that computes the op, with one export of the same name."""
    kernel = Kernel(unit.lanes, knobs)
    GENERATORS[type(op)](kernel, op, unit)
    return kernel.executable(name)
