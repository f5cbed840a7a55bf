"""Defines the fused ops, and runs the passes that rewrite an FX graph of ATen ops.

`ops/` has the fused ops, `passes/` the rewrites, and `quantization/` the int8 scheme. The modules beside them read,
edit and evaluate graphs.
"""
