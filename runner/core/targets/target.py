"""What every target is."""

from __future__ import annotations

from abc import ABC, abstractmethod


class Target(ABC):
    """What a program is compiled for. Many devices share one."""

    @property
    @abstractmethod
    def backend(self) -> str:
        """cpu, cuda or vulkan."""

    @property
    @abstractmethod
    def name(self) -> str:
        """As --target spells it."""

    @property
    @abstractmethod
    def rank(self) -> int:
        """Of two targets that a device can run, the higher is the faster."""

    @property
    @abstractmethod
    def compiler_flags(self) -> tuple[str, ...]: ...

    @abstractmethod
    def why_not_here(self, index: int | None = None) -> str | None:
        """What stops this machine's device of that index, or its default one, from running the target's code."""
