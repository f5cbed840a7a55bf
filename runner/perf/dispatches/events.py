"""Holds what a profiler recorded of a call, in one form for IREE's profiler and for CUPTI."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from runner.errors import BuildError

DISPATCH = "dispatch"


@dataclass(frozen=True)
class Event:
    kind: str
    """This is DISPATCH, or another operation on the device's queue: alloca, dealloca, copy, fill or execute."""
    name: str
    start_ns: int
    duration_ns: int
    bytes: int

    @property
    def end_ns(self) -> int:
        return self.start_ns + self.duration_ns


CallEvents = list[Event]
"""The events of one call are in the order that they began."""


def by_call(events: Sequence[Event], count: int) -> list[CallEvents]:
    """Splits the events of `count` calls. The calls had equal inputs, so each has equally many events of each name."""
    calls: list[CallEvents] = [[] for _ in range(count)]
    for name, group in itertools.groupby(sorted(events, key=lambda e: (e.name, e.start_ns)), lambda e: e.name):
        own = list(group)
        if len(own) % count:
            raise BuildError(f"The profiler recorded `{name}` {len(own)} times in {count} calls, so some are lost.")
        for position, event in enumerate(own):
            calls[position * count // len(own)].append(event)
    return [sorted(call, key=lambda event: event.start_ns) for call in calls]


def dispatches(call: CallEvents) -> list[Event]:
    return [event for event in call if event.kind == DISPATCH]


def milliseconds_by_name(events: Sequence[Event]) -> dict[str, float]:
    """Sums the events' times by name. Events that overlap share that time equally, so none counts twice."""
    edges = sorted((time, n) for n, event in enumerate(events) for time in (event.start_ns, event.end_ns))
    totals, running = {event.name: 0.0 for event in events}, set[int]()
    for (time, n), (later, _) in itertools.pairwise(edges):
        running ^= {n}
        for other in running:
            totals[events[other].name] += (later - time) / len(running)
    return {name: nanoseconds / 1e6 for name, nanoseconds in totals.items()}


def lanes(intervals: Iterable[tuple[float, float]]) -> Iterator[int]:
    """Yields, for each start and end in order, the first lane of a timeline that is free at that start."""
    ends: dict[int, float] = {}
    for start, end in intervals:
        lane = next(lane for lane in itertools.count() if ends.get(lane, start) <= start)
        ends[lane] = end
        yield lane
