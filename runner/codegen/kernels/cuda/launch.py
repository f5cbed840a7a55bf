"""Describes a call of one of the Triton programs, as plain data that a child process can compile."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec

# fmt: off
FUNCTIONS = (
    "add", "sub", "mul", "div", "at_least", "at_most", "leaky_relu", "erf", "tanh", "sigmoid", "gelu", "gelu_tanh",
    "load", "where", "quotient", "remainder", "less", "not_less", "both",
)
"""Steps name their functions by position in this list, since Triton's tuples cannot hold text."""
# fmt: on

LAUNCH_COMMENT = "// tankrun: "
"""The PTX's last line begins with this comment, and then holds its `Launch` as JSON."""


@dataclass(frozen=True)
class Pointer:
    element: str


@dataclass(frozen=True)
class Dynamic:
    """Stands for a size that is passed at run time."""

    formula: str
    is_multiple_of_16: bool


@dataclass(frozen=True)
class Launch:
    """Holds a program's arguments by name, in the order of its parameters. A list is passed as a tuple."""

    program: str
    buffers: dict[str, str | list[str]]
    """Each buffer is given by its element type, under Triton's name for it."""
    sizes: dict[str, int | Dynamic | list[int | Dynamic]]
    constants: dict[str, Any]
    is_aligned: bool
    warps: int = 4
    stages: int = 1

    def arguments(self) -> dict[str, Any]:
        """Returns every argument as a Pointer, a Dynamic, a constant, or a tuple of those."""
        pointers = {name: _as_tuples(value, Pointer) for name, value in self.buffers.items()}
        return pointers | {name: _as_tuples(value) for name, value in (self.sizes | self.constants).items()}

    @property
    def elements(self) -> list[str]:
        return _flat(self.buffers)

    @property
    def formulas(self) -> list[str]:
        return [size.formula for size in _flat(self.sizes) if isinstance(size, Dynamic)]


@dataclass(frozen=True)
class PtxRequest:
    capability: int
    shared_bytes: int
    launches: dict[str, Launch]

    def encode(self) -> bytes:
        """Returns the request as JSON. Unlike msgspec, `json` keeps the infinities that an epilogue may clamp to."""
        return json.dumps(msgspec.to_builtins(self)).encode()


@dataclass(frozen=True)
class Ptx:
    text: str
    shared_bytes: int


def _flat(arguments: dict[str, Any]) -> list[Any]:
    return [item for value in arguments.values() for item in (value if isinstance(value, list) else [value])]


def _as_tuples(value: Any, leaf: Callable[[Any], Any] = lambda item: item) -> Any:
    return tuple(_as_tuples(item, leaf) for item in value) if isinstance(value, list) else leaf(value)
