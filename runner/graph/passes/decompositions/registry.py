"""Registers tankrun's decompositions. Each takes its op's arguments, and may return NotImplemented to keep the call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

Decomposition = Callable[..., Any]
D = TypeVar("D", bound=Decomposition)

ALWAYS: dict[Any, Decomposition] = {}
"""These are applied before fusion, so that tankrun's kernels can take the ops that they produce."""
FOREIGN: dict[Any, Decomposition] = {}
"""These are applied like `ALWAYS`, but are keyed by name: their ops exist only once another library is imported."""
LATE: dict[Any, Decomposition] = {}
"""These are applied after fusion, by `graph.passes.corrections`. Their results are not decomposed again."""
COMPLEX: dict[Any, Decomposition] = {}
"""These take the place of `LATE` for calls that take or return complex numbers."""
AS_SUMS: dict[Any, Decomposition] = {}
"""These are applied after `LATE`, by `graph.passes.sums`, to ops that contain a long sum."""
FALLBACKS: dict[Any, Decomposition] = {}
"""These are slower than the op itself, and so are used only in a model where IREE has failed on the op."""


def replaces(*ops: Any, table: dict[Any, Decomposition] = ALWAYS) -> Callable[[D], D]:
    def register(decomposition: D) -> D:
        table.update(dict.fromkeys(ops, decomposition))
        return decomposition

    return register
