"""Profiles a call that runs several of a program's functions, as the stages of a model with host code are."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from runner.core.interface.arrays import Array
from runner.perf.dispatches import inventory
from runner.perf.dispatches.events import CallEvents
from runner.perf.dispatches.inventory import DispatchKernel
from runner.perf.dispatches.replay import recorder
from runner.runtime.artifact import ENTRY_POINT
from runner.runtime.loaded import LoadedModel


@dataclass(frozen=True)
class FunctionCall:
    name: str
    inputs: Sequence[Array]
    count: int = 1
    """A loop calls the function this many times. Its first call stands for all of them."""


def made_by(model: LoadedModel, inputs: Sequence[Array]) -> list[FunctionCall]:
    """Returns the functions that a call with these inputs runs, in the order of their first calls."""
    if not model.signature.host_code:
        return [FunctionCall(ENTRY_POINT, inputs)]
    calls: dict[str, FunctionCall] = {}

    def note(name: str, arrays: Sequence[Array]) -> list[Array]:
        known = calls.get(name) or FunctionCall(name, arrays, 0)
        calls[name] = replace(known, count=known.count + 1)
        return model.session.call(name, arrays, {})

    model.signature.host_code.run(inputs, note)
    return [*calls.values()]


def kernels_of(model: LoadedModel, calls: Sequence[FunctionCall], timeout_s: float) -> list[DispatchKernel]:
    kernels: dict[str, DispatchKernel] = {}
    for call in calls:
        for own in inventory.take(model.artifact, [x.shape for x in call.inputs], timeout_s, call.name).kernels:
            kernels.setdefault(own.name, replace(own, sites=[])).sites.extend(own.sites * call.count)
    return [*kernels.values()]


@contextlib.contextmanager
def recording(model: LoadedModel, calls: Sequence[FunctionCall]) -> Iterator[Callable[[int, int], list[CallEvents]]]:
    """Gives a function that takes a number of replays and of warm-ups, and returns each replay's events."""
    with contextlib.ExitStack() as stack:
        recorders = [stack.enter_context(recorder(model.artifact, c.inputs, model.settings, c.name)) for c in calls]

        def record(replays: int, warmup: int) -> list[CallEvents]:
            recorded = zip(*(own.record(replays, warmup) for own in recorders), strict=True)
            return [_in_a_row([[events] * c.count for events, c in zip(own, calls, strict=True)]) for own in recorded]

        yield record


def _in_a_row(functions: Sequence[Sequence[CallEvents]]) -> CallEvents:
    """Moves each call's events to begin where those of the call before it end."""
    joined, end = CallEvents(), None
    for events in (events for calls in functions for events in calls if events):
        shift = 0 if end is None else end - events[0].start_ns
        joined += [replace(event, start_ns=event.start_ns + shift) for event in events]
        end = max(event.end_ns for event in events) + shift
    return joined
