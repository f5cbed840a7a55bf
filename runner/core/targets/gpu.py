"""A GPU of this machine, and the target that suits it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from runner.core.targets.target import Target
from runner.errors import UsageError


class NoDeviceError(UsageError):
    """Its first line says what is missing, and its second what to do."""

    @property
    def reason(self) -> str:
        line = str(self).partition("\n")[0].removesuffix(".")
        return line[0].lower() + line[1:]


@dataclass(frozen=True)
class Gpu:
    index: int
    name: str
    target: Target
    path: str
    """What follows :// in IREE's name for it."""
    is_emulated: bool = False
    """Whether it is the processor in disguise, as Mesa's llvmpipe is."""

    def __str__(self) -> str:
        return f"{self.name} ({self.target.backend}, {self.target.name})"


def pick(gpus: Sequence[Gpu], index: int | None) -> Gpu:
    """With no index, the first that is real."""
    if index is None:
        return min(gpus, key=lambda gpu: gpu.is_emulated)
    if index >= len(gpus):
        backend = gpus[0].target.backend
        known = ", ".join(f"{backend}:{gpu.index} is {gpu.name}" for gpu in gpus)
        raise NoDeviceError(f"There is no device {backend}:{index}.\nHere {known}.")
    return gpus[index]
