"""Generates kernels, lowers a graph to MLIR, and runs `iree-compile`."""
