"""Holds the steps of an online softmax that the CPU's and Vulkan's attention kernels share."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from runner.codegen.kernels.functions import at_least, at_most, exp
from runner.codegen.kernels.summation import Accumulation
from runner.codegen.kernels.values import Vector
from runner.graph.ops.attention import FILL, Attention

LOWEST = torch.finfo(torch.float32).min
"""The running maximum starts here. It is finite, so that a block of masked keys gives exp(-inf) and not exp(NaN)."""


def with_mask(op: Attention, score: Vector, mask: Vector) -> Vector:
    return (score.kernel.where_less(FILL, mask, score, 0.0) if op.fills else score) + mask


def decayed(op: Attention, total: Vector, decay: Vector) -> Vector:
    """Rescales a sum over earlier keys to a new maximum.

    While a query has met only keys under a finite mask, they have full weight, and huge values among them overflow.
    The first key that it may see makes `decay` zero. The clamp keeps that from turning the infinity into NaN.
    """
    if op.mask:
        high = decay.kernel.where_less(0.0, decay, math.inf, -LOWEST)
        total = at_most(at_least(total, high * -1.0), high)
    return total * decay


def normalized(op: Attention, total: Vector, weight: Vector) -> Vector:
    """Divides by the total weight, which is zero for a query that may see no key."""
    k = weight.kernel
    average = total * k.where_less(0.0, weight, 1.0 / weight, weight)
    return k.where_less(0.0, weight, average, 0.0) if op.is_guarded else average


def accumulation(op: Attention) -> Accumulation:
    """Returns the blocking rule for a loop that carries the maximum score, and then sums that are relative to it."""

    def restart(state: Sequence[Vector]) -> list[Vector]:
        return [state[0], *[state[0].kernel.vector(0.0)] * (len(state) - 1)]

    def merge(earlier: Sequence[Vector], block: Sequence[Vector]) -> list[Vector]:
        decay = exp(earlier[0] - block[0])
        return [block[0], *(decayed(op, a, decay) + b for a, b in zip(earlier[1:], block[1:], strict=True))]

    return Accumulation(restart, merge)
