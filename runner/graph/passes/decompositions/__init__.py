"""Chooses which ops are decomposed into simpler ones, and how.

PyTorch's default table stops at ops that IREE should support. Where IREE lacks one or gets it wrong, PyTorch often has
a further decomposition. Where it has none, one of the modules here provides it.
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
    functions,
    indexing,
    integers,
    ordering,
    pooling,
    preconditions,
    recurrent,
    reductions,
    sampling,
    scans,
    shapes,
    special,
    transforms,
)
from runner.graph.passes.decompositions.registry import ALWAYS, FALLBACKS, FOREIGN, Decomposition

# These ops are not decomposed, because they become tankrun's kernels.
_KEPT = (aten.linear.default, aten.scaled_dot_product_attention.default)
# PyTorch does not decompose these by default, and IREE cannot lower them. A fallback would find that out, but slowly.
_ADDED = (
    aten._native_batch_norm_legit.no_stats,
    aten._native_batch_norm_legit_functional,
    aten._batch_norm_with_update_functional,
    aten.addmv,
    aten.as_strided_copy,
    aten.dist,
    aten.narrow_copy,
    aten.new_empty_strided,
    aten.permute_copy,
    aten.unbind_copy,
    aten.view_copy,
    aten.upsample_bilinear2d,
    aten.upsample_nearest2d,
)


def table(also: Sequence[str] = ()) -> dict[Any, Decomposition]:
    """Returns the table for `run_decompositions`. `also` names more ops to decompose, such as `aten.sinc.default`."""
    extra = torch._decomp.get_decompositions(_ADDED) | ALWAYS
    for name, decomposition in FOREIGN.items():
        with contextlib.suppress(AttributeError):
            extra[_named(name).default] = decomposition
    extra |= {op: fallback_for(op) for op in map(_named, also)}
    default = {op: decomposition for op, decomposition in _defaults().items() if op not in _KEPT}
    extra |= _primitives() if also else {}
    extra |= preconditions.added_to(default | extra)
    return default | {op: _non_recursive(item) for op, item in extra.items()}


def fallback_for(op: Any) -> Any:
    """Returns the decomposition to fall back to once IREE has failed on an op, or None. A view never has one."""
    if getattr(op, "is_view", True):
        return None
    return FALLBACKS.get(op) or torch._decomp.decomposition_table.get(op) or _defaults().get(op)


def _named(name: str) -> Any:
    return operator.attrgetter(name)(torch.ops)


def _defaults() -> dict[Any, Decomposition]:
    return torch.export.default_decompositions().materialize()


def _primitives() -> dict[Any, Decomposition]:
    """Maps each `prims` op to its ATen equivalent. PyTorch's decompositions end in them, and IREE supports few."""
    packets = (getattr(torch.ops.prims, name) for name in torch.ops.prims)
    return {packet.default: packet.impl_aten for packet in packets if hasattr(packet, "impl_aten")}


def _non_recursive(decomposition: Decomposition) -> Decomposition:
    """Wraps a decomposition so that, if it leads back to the op that it replaces, that inner call is kept."""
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
