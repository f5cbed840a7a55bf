"""Wraps a module or a function that the caller passed as a Python object."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from runner.frontend.source import TorchSource
from tank.store import Store


@dataclass(frozen=True)
class LiveSource(TorchSource):
    model: Callable[..., Any]
    is_live = True

    @property
    def name(self) -> str:
        return getattr(self.model, "__name__", type(self.model).__name__)

    def identity(self, store: Store) -> None:
        """Returns None, because Python code can read anything and so must be exported every time."""

    def load(self) -> Callable[..., Any]:
        return self.model
