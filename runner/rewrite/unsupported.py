"""Refuses an op that neither IREE nor a decomposition can compute, before any recipe is tried on it."""

from __future__ import annotations

import functools

import torch
from iree.compiler import ir
from torch.fx import Graph

from runner.errors import ModelError
from runner.graph.nodes import describe, is_constant
from runner.rewrite import decompositions


def check(graph: Graph) -> None:
    """An op on weights alone is always accepted, because PyTorch computes it at build time."""
    for node in graph.nodes:
        op = node.target
        if isinstance(op, torch._ops.OpOverload) and node.users and not is_constant(node) and not _is_supported(op):
            raise ModelError(
                f"tankrun cannot compile {describe(node)}.\n"
                "Write it with other ops, or compute it outside the compiled model."
            )


@functools.cache
def _is_supported(op: torch._ops.OpOverload) -> bool:
    # PyTorch's reference for a function that has a primitive of its own only calls that primitive.
    if decompositions.in_reserve(op) and not hasattr(torch.ops.prims, op._opname.removeprefix("special_")):
        return True
    context = ir.Context()
    context.enable_multithreading(False)
    return bool(context.is_registered_operation(f"torch.{op}".removesuffix(".default")))
