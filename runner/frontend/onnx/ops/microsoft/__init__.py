"""Translates the ops that ONNX Runtime's optimiser and quantizer write, which are in the domain `com.microsoft`."""

from runner.frontend.onnx.ops.microsoft import attention, fused, quantized  # noqa: F401
