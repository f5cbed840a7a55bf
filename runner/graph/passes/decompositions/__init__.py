"""Which ops are spelled out in simpler ones, and how.

PyTorch's default table stops at ops that IREE should have. Where IREE lacks one or is wrong on it,
PyTorch often has a further decomposition. Where it has none, one of the modules here does.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Sequence
from typing import Any

import torch

from runner.graph.nodes import aten
from runner.graph.passes.decompositions import (  # noqa: F401
    angles,
    arithmetic,
    bags,
    bits,
    complexes,
    convolution,
    experts,
    functions,
    indexing,
    integers,
    ordering,
    pooling,
    preconditions,
    reductions,
    sampling,
    scans,
    shapes,
    special,
    transforms,
)
from runner.graph.passes.decompositions.registry import (
    ALWAYS,
    AS_SUMS,
    COMPLEX,
    FALLBACKS,
    FOREIGN,
    LATE,
    Decomposition,
)

__all__ = ["AS_SUMS", "COMPLEX", "LATE", "Decomposition", "in_reserve", "table"]

# Whole, these become our kernels.
_KEPT = (aten.linear.default, aten.scaled_dot_product_attention.default)
# PyTorch leaves these whole, and IREE cannot lower them. A build would find that out, but more slowly.
_ADDED = (
    aten._native_batch_norm_legit.no_stats,
    aten._native_batch_norm_legit_functional,
    aten._batch_norm_with_update_functional,
    aten.addmv,
    aten.as_strided_copy,
    aten.dist,
    aten.grid_sampler_2d,
    aten.narrow_copy,
    aten.new_empty_strided,
    aten.permute_copy,
    aten.unbind_copy,
    aten.view_copy,
    aten.upsample_bilinear2d,
    aten.upsample_nearest2d,
)


def table(also: Sequence[str] = ()) -> dict[Any, Decomposition]:
    """`also` names more ops, such as `aten.sinc.default`."""
    extra = torch._decomp.get_decompositions(_ADDED) | ALWAYS
    for name, decomposition in FOREIGN.items():
        with contextlib.suppress(AttributeError):
            extra[_named(name).default] = decomposition
    extra |= {op: in_reserve(op) for op in map(_named, also)}
    default = {op: decomposition for op, decomposition in _defaults().items() if op not in _KEPT}
    extra |= _primitives() if also else {}
    extra |= preconditions.added_to(default | extra)
    return default | {op: _non_recursive(item) for op, item in extra.items()}


def in_reserve(op: Any) -> Any:
    """The decomposition to try once IREE has failed on an op, or None. A view has none that is simpler."""
    if getattr(op, "is_view", True):
        return None
    return FALLBACKS.get(op) or torch._decomp.decomposition_table.get(op) or _defaults().get(op)


def _named(name: str) -> Any:
    return operator.attrgetter(name)(torch.ops)


def _defaults() -> dict[Any, Decomposition]:
    return torch.export.default_decompositions().materialize()


def _primitives() -> dict[Any, Decomposition]:
    """PyTorch's references bottom out in `prims`, of which IREE has few. Each has a twin in ATen."""
    packets = (getattr(torch.ops.prims, name) for name in torch.ops.prims)
    return {packet.default: packet.impl_aten for packet in packets if hasattr(packet, "impl_aten")}


def _non_recursive(decomposition: Decomposition) -> Decomposition:
    """A decomposition may use the op that it replaces, or lead back to it, and that call is left whole."""
    is_running = False

    def guarded(*args: Any, **kwargs: Any) -> Any:
        nonlocal is_running
        if is_running:
            return NotImplemented
        is_running = True
        try:
            return decomposition(*args, **kwargs)
        finally:
            is_running = False

    return guarded
