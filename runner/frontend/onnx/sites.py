"""Gives a node's translation what the run on real tensors found out there, and a way to report sizes from its data."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from runner.frontend.found_sizes import FoundSizes


@dataclass(frozen=True)
class Site:
    """Stands for one place in the model. Every iteration of a loop is the same place."""

    found: FoundSizes = field(default_factory=FoundSizes)
    path: tuple[Hashable, ...] = ()
    _notes: dict[Hashable, Any] = field(default_factory=dict)

    def within(self, *names: Hashable) -> Site:
        return replace(self, path=(*self.path, *names))

    @property
    def note(self) -> Any:
        """Returns what was first noted here, or None."""
        return self._notes.get(self.path)

    def remember(self, note: object) -> None:
        self._notes.setdefault(self.path, note)

    def size(self, example: int) -> Any:
        return self.found.size(self.path, example)

    def number(self, scalar: Tensor, example: int = 0) -> Any:
        return self.found.number(self.path, scalar, example)

    def select(self, op: str, inputs: Sequence[Tensor], shapes: Callable[[Any], Any]) -> list[Tensor]:
        return self.found.select(op, self.path, inputs, shapes)
