"""Rotates blocks of channels by a Hadamard matrix, which changes no dot product and spreads every outlier."""

from __future__ import annotations

import math

import torch
from torch.nn import functional

BLOCK = 64
SIGNS = tuple(1.0 - 2 * (0x9E3779B97F4A7C15 >> n & 1) for n in range(BLOCK))
"""A block is multiplied by these before the Hadamard matrix, which would otherwise gather its mean in one value."""


def rotation(like: torch.Tensor) -> torch.Tensor:
    """Returns the orthogonal matrix that each block is multiplied by."""
    matrix = like.new_ones(1, 1, dtype=like.dtype if like.is_floating_point() else torch.float32)
    while len(matrix) < BLOCK:
        matrix = torch.cat([torch.cat([matrix, matrix], 1), torch.cat([matrix, -matrix], 1)])
    return matrix * matrix.new_tensor(SIGNS)[:, None] / math.sqrt(BLOCK)


def rotated(x: torch.Tensor) -> torch.Tensor:
    """Pads the last axis to whole blocks, and rotates each of them."""
    padded = functional.pad(x, (0, -x.shape[-1] % BLOCK))
    return (padded.reshape(-1, BLOCK) @ rotation(x)).reshape(padded.shape)
