"""The contract between a kind of model and the build."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from tank.store import Store


@dataclass(frozen=True)
class Arguments:
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    fills: Mapping[str, int] = field(default_factory=dict)
    """Keywords that later calls may leave out. See `Signature.fills`."""

    @property
    def is_empty(self) -> bool:
        return not self.args and not self.kwargs


class Source(Protocol):
    @property
    def name(self) -> str:
        """For messages and reports."""

    @property
    def is_live(self) -> bool:
        """Whether the caller holds the model, and so expects results of the model's own classes."""

    def identity(self, store: Store) -> dict[str, Any] | None:
        """All that decides the model, if that can be known for certain without torch or the network."""

    def load(self) -> Callable[..., Any]:
        """The model, ready to be called."""
