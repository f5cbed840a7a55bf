"""Lists the ways to compute the outputs that a model should give."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from runner.core.interface.arrays import Array, Run
from runner.errors import UsageError


class UnknownAnswerError(UsageError):
    """The original is only a stored answer for the example, and was asked about other inputs."""


class RandomlyRounded(Protocol):
    def __call__(self, inputs: Sequence[Array], number: int, *, is_approximate: bool = False) -> list[Array]: ...


@dataclass(frozen=True)
class Reference:
    """Holds the reference runs, which return the model's own dtypes. A model without a graph has only `original`."""

    original: Run
    exact: Run | None = None
    """This runs the captured graph in float64."""
    rounded: Run | None = None
    """This runs the captured graph in PyTorch, at the precision that is being built."""
    is_lowered: bool = False
    """This is true if the precision that is being built is below the model's own."""
    simulated: Run | None = None
    """This runs the graph with its layers' operands quantized to 8 bits. `rounded` then has the model's precision."""
    simulates: str = "int8"
    simulates_roughly: bool = False
    """This is true if some layers are in bfloat16. The kernels around them round values that `simulated` does not."""
    with_rounded_weights: Run | None = None
    """This is like `simulated`, but leaves the activations as they are."""
    simulated_nearby: Callable[[Sequence[Array], int], list[Array]] | None = None
    """This is like `simulated`, with the operands moved by about the given number of ULPs."""
    cases: Callable[[], Mapping[str, Sequence[Array]]] | None = None
    """A model that knows what realistic inputs are gives its own test cases, by name, in place of generated ones."""
    nearby: Callable[[Sequence[Array], int], tuple[list[Array], list[Array]]] | None = None
    """This runs both `exact` and `rounded`, with the operands moved by about the given number of ULPs."""
    randomly_rounded: RandomlyRounded | None = None
    """This runs the captured graph with the random rounding that `graph.rounding` describes."""
    original_in_float64: Run | None = None
    """This runs the original itself with all of its floats widened. Its results alone stay in float64."""
    is_foreign: bool = False
    """This is true if `original` runs in an engine other than PyTorch."""
    cut_points: Sequence[str] = ()
    """The model magnifies rounding errors at these tensors, so it is verified in parts. Every run returns them
    after its outputs, and every run but `original` takes the original's values for them after its inputs."""
    seconds: Callable[[Sequence[Array]], float] | None = None
    """This estimates the time that it takes to verify inputs of these shapes."""
    ops: int = 0
    """The captured graph has this many ops."""
