"""Defines the key that a kernel is generated for, and the executable that results."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch.fx import Node

from runner.core.interface.dtypes import name_of
from runner.core.schedules import KernelConfig
from runner.core.targets.target import Target
from runner.graph.nodes import arguments, aten, operand, shape, value
from runner.graph.ops.fused import FusedOp
from runner.graph.sizes import Size
from runner.graph.views import VIEW_OPS, view_sources

# A GPU's widest load, of 16 bytes, holds this many elements of a 16-bit type.
_ALIGNMENT = 8
_JOINS = (aten.cat.default, aten.constant_pad_nd.default, aten.slice_scatter.default, aten.select_scatter.default)


@dataclass(frozen=True)
class KernelKey:
    """Holds everything that a kernel depends on. Nodes with equal keys share one kernel."""

    op: FusedOp
    dtypes: tuple[torch.dtype, ...]
    """These are the operands' dtypes, followed by the result's."""
    gemm_dtype: str
    """A GEMM rounds its operands to this type. See `Recipe.gemm_dtype`."""
    is_aligned: bool
    """This is true if every buffer is sure to start at a multiple of 16 bytes. It is always false on the CPU."""
    config: KernelConfig = ()

    @property
    def text(self) -> str:
        """Returns the text that names the tuning site. Keys that differ only in their epilogues are tuned as one."""
        fields = ", ".join(f"{name}={field!r}" for name, field in vars(self.op).items() if name != "epilogue")
        types = " to ".join(name_of(dtype) for dtype in (self.dtypes[0], self.dtypes[-1]))
        return f"{self.op.__name__}({fields}), {types}, {self.gemm_dtype} products{', aligned' * self.is_aligned}"

    @classmethod
    def of(cls, node: Node, target: Target, gemm_dtype: str) -> KernelKey:
        assert isinstance(node.target, FusedOp)
        operands = [source for source in node.args if isinstance(source, Node)]
        is_aligned = target.backend != "cpu" and all(map(_starts_aligned, operands)) and _lands_aligned(node)
        return cls(node.target, tuple(value(item).dtype for item in (*operands, node)), gemm_dtype, is_aligned)


@dataclass(frozen=True)
class Executable:
    name: str
    text: str
    dimensions: tuple[str, ...]
    """These dynamic dimensions are passed as the dispatch's workload, from which it computes its grid."""
    constants: tuple[str, ...] | None = None
    """These formulas are passed as 32-bit operands before the buffers. With None, the dimensions are passed there."""


def _starts_aligned(node: Node) -> bool:
    """Returns whether an operand is sure to be aligned. IREE passes a dense slice as a pointer into its source."""
    if node.target not in VIEW_OPS:
        return True
    if node.target in (aten.slice.Tensor, aten.select.int):
        views = [view for source, view in view_sources(node) if source is operand(node)]
        if not views or views[0].offset % _ALIGNMENT != 0:
            return False
    return _starts_aligned(operand(node))


def _lands_aligned(node: Node) -> bool:
    """Returns whether a result is aligned. IREE writes it straight into any tensor that it is concatenated into."""
    for user in node.users:
        if user.target in _JOINS and any(size % _ALIGNMENT != 0 for size in _last_sizes(user)):
            return False
        if (user.target in _JOINS or user.target is aten.reshape.default) and not _lands_aligned(user):
            return False
    return True


def _last_sizes(join: Node) -> list[Size]:
    """Returns sizes such that every offset in a concatenation, pad or scatter is a sum of their multiples."""
    named, sizes = arguments(join), [(shape(item) or (1,))[-1] for item in (join, *join.all_input_nodes)]
    is_along_last = named.get("dim") in (-1, len(shape(join)) - 1)
    return [*sizes, *named.get("pad", ())[:1], (named.get("start") or 0) if is_along_last else 0]
