"""Traces a location in a program's MLIR back to an op of the model."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from runner.core.interface import mlir_attributes
from runner.runtime.artifact import MLIR
from runner.runtime.verify.results import OpOrigin


@dataclass(frozen=True)
class TraceableMlir:
    """Holds a program's MLIR, and a function that tells which op of the model a location in it comes from."""

    mlir: str
    origin_at: Callable[[str], OpOrigin | None]

    @classmethod
    def of_text(cls, mlir: str) -> TraceableMlir:
        """Works without the graph. An op is then known only by its module and by its line in the MLIR."""
        return cls(mlir, functools.partial(_origin_in, mlir.splitlines()))


def _origin_in(lines: Sequence[str], location: str) -> OpOrigin | None:
    if not (found := re.search(r'"<stdin>":(\d+)', location)):
        return None
    code, module = mlir_attributes.split(lines[int(found[1]) - 1].strip())
    op = re.search(r'= "?(?:flow\.dispatch @)?([\w.]+)', code)
    return OpOrigin(op[1], module, MLIR, int(found[1]), code[:200]) if op else None
