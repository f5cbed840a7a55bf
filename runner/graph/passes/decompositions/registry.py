"""Our own decompositions. Each takes its op's arguments, and may return NotImplemented to leave the call whole."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

Decomposition = Callable[..., Any]
D = TypeVar("D", bound=Decomposition)

ALWAYS: dict[Any, Decomposition] = {}
"""Applied as the graph is captured, so that the kernels can take what they give."""
FOREIGN: dict[Any, Decomposition] = {}
"""The same, by name, for ops that exist only once another library has been imported."""
LATE: dict[Any, Decomposition] = {}
"""Applied by `graph.passes.corrections`. What they give is not decomposed again."""
COMPLEX: dict[Any, Decomposition] = {}
"""The same, for calls that take or give complex numbers."""
AS_SUMS: dict[Any, Decomposition] = {}
"""Applied by `graph.passes.sums`, after `LATE`, to ops that hide a long sum."""
FALLBACKS: dict[Any, Decomposition] = {}
"""Slower than the op itself, and so used only in a model where IREE has failed on it."""


def replaces(*ops: Any, table: dict[Any, Decomposition] = ALWAYS) -> Callable[[D], D]:
    def register(decomposition: D) -> D:
        table.update(dict.fromkeys(ops, decomposition))
        return decomposition

    return register
