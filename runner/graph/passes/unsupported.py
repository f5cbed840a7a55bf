"""Refuses an op that neither IREE nor a decomposition can compute, before anything is compiled."""

from __future__ import annotations

import functools
from typing import Any

import torch
from iree.compiler import ir
from torch.fx import Graph

from runner.errors import ModelError
from runner.graph.nodes import aten, describe, is_constant, shape, value
from runner.graph.ops.foreign import FOREIGN
from runner.graph.passes import decompositions

# IREE's torch dialect declares these ops, but cannot lower them.
_NEVER_LOWERED = {aten.lcm.default}


def check(graph: Graph) -> None:
    """Raises on an unsupported op. Any op on weights alone is accepted, because PyTorch computes it at build time."""
    for node in graph.nodes:
        if not isinstance(op := node.target, torch._ops.OpOverload) or not node.users or is_constant(node):
            continue
        if op is FOREIGN:
            continue
        is_conv3d = op is aten.convolution.default and len(shape(node)) == 5
        is_integer_volume = is_conv3d and not value(node).is_floating_point()
        if is_integer_volume or op in _NEVER_LOWERED or not (_is_in_iree(op) or _has_decomposition(op)):
            raise ModelError(
                f"tankrun cannot compile {describe(node)}{' on volumes of integers' * is_integer_volume}.\n"
                "Write it with other ops, or compute it outside the compiled model."
            )


def _is_in_iree(op: torch._ops.OpOverload) -> bool:
    return bool(_context().is_registered_operation(f"torch.{op}".removesuffix(".default")))


def _has_decomposition(op: torch._ops.OpOverload) -> bool:
    """Returns whether the op has a decomposition that does more than call PyTorch's primitive of the same name."""
    name = op._opname.removeprefix("special_")
    return bool(decompositions.fallback_for(op)) and not hasattr(torch.ops.prims, name)


@functools.cache
def _context() -> Any:
    context = ir.Context()
    context.enable_multithreading(False)  # Its thread pool would outlive the build in the user's process.
    return context
