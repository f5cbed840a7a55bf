"""Describes a GPU of this machine, with the target that suits it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from runner.core.targets.target import Target
from runner.errors import UsageError


class NoDeviceError(UsageError):
    """A device or its driver is missing. The message's first line says which, and its second says what to do."""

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
    """This follows the :// in IREE's URI for the device."""
    is_emulated: bool = False
    """An emulated device, such as Mesa's llvmpipe, really runs on the CPU."""

    def __str__(self) -> str:
        return f"{self.name} ({self.target.backend}, {self.target.name})"


def pick(gpus: Sequence[Gpu], index: int | None) -> Gpu:
    """Returns the GPU at that index. With no index, it prefers the first that is not emulated."""
    if index is None:
        return min(gpus, key=lambda gpu: gpu.is_emulated)
    if index >= len(gpus):
        backend = gpus[0].target.backend
        known = ", ".join(f"{backend}:{gpu.index} is {gpu.name}" for gpu in gpus)
        raise NoDeviceError(f"There is no device {backend}:{index}.\nHere {known}.")
    return gpus[index]
