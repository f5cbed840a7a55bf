"""Chooses the profiler that times a device's dispatches."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from runner.core.interface.arrays import Array
from runner.perf.dispatches import cupti, replay
from runner.runtime.artifact import Artifact
from runner.runtime.devices import DeviceSettings

Recorder = cupti.CuptiRecorder | replay.Replay


@contextlib.contextmanager
def recorder(artifact: Artifact, inputs: Sequence[Array], settings: DeviceSettings) -> Iterator[Recorder]:
    if settings.driver == "cuda":
        yield cupti.CuptiRecorder(artifact, inputs, settings)
    else:
        with tempfile.TemporaryDirectory() as folder:
            yield replay.Replay.of(artifact, inputs, settings, Path(folder))
