"""A program that is MLIR already. It goes to IREE as it is, and has none of our kernels."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from runner.core.interface.arrays import Array, Run
from runner.core.interface.signature import Signature


@dataclass(frozen=True)
class MlirProgram:
    text: str
    """A module whose function `main` takes and returns the signature's tensors."""
    signature: Signature
    example: list[Array]
    reference: Run | None = None
    weights: Mapping[str, Array] = field(default_factory=dict)
    """The parameters that it names in the scope `model`."""
    tracing_s: float = 0.0
