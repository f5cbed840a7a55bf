"""Rotates a block of values in registers, as `hadamard.rotated` does."""

from __future__ import annotations

from collections.abc import Sequence

from runner.codegen.kernels.emitter import Kernel
from runner.codegen.kernels.values import Vector
from runner.graph.ops.hadamard import BLOCK, SIGNS


def rotated(k: Kernel, values: Sequence[Vector]) -> list[Vector]:
    """Applies the fast Walsh-Hadamard transform to a block: first between its vectors, and then within each."""
    signs = [sign / BLOCK**0.5 for sign in SIGNS]
    values = [x * k.literal(signs[n * k.lanes :][: k.lanes]) for n, x in enumerate(values)]
    for step in (1 << level for level in range(len(values).bit_length() - 1)):
        values = [values[n - step] - x if n & step else x + values[n + step] for n, x in enumerate(values)]
    for step in (1 << level for level in range(k.lanes.bit_length() - 1)):
        own, partners = (
            k.literal([-1.0 if n & step else 1.0 for n in range(k.lanes)]),
            [n ^ step for n in range(k.lanes)],
        )
        values = [k.fma(x, own, k.shuffle(x, x, partners)) for x in values]
    return values
