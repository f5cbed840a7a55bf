"""Overrides the tile sizes of IREE's own dispatches, by editing the compilation info that it has chosen for them."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import partial

STAGE = "executable-configurations"

_LEVELS = {
    "tile": r"((?:distribution = |workgroup = |tile_sizes = \[)\[)([\d, ]+)",
    "vector": r"((?:vector_common_parallel|thread) = \[)([\d, ]+)",
}
# fmt: off
CHANGES = (
    "tile.first/4", "tile.first/2", "tile.last/2", "vector.first/2", "usual",
    "vector.first*2", "tile.last*2", "tile.first*2", "tile.first*4",
)
"""Each change scales a workgroup's tile or a thread's vector, along the first or last axis that is tiled."""
# fmt: on


def apply(module: str, changes: Sequence[tuple[str, str]]) -> str:
    """Applies (function name, change) pairs to a module that is at STAGE and has its attributes printed inline."""
    wanted, parts = dict(changes), re.split(r"(?=\bfunc\.func @)", module)
    for position, part in enumerate(parts):
        if (name := re.match(r"func\.func @([\w$.]+)", part)) and wanted.get(name[1], "usual") != "usual":
            level, end, operator, factor = re.split(r"\.|(?=[*/])|(?<=[*/])", wanted[name[1]])
            scale = int(factor) if operator == "*" else 1 / int(factor)
            parts[position] = re.sub(_LEVELS[level], partial(_scaled, 0 if end == "first" else -1, scale), part)
    return "".join(parts)


def _scaled(end: int, scale: float, match: re.Match[str]) -> str:
    sizes = [int(size) for size in match[2].split(",")]
    if tiled := [axis for axis, size in enumerate(sizes) if size]:
        sizes[tiled[end]] = max(1, int(sizes[tiled[end]] * scale))
    return match[1] + ", ".join(map(str, sizes))
