"""The packed layout of the weights that matrix products read.

A weight of [columns, depth] is stored as [columns / PANEL][depth][PANEL], with the last panel
padded by zeros, so that a kernel streams through it in order. A panel row of float32 is one cache
line. The width is the same for every instruction set and schedule: neither changes the weights file.
Only tensor cores have another: they read along the depth, so theirs is 1.
"""

from __future__ import annotations

import torch
from torch.nn import functional

PANEL = 16


def panel_count(columns: int) -> int:
    return -(-columns // PANEL)


def pack(weight: torch.Tensor, storage: torch.dtype, width: int = PANEL) -> torch.Tensor:
    """[groups, columns, depth] to [groups, panels, depth, width]."""
    groups, columns, depth = weight.shape
    if columns % width:
        weight = functional.pad(weight, (0, 0, 0, -columns % width))
    panels = weight.reshape(groups, -1, width, depth).transpose(2, 3)
    return panels.new_empty(panels.shape, dtype=storage).copy_(panels)


def unpack(packed: torch.Tensor, columns: int) -> torch.Tensor:
    groups, _, depth, _ = packed.shape
    return packed.transpose(2, 3).reshape(groups, -1, depth)[:, :columns]
