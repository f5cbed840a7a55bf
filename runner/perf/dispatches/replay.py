"""Runs a call again under a profiler, which is CUPTI on cuda and IREE's own on other devices."""

from __future__ import annotations

import collections
import contextlib
import json
import os
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from runner.core import process, toolchain
from runner.core.interface.arrays import Array
from runner.errors import BuildError
from runner.perf.dispatches.cupti import CuptiRecorder
from runner.perf.dispatches.events import DISPATCH, CallEvents, Event, by_call
from runner.runtime import cores, devices
from runner.runtime.artifact import ENTRY_POINT, PROGRAM, WEIGHTS, WEIGHTS_SCOPE, Artifact
from runner.runtime.devices import DeviceSettings

_TIMEOUT_S = 3600
_PROFILE = "run.ireeprof"
_ELEMENTS = {"b": "i1", "i": "i{}", "u": "i{}", "f": "f{}", "V": "bf{}", "c": "complex<f32>"}


@dataclass(frozen=True)
class Replay:
    """Runs a call in `iree-benchmark-module`, because IREE's profiler cannot be reached from Python."""

    flags: tuple[str, ...]
    """These give `iree-benchmark-module` the program, its weights and its inputs."""
    settings: DeviceSettings
    folder: Path
    function: str = ENTRY_POINT

    @classmethod
    def of(cls, artifact: Artifact, inputs: Sequence[Array], settings: DeviceSettings, folder: Path) -> Replay:
        return cls.of_files(artifact.path(PROGRAM), artifact.path(WEIGHTS), inputs, settings, folder)

    @classmethod
    def of_files(
        cls, program: Path, weights: Path, inputs: Sequence[Array], settings: DeviceSettings, folder: Path
    ) -> Replay:
        """Prepares a replay in `folder`. The inputs must have passed the signature's checks, since IREE makes none."""
        for name, path in ((PROGRAM, program), (WEIGHTS, weights)):  # IREE tells a file's format by its name.
            (folder / name).symlink_to(path.absolute())
        flags = [f"--module={PROGRAM}", f"--parameters={WEIGHTS_SCOPE}={WEIGHTS}"]
        for position, array in enumerate(inputs):
            array.astype(array.dtype.newbyteorder("=")).tofile(folder / f"{position}.bin")
            kind = "x".join([*map(str, array.shape), _ELEMENTS[array.dtype.kind].format(8 * array.itemsize)])
            flags.append(f"--input={kind}=@{position}.bin" if array.size else f"--input={kind}=")
        return cls(tuple(flags), settings, folder)

    def record(self, calls: int, warmup: int) -> list[CallEvents]:
        self.time(warmup + calls, is_profiled=True)
        exported = self._run("iree-profile", "export", "--format=ireeperf-jsonl", _PROFILE)
        rows = (json.loads(line) for line in exported.splitlines() if '_event"' in line)
        events = [event for event in map(_event_of, rows) if event]
        return by_call(_without_scratch(events, warmup + calls), warmup + calls)[warmup:]

    def time(self, calls: int, *, is_profiled: bool) -> float:
        """Returns the mean milliseconds of a call, as IREE's tool measures them."""
        flags = [
            *self.flags,
            f"--function={self.function}",
            *device_flags(self.settings),
            f"--benchmark_min_time={calls}x",
            "--benchmark_format=json",
            "--time_unit=ms",
        ]
        if is_profiled:
            modes = "host-execution" if self.settings.index is None else "dispatch-events,queue-events"
            modes += ",executable-metadata"
            flags += [f"--device_profiling_mode={modes}", f"--device_profiling_output={_PROFILE}"]
        return float(json.loads(self._run("iree-benchmark-module", *flags))["benchmarks"][0]["real_time"])

    def _run(self, tool: str, *arguments: str) -> str:
        # This gives the weights huge pages, as they have in a Session.
        tunables = ":".join(filter(None, [os.environ.get("GLIBC_TUNABLES"), "glibc.malloc.hugetlb=1"]))
        command = [str(toolchain.runtime_tool(tool)), *arguments]
        try:
            with cores.unbound():
                outcome = process.run(command, b"", _TIMEOUT_S, self.folder, {"GLIBC_TUNABLES": tunables})
        except subprocess.TimeoutExpired:
            raise BuildError(f"The replay under IREE's profiler was still running after {_TIMEOUT_S} s.") from None
        if outcome.status:
            raise BuildError(f"The replay under IREE's profiler failed: {cause_of(outcome)}")
        return outcome.stdout


@contextlib.contextmanager
def recorder(
    artifact: Artifact, inputs: Sequence[Array], settings: DeviceSettings, function: str = ENTRY_POINT
) -> Iterator[CuptiRecorder | Replay]:
    artifact.require_function(function)
    if settings.driver == "cuda":
        yield CuptiRecorder(artifact, inputs, settings, function)
    else:
        with tempfile.TemporaryDirectory() as folder:
            yield replace(Replay.of(artifact, inputs, settings, Path(folder)), function=function)


def device_flags(settings: DeviceSettings) -> list[str]:
    allocators = [f"--device_allocator={name}" for name in settings.allocators]
    return [f"--device={settings.uri}", *allocators, *devices.runtime_flags(settings)]


def cause_of(outcome: process.ProcessResult) -> str:
    """Returns why an IREE tool failed. Among the benchmark library's lines, IREE's status is the one with a `;`."""
    lines = outcome.stderr.strip().splitlines() or [f"exit status {outcome.status}"]
    return next((line for line in lines if ";" in line), outcome.crash or lines[-1])[:400]


def _without_scratch(events: Sequence[Event], calls: int) -> list[Event]:
    """Drops the allocations that only the first call makes, of the scratch memory that a CPU program keeps."""
    sizes = collections.Counter(event.bytes for event in events if event.kind == "alloca")
    return [event for event in events if event.kind != "alloca" or sizes[event.bytes] >= calls]


def _event_of(row: Mapping[str, Any]) -> Event | None:
    """Converts a row of IREE's profile. On a GPU only dispatches have a duration, and the rest a submission time."""
    match row["record_type"]:
        case "host_execution_event":
            name = row["key"] or row["op"]
            return Event(row["op"], name, row["start_host_time_ns"], row["duration_ns"], row["payload_length"])
        case "dispatch_event":
            start = row.get("start_driver_host_cpu_time_ns") or row["start_tick"]
            return Event(DISPATCH, row["key"], start, row.get("duration_ns") or row["duration_ticks"], 0)
        case "queue_event":
            return Event(row["op"], row["op"], row["host_time_ns"], 0, row["payload_length"])
    return None
