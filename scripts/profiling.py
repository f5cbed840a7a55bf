"""Checks that a profile accounts for a call's time, and measures what profiling costs.

    .venv/bin/python scripts/profiling.py [MODEL ...]

Exits 1 if the dispatches are over 10% from the call's time, or if profiling slows BERT by 5% or more.
"""

from __future__ import annotations

import argparse
import functools
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from speed import MODELS

import runner
from runner.core import spans
from runner.perf.bench import engines, timer, trace
from runner.perf.bench.results import Speedup
from runner.perf.dispatches.replay import Replay
from runner.perf.profiler.config import MemoryProfile, StaticParam
from runner.perf.profiler.snapshot import MemoryWindow
from runner.perf.profiler.timeline import TimeWindow
from runner.perf.report.text import table
from runner.runtime.model import unwrap

BERT = "bert-base-uncased"
_PAIRS = 30


def costs(folder: Path) -> Iterator[tuple[str, Speedup]]:
    """Yields, for each kind of profiling, a call's time with it divided by the time without."""
    loaded = unwrap(runner.compile(BERT))
    inputs = loaded.artifact.example()
    call = engines.public_call(loaded, inputs)
    details = {"with_stack": True, "with_memory": True, "record_shapes": True}
    listeners: dict[str, spans.Listener] = {
        "--trace-file": trace.Trace(str(folder / "trace.json")),
        "a profile window": TimeWindow(StaticParam(save_path=str(folder), **details), 0).on_span,  # type: ignore[arg-type]
        "a memory window": MemoryWindow(MemoryProfile(save_path=str(folder)), 0).on_span,
    }
    calls = {name: functools.partial(_with_listener, call, listener) for name, listener in listeners.items()}
    assert loaded._session
    bare = functools.partial(loaded._session.run, inputs)
    rounds = timer.time_interleaved({"bare": bare, "off": call, **calls}, timer.TimingPlan(warmup=3, iterations=100))
    yield "nothing on, over the bare runtime", Speedup.of(rounds["bare"], rounds["off"])
    for name in listeners:
        yield name, Speedup.of(rounds["off"], rounds[name])

    replay, times = Replay.of(loaded.artifact, inputs, loaded.settings, folder), {True: [], False: timer.Rounds()}
    for pair in range(_PAIRS):
        for is_profiled in (pair % 2 == 0, pair % 2 == 1):
            times[is_profiled].append([replay.time(5, is_profiled=is_profiled)])
    yield "IREE's profiler, in a replay", Speedup.of(times[False], times[True])


def _with_listener(call: Callable[[], object], listener: spans.Listener) -> None:
    spans.listeners.append(listener)
    call()
    spans.listeners.remove(listener)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=MODELS)
    profiles = [runner.profile(name) for name in parser.parse_args().models]
    rows = [(p.model, f"{p.call_ms:.1f}", f"{p.dispatch_ms:.1f}", f"{p.accounted:.0%}") for p in profiles]
    print(f"{profiles[0].machine.processor}\n{table([('model', 'call ms', 'dispatches ms', 'accounted'), *rows])}\n")
    with tempfile.TemporaryDirectory() as folder:
        measured = dict(costs(Path(folder)))
    print(table([("BERT-base with", "time over without"), *((name, str(cost)) for name, cost in measured.items())]))
    is_off = any(abs(profile.accounted - 1) > 0.1 for profile in profiles)
    return int(is_off or any(cost.ratio >= 1.05 for cost in measured.values()))


if __name__ == "__main__":
    sys.exit(main())
