"""Holds a program that is already MLIR. It goes to IREE unchanged, and uses none of our kernels."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from runner.core.interface.arrays import Array, Run
from runner.core.interface.signature import Signature


@dataclass(frozen=True)
class MlirProgram:
    text: str
    """The module's function `main` takes and returns the signature's tensors."""
    signature: Signature
    example: list[Array]
    reference: Run | None = None
    weights: Mapping[str, Array] = field(default_factory=dict)
    """The module loads these parameters by name from the scope `model`."""
    tracing_s: float = 0.0
