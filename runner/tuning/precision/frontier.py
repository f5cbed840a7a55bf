"""Lists the plans that are worth trying, from the fastest to the most accurate.

Choosing a precision for each group is a multiple-choice knapsack problem. Its usual greedy solution starts from the
fastest plan, and keeps taking the step that removes the most error for the time that it adds.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from runner.graph.quantization.scheme import DataType
from runner.tuning.precision.layers import Plan


@dataclass(frozen=True)
class Option:
    """Describes one precision of one group."""

    time: float
    """The group takes this fraction of the time of the whole model in float32."""
    loss: float


Choices = Sequence[Mapping[DataType, Option]]


@dataclass(frozen=True)
class Point:
    plan: Plan
    time: float
    loss: float

    @classmethod
    def of(cls, plan: Plan, choices: Choices) -> Point:
        chosen = [options[own] for options, own in zip(choices, plan, strict=True)]
        return cls(plan, sum(own.time for own in chosen), sum(own.loss for own in chosen))


def frontier(choices: Choices) -> list[Point]:
    plan = [min(options, key=lambda own: (options[own].time, options[own].loss)) for options in choices]
    steps = [(worth, n, own) for n, options in enumerate(choices) for worth, own in _steps(options, plan[n])]
    points = [Point.of(tuple(plan), choices)]
    for _, position, data_type in sorted(steps, key=lambda step: -step[0]):
        plan[position] = data_type
        points.append(Point.of(tuple(plan), choices))
    return points


def _steps(options: Mapping[DataType, Option], current: DataType) -> Iterator[tuple[float, DataType]]:
    """Walks along the lower convex hull of a group's options, and yields each with the loss that it saves per time."""
    while True:
        now = options[current]
        better = {kind: own for kind, own in options.items() if own.loss < now.loss}
        if not (
            worths := {kind: (now.loss - own.loss) / max(own.time - now.time, 1e-12) for kind, own in better.items()}
        ):
            return
        current = max(worths, key=worths.__getitem__)
        yield worths[current], current
