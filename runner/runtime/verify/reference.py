"""The ways to compute what a model should give."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from runner.core.interface.arrays import Array, Run
from runner.errors import UsageError


class UnknownAnswerError(UsageError):
    """Raised by an original that is only a stored answer for the example."""


class RandomlyRounded(Protocol):
    def __call__(self, inputs: Sequence[Array], number: int, *, is_approximate: bool = False) -> list[Array]: ...


@dataclass(frozen=True)
class Reference:
    """Each run returns arrays of the model's own dtypes. A model that has no graph has only its `original`."""

    original: Run
    exact: Run | None = None
    """The captured graph in float64."""
    rounded: Run | None = None
    """The captured graph in PyTorch, at the precision that is being built."""
    is_lowered: bool = False
    """Whether that precision is below the model's own."""
    simulated: Run | None = None
    """The captured graph with its layers' operands rounded to 8 bits. `rounded` is then at the model's precision."""
    simulates: str = "int8"
    nearby: Callable[[Sequence[Array], int], tuple[list[Array], list[Array]]] | None = None
    """`exact` and `rounded`, with the operands moved by about so many units in the last place."""
    randomly_rounded: RandomlyRounded | None = None
    """The captured graph, run as `graph.rounding` describes."""
    original_in_float64: Run | None = None
    """The original itself, with all of its floats widened. Its results stay in float64."""
    is_foreign: bool = False
    """Whether `original` runs in another engine than PyTorch."""
    seconds: Callable[[Sequence[Array]], float] | None = None
    """Estimates the time that it takes to verify inputs of these shapes."""
    ops: int = 0
    """The number of ops in the captured graph."""
