"""What a profiler recorded of a call, whichever profiler it was."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from runner.errors import BuildError

DISPATCH = "dispatch"


@dataclass(frozen=True)
class Event:
    kind: str
    """DISPATCH, or another of the queue's operations: alloca, dealloca, copy, fill or execute."""
    name: str
    start_ns: int
    duration_ns: int
    bytes: int

    @property
    def end_ns(self) -> int:
        return self.start_ns + self.duration_ns


Call = list[Event]
"""In the order that they began."""


def by_call(events: Sequence[Event], count: int) -> list[Call]:
    """The calls have equal inputs, and so each has an equal part of the events of every name."""
    calls: list[Call] = [[] for _ in range(count)]
    for name, group in itertools.groupby(sorted(events, key=lambda e: (e.name, e.start_ns)), lambda e: e.name):
        own = list(group)
        if len(own) % count:
            raise BuildError(f"The profiler recorded `{name}` {len(own)} times in {count} calls, so some are lost.")
        for position, event in enumerate(own):
            calls[position * count // len(own)].append(event)
    return [sorted(call, key=lambda event: event.start_ns) for call in calls]


def dispatches(call: Call) -> list[Event]:
    return [event for event in call if event.kind == DISPATCH]


def exclusive_times(events: Sequence[Event]) -> Iterator[tuple[Event, float]]:
    """Nanoseconds that add up to the time when any was running. Those that overlap share that stretch equally."""
    edges = sorted((time, n) for n, event in enumerate(events) for time in (event.start_ns, event.end_ns))
    times, running = [0.0] * len(events), set[int]()
    for (time, n), (later, _) in itertools.pairwise(edges):
        running ^= {n}
        for other in running:
            times[other] += (later - time) / len(running)
    return zip(events, times, strict=True)


def lanes(stretches: Iterable[tuple[float, float]]) -> Iterator[int]:
    """For each start and end in order, the first lane that is free by then."""
    ends: dict[int, float] = {}
    for start, end in stretches:
        lane = next(lane for lane in itertools.count() if ends.get(lane, start) <= start)
        ends[lane] = end
        yield lane
