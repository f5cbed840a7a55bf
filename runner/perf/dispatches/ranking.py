"""Ranks a program's dispatches by their time in a replay, and compares each with the roofline."""

from __future__ import annotations

import collections
import itertools
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace

from runner.core import spans
from runner.perf.dispatches import costs
from runner.perf.dispatches.events import DISPATCH, CallEvents, Event, dispatches, lanes, milliseconds_by_name
from runner.perf.dispatches.inventory import DispatchKernel, category_of
from runner.perf.dispatches.results import Breakdown, Dispatch, Gain, Peaks, Slice

_TOPS = (1, 3, 5, 10)


def breakdown(
    kernels: Sequence[DispatchKernel], calls: Sequence[CallEvents], call_ms: float, peaks: Peaks
) -> Breakdown:
    runs = [dispatches(call) for call in calls]
    times = [milliseconds_by_name(run) for run in runs]
    # Medians leave out the stalls that fall on one kernel or another in every call. Scaling puts them back.
    medians = {name: statistics.median(own[name] for own in times) for name in times[0]}
    dispatch_ms = statistics.median(sum(own.values()) for own in times)
    scale = dispatch_ms / (sum(medians.values()) or 1)
    between_ms = statistics.median(_length_ms(run) - sum(own.values()) for run, own in zip(runs, times, strict=True))
    outside_ms = max(call_ms - dispatch_ms, between_ms)
    whole_ms = dispatch_ms + outside_ms

    counts, known = collections.Counter(event.name for event in runs[0]), {k.name: k for k in kernels}
    rows, cumulative = list[Dispatch](), 0.0
    for name in sorted(medians, key=lambda name: -medians[name]):
        row = _dispatch(name, known.get(name), counts[name], medians[name] * scale, peaks)
        cumulative += (share := row.total_ms / whole_ms)
        index = list(known).index(name) if name in known else None
        rows.append(replace(row, rank=len(rows) + 1, index=index, share=share, cumulative_share=cumulative))

    saved = list(itertools.accumulate(max(0, row.total_ms - (row.roof_ms or row.total_ms)) for row in rows))
    tops = [top for top in _TOPS if top < len(rows)] + [len(rows)] * bool(rows)
    gains = tuple(Gain(top, whole_ms / (whole_ms - saved[top - 1])) for top in tops)
    typical = dispatches(typical_call(calls))
    timeline = tuple(Slice(e.name, (e.start_ns - typical[0].start_ns) / 1e6, e.duration_ns / 1e6) for e in typical)
    accounted = dispatch_ms / call_ms
    return Breakdown(
        call_ms, dispatch_ms, outside_ms, between_ms, accounted, peaks, tuple(rows), gains, timeline, "replay"
    )


def typical_call(calls: Sequence[CallEvents]) -> CallEvents:
    return sorted(calls, key=lambda call: _length_ms(dispatches(call)))[len(calls) // 2]


def as_spans(call: CallEvents, result: Breakdown, *, with_queue: bool = False) -> Iterator[spans.Span]:
    """Yields a replayed call as spans for a trace. Overlapping dispatches get separate tracks, as spans must nest."""
    rows = {row.name: row for row in result.dispatches}
    events = dispatches(call)
    for event, lane in zip(events, lanes((event.start_ns, event.end_ns) for event in events), strict=True):
        row = rows[event.name]
        details = {"replay": True, "category": row.category, "modules": row.modules, "shapes": row.shapes}
        track = f"replay: dispatches {lane + 1}"
        yield spans.Span(event.name, DISPATCH, event.start_ns, event.duration_ns, track, details)
    for event in (event for event in call if with_queue and event.kind not in (DISPATCH, "execute")):
        category = "allocation" if "alloc" in event.kind else "transfer"
        details = {"replay": True, "bytes": event.bytes}
        yield spans.Span(event.name, category, event.start_ns, event.duration_ns, "replay: queue", details)


def _length_ms(events: Sequence[Event]) -> float:
    return (max(event.end_ns for event in events) - events[0].start_ns) / 1e6 if events else 0.0


def _dispatch(name: str, kernel: DispatchKernel | None, calls: int, total_ms: float, peaks: Peaks) -> Dispatch:
    """Returns a kernel's unranked row. `kernel` is None if IREE created it after the stage that the inventory reads."""
    sites = kernel.sites if kernel else []
    # In a loop or a branch, a site is not called exactly once.
    flops, traffic = (
        None if not sites or (count := costs.total(counts)) is None else count * calls // len(sites)
        for counts in ([site.cost.flops for site in sites], [site.cost.bytes for site in sites])
    )
    compute_ms = None if flops is None else flops / peaks.compute_gflop_per_s / 1e6
    memory_ms = None if traffic is None or not peaks.bandwidth_gb_per_s else traffic / peaks.bandwidth_gb_per_s / 1e6
    is_counted = compute_ms is not None and memory_ms is not None
    shapes = (f"{', '.join(site.inputs)} -> {', '.join(site.outputs)}".strip() for site in sites)
    return Dispatch(
        rank=0,
        index=None,
        name=name,
        author="tankrun" if kernel and kernel.is_ours else "iree",
        category=kernel.category if kernel else category_of(name),
        shapes=tuple(dict.fromkeys(shapes)),
        modules=tuple(dict.fromkeys(site.module for site in sites if site.module)),
        calls=calls,
        total_ms=total_ms,
        mean_ms=total_ms / calls,
        share=0,
        cumulative_share=0,
        flops=flops,
        bytes=traffic,
        compute_share=compute_ms / total_ms if compute_ms is not None and total_ms else None,
        bandwidth_share=memory_ms / total_ms if memory_ms is not None and total_ms else None,
        bound=("compute" if (compute_ms or 0) > (memory_ms or 0) else "memory") if is_counted else None,
        roof_ms=max(compute_ms or 0, memory_ms or 0) if is_counted else None,
    )
