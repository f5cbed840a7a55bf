"""Defines the base class of the CPU, CUDA and Vulkan targets."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import ClassVar


class Target(ABC):
    """A target is the kind of hardware that a program is compiled for. Many devices share one."""

    backend: ClassVar[str]
    """This is "cpu", "cuda" or "vulkan"."""

    @property
    @abstractmethod
    def name(self) -> str:
        """Returns the name as --target spells it."""

    @property
    @abstractmethod
    def rank(self) -> int:
        """Returns a number that is higher for the faster of two targets that one device can run."""

    @property
    @abstractmethod
    def compiler_flags(self) -> tuple[str, ...]: ...

    @abstractmethod
    def why_not_here(self, index: int | None = None) -> str | None:
        """Returns why this machine's device (the default one, with no index) cannot run this target, or None."""
