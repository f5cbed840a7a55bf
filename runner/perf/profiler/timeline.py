"""Records the `profile` window, with the spans of its steps and what is needed to replay its calls."""

from __future__ import annotations

import logging
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from runner.builder.diagnosis import folders
from runner.core.spans import Span
from runner.errors import RunnerError, summarize, warn
from runner.perf.bench import memory
from runner.perf.profiler import analysis
from runner.perf.profiler.config import StaticParam
from runner.perf.profiler.window import ProfilerWindow, stack
from runner.runtime.loaded import Call

_log = logging.getLogger("tankrun")

_MARKER = "tankrun's window"


class TimeWindow(ProfilerWindow):
    section = "profile"

    def __init__(self, settings: StaticParam, rank: int) -> None:
        super().__init__(settings.start_step, settings.end_step, settings.save_path, rank)
        self._settings, self._spans = settings, list[Span]()
        self._torch_profiler: Any = None
        self._opened_ns = self._step_began_ns = self._cpu_ns = 0

    def open(self) -> None:
        torch = sys.modules.get("torch")
        if self._settings.with_cpu and torch and not torch.autograd._profiler_enabled():
            self._torch_profiler = torch.autograd.profiler.profile(record_shapes=self._settings.record_shapes)
            self._torch_profiler.__enter__()
            with torch.profiler.record_function(_MARKER):  # The marker ties torch's clock to ours.
                self._opened_ns = time.monotonic_ns()

    def begin_step(self, step: int) -> None:
        super().begin_step(step)
        self._step_began_ns, self._cpu_ns = time.monotonic_ns(), time.process_time_ns()

    def end_step(self, step: int) -> None:
        super().end_step(step)
        if step in self.steps:
            length, track = time.monotonic_ns() - self._step_began_ns, threading.current_thread().name
            details = {"cpu_ms": (time.process_time_ns() - self._cpu_ns) / 1e6} if self._settings.with_cpu else {}
            self._spans.append(Span(f"step {step}", analysis.STEP, self._step_began_ns, length, track, details))

    def record(self, span: Span, call: Call | None) -> None:
        settings, details = self._settings, dict(span.details)
        if settings.with_stack:
            details["stack"] = stack(with_libraries=False)
        if settings.with_memory:
            details["resident_bytes"] = memory.resident()
        if call and settings.with_memory:
            details["output_bytes"] = sum(array.nbytes for array in call.outputs or ())
        if call and settings.record_shapes:
            details["shapes"] = list(call.model.signature.describe(call.inputs))
        self._spans.append(replace(span, details=details))

    def close(self) -> None:
        if self._torch_profiler:
            self._torch_profiler.__exit__(None, None, None)
            self._spans += self._torch_spans()
        super().close()
        self._spans, self._torch_profiler = [], None

    def save(self) -> None:
        if not self.samples:
            warn(f"No compiled model was called in the window of `{self.section}`.")
        recording = analysis.Recording(self.rank, tuple(self.ended), self._settings, self._spans)
        samples = list(self.samples.values())
        with self.writing(), folders.draft(self.folder) as draft:
            problem = None
            if self._settings.analyse_flag:
                try:
                    analysis.analyse(recording, samples, draft)
                except (RunnerError, ImportError) as error:
                    problem = summarize(error)
            if problem or not self._settings.analyse_flag:
                analysis.save_for_later(recording, samples, draft)
            folder = folders.publish(draft, f"rank{self.rank}")
        _log.info("Saved the profile in %s", folder)
        if problem:
            warn(f"The window is saved, but was not analysed: {problem}\nTry again with: tankrun profile {folder}")

    def _torch_spans(self) -> Iterator[Span]:
        events = self._torch_profiler.function_events
        origin = next(event.time_range.start for event in events if event.name == _MARKER)
        for event in (event for event in events if event.name != _MARKER):
            start = self._opened_ns + round((event.time_range.start - origin) * 1e3)
            details = {"shapes": event.input_shapes} if self._settings.record_shapes else {}
            length = round(event.time_range.elapsed_us() * 1e3)
            yield Span(event.name, "torch", start, length, f"torch {event.thread}", details)
