"""Holds what both kinds of window share, which is their steps and a sample of each distinct call."""

from __future__ import annotations

import sysconfig
import threading
import traceback
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from runner.core.interface.arrays import Array, to_numpy
from runner.core.spans import Span
from runner.core.toolchain import PACKAGE_FOLDER
from runner.errors import summarize, warn
from runner.runtime.artifact import Artifact
from runner.runtime.devices import DeviceSettings
from runner.runtime.loaded import Call
from tank.errors import TankError, writing_to

MAX_SAMPLES = 16

_LIBRARIES = (*(sysconfig.get_path(name) for name in ("stdlib", "purelib")), str(PACKAGE_FOLDER), "<frozen")


@dataclass
class Sample:
    """Holds all that is needed to replay the calls of one model with one set of shapes."""

    model: str
    artifact: Artifact
    settings: DeviceSettings
    inputs: list[Array]
    """The inputs are those of the first such call."""
    start_ns: int
    durations_ns: list[int] = field(default_factory=list)

    @property
    def specs(self) -> tuple[str, ...]:
        return self.artifact.description.signature.describe(self.inputs)


class ProfilerWindow(ABC):
    section: str
    """The window has this key in the configuration."""

    def __init__(self, start_step: int, end_step: int, save_path: str, rank: int) -> None:
        self.steps, self.rank, self.step = range(start_step, end_step), rank, 0
        self.ended: list[int] = []
        self.samples: dict[tuple[object, ...], Sample] = {}
        self.folder = Path(save_path).expanduser().absolute()
        self.last_span_step: int | None = None
        self._unsampled, self._lock = 0, threading.Lock()
        with self.writing():
            self.folder.mkdir(parents=True, exist_ok=True)

    def open(self) -> None:  # noqa: B027
        """Prepares the window just before its first step."""

    def begin_step(self, step: int) -> None:
        """Notes that a step begins. It is called for every step, whether in the window or not."""
        self.step = step

    def end_step(self, step: int) -> None:
        if step in self.steps:
            self.ended.append(step)

    def on_span(self, span: Span, payload: Any) -> None:
        call = payload if isinstance(payload, Call) and payload.outputs is not None else None
        with self._lock:
            self.last_span_step = self.step
            if call:
                self._sample(call, span)
            self.record(span, call)

    def close(self) -> None:
        """Saves the window. A failure is only a warning, so that the profiled program goes on."""
        if self._unsampled:
            warn(f"{self._unsampled} calls are not replayed: a window replays its first {MAX_SAMPLES} distinct ones.")
        try:
            if self.ended:
                self.save()
        except (TankError, OSError) as error:
            warn(f"`{self.section}` was not saved. {error if isinstance(error, TankError) else summarize(error)}")
        finally:
            self.samples = {}

    def writing(self) -> Any:
        return writing_to(self.folder, f"give `{self.section}` another save_path")

    @abstractmethod
    def record(self, span: Span, call: Call | None) -> None: ...

    @abstractmethod
    def save(self) -> None: ...

    def _sample(self, call: Call, span: Span) -> None:
        loaded = call.model
        key = (id(loaded.artifact), loaded.settings, *(array.shape for array in call.inputs))
        if key not in self.samples and len(self.samples) < MAX_SAMPLES:
            inputs = [to_numpy(array).copy() for array in call.inputs]
            self.samples[key] = Sample(loaded.name, loaded.artifact, loaded.settings, inputs, span.start_ns)
        if key in self.samples:
            self.samples[key].durations_ns.append(span.duration_ns)
        else:
            self._unsampled += 1


def stack(*, with_libraries: bool) -> list[str]:
    """Returns the calling thread's frames, with the outermost first."""
    frames = [(frame.f_code, line) for frame, line in traceback.walk_stack(None)]
    kept = [(code, line) for code, line in frames if with_libraries or not code.co_filename.startswith(_LIBRARIES)]
    return [f"{code.co_filename}:{line} in {code.co_name}" for code, line in reversed(kept)]
