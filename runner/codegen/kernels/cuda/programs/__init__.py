"""Holds the Triton programs. Each takes its buffers, then sizes that may be dynamic, and then `tl.constexpr`s.

An optional buffer is a tuple of one or none. Accumulators are float32, whatever the buffers hold.
"""

from typing import Any

from runner.codegen.kernels.cuda.programs import attention, elementwise, gemm, rows, window

BY_NAME: dict[str, Any] = {
    "attention": attention.attention,
    "elementwise": elementwise.elementwise,
    "float8_rows": rows.float8_rows,
    "gemm": gemm.gemm,
    "layer_norm": rows.layer_norm,
    "sliding_window": window.sliding_window,
}
