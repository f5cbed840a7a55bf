"""Writes and reads the folder of a `profile` window. Its summary is made at once, or later from the saved raw data."""

from __future__ import annotations

import collections
import functools
import json
import re
import shutil
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import msgspec
from filelock import FileLock

from runner.builder import upgrade
from runner.core.interface import tensorfile, textfiles
from runner.core.options.table import Options
from runner.core.spans import Span
from runner.errors import UsageError
from runner.perf.bench import trace
from runner.perf.dispatches.events import DISPATCH
from runner.perf.dispatches.results import Breakdown
from runner.perf.profiler.config import StaticParam
from runner.perf.profiler.window import Sample
from runner.perf.report import text, timings
from runner.perf.report.figures import number
from runner.runtime.artifact import Artifact
from runner.runtime.devices import DeviceSettings
from runner.runtime.loaded import LoadedModel
from tank import bundle
from tank.errors import writing_to
from tank.files import write_atomically
from tank.results import SCHEMA_VERSION, Result

T = TypeVar("T")

STEP = "step"
SUMMARY, TRACE, RAW = "summary.json", "trace.json", "raw"

_RECORDING = f"{RAW}/window.json"
_REPLAYS = range(3, 51)
_REPLAYS_NS = 2e9
_MAX_BYTES = 2**30
_SHOWN = 20


@dataclass(frozen=True)
class Recording(Result):
    rank: int
    steps: tuple[int, ...]
    settings: StaticParam
    spans: list[Span]
    samples: tuple[StoredSample, ...] = ()


@dataclass(frozen=True)
class StoredSample:
    model: str
    bundle: int
    settings: DeviceSettings
    start_ns: int
    durations_ns: list[int]


@dataclass(frozen=True)
class SpanTotal:
    name: str
    category: str
    count: int
    total_ms: float
    bytes: int | None = None


@dataclass(frozen=True)
class ModelCalls:
    """Summarizes the calls of one model with one set of shapes."""

    model: str
    inputs: tuple[str, ...]
    calls: int
    median_ms: float
    breakdown: Breakdown | None = None
    queue: tuple[SpanTotal, ...] = ()
    """These are the transfers and allocations in one replayed call."""


@dataclass(frozen=True)
class WindowSummary(Result):
    rank: int
    steps: tuple[int, ...]
    level: str
    spans: tuple[SpanTotal, ...]
    models: tuple[ModelCalls, ...]


def analyse(recording: Recording, samples: Sequence[Sample], folder: Path, timeout_s: float = 900) -> WindowSummary:
    settings, recorded = recording.settings, list(recording.spans)
    models = [
        ModelCalls(s.model, s.specs, len(s.durations_ns), statistics.median(s.durations_ns) / 1e6) for s in samples
    ]
    if settings.level != "level0":
        # Ranks that share a machine take turns, since each would slow the others' replays.
        with FileLock(folder.parent / ".replay.lock"):
            for position, (calls, replayed) in enumerate(_replayed(models, samples, settings, timeout_s)):
                models[position] = calls
                recorded += replayed
    summary = WindowSummary(recording.rank, recording.steps, settings.level, _totals(recording.spans), tuple(models))
    if not settings.data_simplification:
        write_atomically(folder / TRACE, trace.encode(recorded, f"rank {recording.rank}"))
    write_atomically(folder / "summary.txt", f"{as_text(summary)}\n".encode(errors="backslashreplace"))
    write_atomically(folder / SUMMARY, json.dumps(summary.to_json(), indent=2).encode())
    return summary


def save_for_later(recording: Recording, samples: Sequence[Sample], folder: Path) -> None:
    """Saves what a later analysis needs. That includes a bundle of each model, which the tank may drop meanwhile."""
    bundles, stored = dict[int, int](), []
    for position, sample in enumerate(samples):
        if (key := id(sample.artifact)) not in bundles:
            bundles[key] = len(bundles)
            bundle.write(sample.artifact.entry, folder / RAW / f"model{bundles[key]}")
        tensorfile.save(_inputs_file(folder, position), {str(n): array for n, array in enumerate(sample.inputs)})
        stored.append(StoredSample(sample.model, bundles[key], sample.settings, sample.start_ns, sample.durations_ns))
    write_atomically(folder / _RECORDING, json.dumps(replace(recording, samples=tuple(stored)).to_json()).encode())
    write_atomically(folder / TRACE, trace.encode(recording.spans, f"rank {recording.rank}"))


def windows_in(path: Path) -> list[Path]:
    """Returns the folders of saved windows. `path` is either one such folder or a `save_path`."""
    ranks = sorted(path.glob("rank*"), key=lambda own: [*map(int, re.findall(r"[0-9]+", own.name))])
    return [own for own in (path, *ranks) if (own / SUMMARY).is_file() or (own / _RECORDING).is_file()]


