"""Packs weights into the layout that the GEMM kernels read.

A weight of [N, K] is stored as [N / width][K][width], with the last panel padded by zeros, so that a kernel streams
through it in order. Tensor cores read along K, and have a width of 1. Otherwise the width is PANEL for every
instruction set and schedule, so neither changes the weights file. A panel's row of float32 is then one cache line.

Where an instruction multiplies pairs of bfloat16 values, each element of that layout is two neighbours along K.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import ClassVar

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Node
from torch.nn import functional

from runner.core.interface.dtypes import name_of
from runner.graph.evaluate import ancestors

PANEL = 16

_UNUSED_IN_TF32 = 1 << 13


@dataclass(frozen=True)
class Packing:
    storage: torch.dtype = torch.float32
    width: int = PANEL
    is_tf32: bool = False
    """If true, weights are rounded to TF32. Tensor cores would truncate them, which shrinks every layer's result."""
    has_bfloat16_dot: bool = field(default=False, compare=False, repr=False)
    depth: ClassVar[int] = 1
    """This many neighbours along K lie together."""

    def for_weight(self, weight: Node) -> Packing:
        """Returns the packing for one layer, which may be in bfloat16 although the others are not."""
        return (InPairs() if self.has_bfloat16_dot else Packing(torch.bfloat16)) if is_for_bfloat16(weight) else self

    def for_runs_of(self, length: int) -> Packing:
        """Returns the packing for a layer whose inputs come in runs of this length, which no pair may straddle."""
        return Packing(self.storage) if length % self.depth else self


@dataclass(frozen=True)
class InPairs(Packing):
    storage: torch.dtype = torch.bfloat16
    depth = 2


def for_bfloat16(weight: torch.Tensor) -> torch.Tensor:
    """Marks the weight of a layer that is built in bfloat16. Packing rounds it, after any batch norm is folded in."""
    return weight


def is_for_bfloat16(weight: Node) -> bool:
    return any(node.target is for_bfloat16 for node in ancestors([weight]))


def fake_bfloat16(x: torch.Tensor) -> torch.Tensor:
    return x.bfloat16().to(x.dtype)


def panel_count(N: int) -> int:
    return -(-N // PANEL)


def pack(weight: torch.Tensor, packing: Packing) -> torch.Tensor:
    """Packs a weight of [groups, N, K] as [groups, panels, K / depth, width * depth]."""
    groups, N, K = weight.shape
    if packing.is_tf32:
        rounded = (weight.view(torch.int32) + _UNUSED_IN_TF32 // 2) & -_UNUSED_IN_TF32
        weight = torch.where(weight.isfinite(), rounded.view(torch.float32), weight)
    if N % packing.width:
        weight = functional.pad(weight, (0, 0, 0, -N % packing.width))
    panels = weight.reshape(groups, -1, packing.width, K // packing.depth, packing.depth).transpose(2, 3)
    return narrowed(panels, packing.storage).flatten(3)


def narrowed(weight: torch.Tensor, storage: torch.dtype) -> torch.Tensor:
    """Returns a dense copy of the weight in the type that it is stored in.

    Raises OverflowError if that makes a finite value infinite.
    """
    stored = weight.new_empty(weight.shape, dtype=storage).copy_(weight)
    may_overflow = storage.is_floating_point and storage != weight.dtype and not isinstance(weight, FakeTensor)
    if may_overflow and stored.isinf().any() and (lost := weight[stored.isinf() & weight.isfinite()]).numel():
        raise OverflowError(
            f"holds {float(lost[0]):.6g}, and {name_of(storage)} ends at {torch.finfo(storage).max:.6g}"
        )
    return stored


def unpack(packed: torch.Tensor, N: int, depth: int = 1) -> torch.Tensor:
    groups, _, steps, _ = packed.shape
    return torch.unflatten(packed, 3, (-1, depth)).transpose(2, 3).reshape(groups, -1, steps * depth)[:, :N]
