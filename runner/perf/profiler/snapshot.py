"""Records the `memory_profile` window, with the buffers that compiled models allocate and each step's peak memory."""

from __future__ import annotations

import collections
import itertools
import json
import logging
import os
import weakref
from dataclasses import dataclass
from typing import Literal

from runner.core.interface.arrays import is_aligned, is_torch
from runner.core.spans import Span
from runner.errors import BuildError, warn
from runner.perf.bench import memory
from runner.perf.dispatches import replay
from runner.perf.profiler.config import MemoryProfile
from runner.perf.profiler.window import ProfilerWindow, Sample, stack
from runner.runtime import devices
from runner.runtime.artifact import PROGRAM, WEIGHTS
from runner.runtime.loaded import Call
from tank.files import write_atomically
from tank.results import Result

_log = logging.getLogger("tankrun")


@dataclass(frozen=True)
class Allocation:
    action: Literal["alloc", "free"]
    buffer: int
    """A buffer's "alloc" and "free" entries have the same number here."""
    kind: Literal["input copy", "output"]
    name: str
    bytes: int
    step: int
    frames: tuple[str, ...] = ()


@dataclass(frozen=True)
class StepMemory:
    step: int
    peak_bytes: int | None
    resident_bytes: int | None


@dataclass(frozen=True)
class ModelMemory:
    model: str
    inputs: tuple[str, ...]
    weights_bytes: int
    program_bytes: int
    allocator: dict[str, int] | None
    """These are IREE's statistics for the model's device. They are None on a CPU, whose allocations bypass them."""
    replayed_allocations_bytes: tuple[int, ...] | None
    """IREE allocates these in one call, for its results and for all the values between dispatches."""


@dataclass(frozen=True)
class Snapshot(Result):
    rank: int
    steps: tuple[StepMemory, ...]
    models: tuple[ModelMemory, ...]
    entries: tuple[Allocation, ...]
    dropped_entries: int


class MemoryWindow(ProfilerWindow):
    section = "memory_profile"

    def __init__(self, settings: MemoryProfile, rank: int) -> None:
        super().__init__(settings.start_step, settings.end_step, settings.save_path, rank)
        self._settings, self._steps = settings, list[StepMemory]()
        self._entries = collections.deque[Allocation](maxlen=settings.max_entries)
        self._count, self._buffers = 0, itertools.count()
        self._peak: memory.Peak | None = None
        self._finalizers: list[weakref.finalize[..., object]] = []

    def begin_step(self, step: int) -> None:
        super().begin_step(step)
        self._peak = memory.Peak() if step in self.steps or self._settings.mem_info else None

    def end_step(self, step: int) -> None:
        super().end_step(step)
        peak = self._peak.bytes() if self._peak else None
        if step in self.steps:
            self._steps.append(StepMemory(step, peak, memory.resident()))
        if self._settings.mem_info and peak:
            print(f"rank {self.rank}, step {step}: peak memory {peak / 1e6:,.1f} MB", flush=True)

    def record(self, span: Span, call: Call | None) -> None:
        if not call:
            return
        signature = call.model.artifact.description.signature
        frames = tuple(stack(with_libraries=self._settings.stacks == "all"))

        def allocate(kind: Literal["input copy", "output"], name: str, size: int) -> Allocation:
            self._add(entry := Allocation("alloc", next(self._buffers), kind, name, size, self.step, frames))
            return entry

        for spec, array in zip(signature.inputs, call.inputs, strict=True):
            if not is_torch(array) and (call.model.settings.index is not None or not is_aligned(array)):
                self._free(allocate("input copy", spec.name, array.nbytes))
        for spec, array in zip(signature.outputs, call.outputs or (), strict=True):
            self._finalizers.append(weakref.finalize(array, self._free, allocate("output", spec.name, array.nbytes)))

    def close(self) -> None:
        while self._finalizers:
            self._finalizers.pop().detach()
        super().close()

    def save(self) -> None:
        models, entries = tuple(map(_model, self.samples.values())), tuple(self._entries)
        snapshot = Snapshot(self.rank, tuple(self._steps), models, entries, self._count - len(entries))
        names = (f"rank{self.rank}{f'-{n}' * (n > 1)}.json" for n in itertools.count(1))
        path = next(self.folder / name for name in names if not os.path.lexists(self.folder / name))
        with self.writing():
            write_atomically(path, json.dumps(snapshot.to_json(), indent=2).encode())
        _log.info("Saved the memory snapshot in %s", path)

    def _add(self, entry: Allocation) -> None:
        self._entries.append(entry)
        self._count += 1

    def _free(self, allocated: Allocation) -> None:
        self._add(Allocation("free", allocated.buffer, allocated.kind, allocated.name, allocated.bytes, self.step))


def _model(sample: Sample) -> ModelMemory:
    allocations = None
    try:
        if sample.settings.driver != "cuda":  # On cuda IREE has no profiler, but its allocator keeps statistics.
            with replay.recorder(sample.artifact, sample.inputs, sample.settings) as replayer:
                (call,) = replayer.record(1, warmup=0)
            allocations = tuple(event.bytes for event in call if event.kind == "alloca")
    except BuildError as error:
        warn(f"The snapshot lacks IREE's own buffers for {sample.model}. {error}")
    weights, program = (sample.artifact.entry.manifest.files[name].size for name in (WEIGHTS, PROGRAM))
    statistics = dict(devices.get(sample.settings).allocator.statistics)
    counted = statistics if any(statistics.values()) else None
    return ModelMemory(sample.model, sample.specs, weights, program, counted, allocations)