def summary_of(folder: Path, options: Options) -> WindowSummary:
    if (folder / SUMMARY).is_file():
        return _read(folder / SUMMARY, WindowSummary)
    recording = _read(folder / _RECORDING, Recording)
    samples = [_sample(stored, position, folder, options) for position, stored in enumerate(recording.samples)]
    with writing_to(folder, "copy it elsewhere"):
        summary = analyse(recording, samples, folder.absolute(), options.compile_timeout)
        if recording.settings.data_simplification:
            shutil.rmtree(folder / RAW)
            (folder / TRACE).unlink(missing_ok=True)
    return summary


def as_text(summary: WindowSummary) -> str:
    def table(totals: Sequence[SpanTotal]) -> str:
        rows = [(t.category, str(t.count), number(t.total_ms), number(t.bytes, 1e6), t.name) for t in totals[:_SHOWN]]
        return text.table([("kind", "count", "total ms", "MB", "name"), *rows])

    parts = [f"rank {summary.rank}, steps {summary.steps[0]} to {summary.steps[-1]}, {summary.level}"]
    parts.append(table(summary.spans))
    for calls in summary.models:
        timing = f"{calls.calls}, with a median of {number(calls.median_ms)} ms"
        parts.append(text.table([("model", calls.model), ("inputs", ", ".join(calls.inputs)), ("calls", timing)]))
        parts += [timings.breakdown(calls.breakdown)] if calls.breakdown else []
        parts += [table(calls.queue)] if calls.queue else []
    return "\n\n".join(parts)


def _replayed(
    models: Sequence[ModelCalls], samples: Sequence[Sample], settings: StaticParam, timeout_s: float
) -> Iterator[tuple[ModelCalls, list[Span]]]:
    from runner.perf.dispatches import inventory, peaks, ranking
    from runner.perf.dispatches.replay import recorder

    measure_peaks = functools.cache(peaks.measure)
    for calls, sample in zip(list(models), samples, strict=True):
        kernels = inventory.take(sample.artifact, [array.shape for array in sample.inputs], timeout_s).kernels
        limits = measure_peaks(sample.settings, sample.artifact.description.gemm_dtype)
        limits = limits if settings.aic_metrics_type == "PipeUtilization" else replace(limits, bandwidth_gb_per_s=None)
        count = min(max(int(_REPLAYS_NS / max(sample.durations_ns)), _REPLAYS[0]), _REPLAYS[-1])
        with recorder(sample.artifact, sample.inputs, sample.settings) as replayer:
            runs = replayer.record(count, 1)
        result, typical = ranking.breakdown(kernels, runs, calls.median_ms, limits), ranking.typical_call(runs)
        # In the trace, a replay lies under the call that it repeats.
        shift = sample.start_ns - typical[0].start_ns if typical else 0
        replayed = ranking.as_spans(typical, result, with_queue=settings.level == "level2")
        placed = [replace(span, start_ns=span.start_ns + shift) for span in replayed]
        queue = _totals([span for span in placed if span.category != DISPATCH])
        yield replace(calls, breakdown=result, queue=queue), placed


def _totals(recorded: Sequence[Span]) -> tuple[SpanTotal, ...]:
    groups = collections.defaultdict[tuple[str, str], list[Span]](list)
    for span in recorded:
        groups["steps" if span.category == STEP else span.name, span.category].append(span)
    totals = []
    for (name, category), group in groups.items():
        total_ms, size = sum(s.duration_ns for s in group) / 1e6, sum(s.details.get("bytes", 0) for s in group)
        totals.append(SpanTotal(name, category, len(group), total_ms, size or None))
    return tuple(sorted(totals, key=lambda total: -total.total_ms))


def _inputs_file(folder: Path, position: int) -> Path:
    return folder / RAW / f"inputs{position}.safetensors"


def _sample(stored: StoredSample, position: int, folder: Path, options: Options) -> Sample:
    artifact = upgrade.for_installed_iree(Artifact.of(bundle.read(folder / RAW / f"model{stored.bundle}")), options)
    file = _inputs_file(folder, position)
    try:
        inputs = list(tensorfile.load(file).values())
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot read {file}: {error}.\nProfile the program again.") from error
    LoadedModel(artifact, options).run(inputs)  # This checks the processor and the inputs, which a replay does not.
    return Sample(stored.model, artifact, stored.settings, inputs, stored.start_ns, stored.durations_ns)


def _read(path: Path, kind: type[T]) -> T:
    try:
        document = textfiles.parse_json(textfiles.read(path, "profile", _MAX_BYTES))
        if isinstance(document, dict) and document.get("schema_version") != SCHEMA_VERSION:
            raise ValueError(f"its schema is {document.get('schema_version')}, and this tankrun's is {SCHEMA_VERSION}")
        return msgspec.convert(document, kind)
    except ValueError as error:
        raise UsageError(f"{path} is not what a Profiler saves: {error}.") from error
