"""Generates the Vulkan kernels, as MLIR that IREE turns into SPIR-V.

They use no subgroup operation and at most 128 threads, so one text serves every vendor.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from runner.codegen.kernels.vulkan import attention, gemm, normalization, window
from runner.codegen.kernels.vulkan.shader import Shader
from runner.graph.ops.attention import Attention
from runner.graph.ops.blocks import DequantizingLinear
from runner.graph.ops.convolution import Convolution
from runner.graph.ops.depthwise import Depthwise
from runner.graph.ops.fused import FusedOp
from runner.graph.ops.linear import Linear
from runner.graph.ops.normalization import LayerNorm, RmsNorm
from runner.graph.ops.pooling import MaxPool

GENERATORS: Mapping[type[FusedOp], Callable[[Shader, Any], None]] = {
    Attention: attention.attention,
    Convolution: gemm.convolution,
    Depthwise: window.depthwise,
    DequantizingLinear: gemm.linear,
    LayerNorm: normalization.layer_norm,
    Linear: gemm.linear,
    MaxPool: window.max_pool,
    RmsNorm: normalization.layer_norm,
}
