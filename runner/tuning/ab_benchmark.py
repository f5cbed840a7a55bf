"""Checks a candidate program's outputs, and then times it against the baseline, which is the untuned program.

It runs as a child process, so a candidate that crashes or hangs does not take the tuner with it.
"""

from __future__ import annotations

import functools
import json
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

from runner.core import process
from runner.core.interface import tensorfile
from runner.core.interface.arrays import Array, aligned
from runner.core.interface.signature import Signature
from runner.errors import DeviceError, RunnerError
from runner.perf.bench.results import Speedup
from runner.runtime.devices import DeviceSettings
from runner.runtime.generation import decoder
from runner.runtime.session import Session
from runner.runtime.verify.compare import compare
from runner.tuning.results import TrialOutcome

BASELINE_PROGRAM, BASELINE_WEIGHTS = "baseline.vmfb", "baseline.safetensors"
CANDIDATE_PROGRAM, CANDIDATE_WEIGHTS = "candidate.vmfb", "candidate.safetensors"
INPUTS, EXPECTED = "inputs.safetensors", "expected.safetensors"

_MIN_PAIRS = 8
_EARLY_STOP_SPEEDUP = 0.93
_ERROR_MARGIN = 2
_PROFILED_CALLS, _DECODED_TOKENS = 9, 16


@dataclass(frozen=True)
class ABSettings:
    signature: Signature
    device: DeviceSettings
    seconds: float
    """Timing goes on for this long, unless the first pairs of calls show that the candidate is clearly slower."""
    flush_bytes: int = 0
    """This many bytes are read before each call, to evict from the caches what the rest of the model would evict."""
    compares: bool = True
    """A candidate at another precision is only timed. Its outputs are checked once it is built for real."""
    profiles: bool = False
    """If this is set, the outcome also has the time of each of the candidate's kernels."""


def main() -> None:
    try:
        with process.passing_on(DeviceError):
            outcome = run(msgspec.convert(json.load(sys.stdin), ABSettings), Path())
        print(f"\n{msgspec.json.encode(outcome).decode()}", end="")
    except RunnerError as error:
        sys.exit(str(error).replace("\n", " "))


def run(settings: ABSettings, folder: Path) -> TrialOutcome:
    """Checks the candidate whose files are in the folder, and times it if its outputs are correct."""
    inputs = [*map(aligned, tensorfile.load(folder / INPUTS).values())]
    baseline = Session(folder / BASELINE_PROGRAM, folder / BASELINE_WEIGHTS, settings.signature, settings.device)
    candidate = Session(folder / CANDIDATE_PROGRAM, folder / CANDIDATE_WEIGHTS, settings.signature, settings.device)
    if settings.compares:
        goldens = tensorfile.load(folder / EXPECTED).values()
        for golden, baseline_output, actual in zip(goldens, baseline.run(inputs), candidate.run(inputs), strict=True):
            if mismatch := _mismatch(actual, baseline_output, golden):
                return TrialOutcome("wrong answer", None, mismatch)
    gain = _speedup(timed_call(baseline, inputs), timed_call(candidate, inputs), settings)
    return TrialOutcome("timed", gain, kernel_ms=_kernel_ms(folder, inputs, settings) if settings.profiles else {})


def _kernel_ms(folder: Path, inputs: Sequence[Array], settings: ABSettings) -> dict[str, float]:
    """Returns the median time that all calls of each kernel take in one call of the candidate."""
    from runner.perf.dispatches import events, replay

    files = folder / CANDIDATE_PROGRAM, folder / CANDIDATE_WEIGHTS
    calls = replay.Replay.of_files(*files, inputs, settings.device, folder).record(_PROFILED_CALLS, warmup=2)
    times = [events.milliseconds_by_name(events.dispatches(call)) for call in calls]
    return {name: statistics.median(own[name] for own in times) for name in times[0]}


def _mismatch(actual: Array, baseline: Array, golden: Array) -> str | None:
    """Says what is wrong with an output. The baseline is verified, so the tolerances widen to cover its own error."""
    check = compare("", baseline, golden)
    if check.relative_error is None or check.worst_error is None or check.rtol is None or check.atol is None:
        return compare("", actual, golden if check.passed else baseline).problem
    bounds = max(check.rtol, _ERROR_MARGIN * check.relative_error), max(check.atol, _ERROR_MARGIN * check.worst_error)
    return compare("", actual, golden, *bounds).problem


def timed_call(session: Session, inputs: Sequence[Array]) -> Callable[[], object]:
    """Returns the call to time. A model that generates decodes the last tokens of its input one at a time."""
    if session.signature.functions:
        return functools.partial(decoder.score, session, inputs, steps=_DECODED_TOKENS)
    if session.settings.driver != "cuda":
        return functools.partial(session.run, inputs)
    import torch  # noqa: F401  Once torch is imported, the inputs and the results stay on the GPU.

    from runner.perf.bench import engines, torch_gpu

    call = functools.partial(session.run, engines.placed(inputs, session.settings))
    return torch_gpu.synchronized(call, torch_gpu.device_of(session.settings))


def _speedup(baseline: Callable[[], object], candidate: Callable[[], object], settings: ABSettings) -> Speedup:
    """Times the two programs alternately on one thread pool, so that changes in machine load affect both alike."""
    flush_buffer = np.ones(settings.flush_bytes // 8)
    times: dict[object, list[list[float]]] = {baseline: [], candidate: []}
    for warm_up in (baseline, candidate) * 2:
        warm_up()
    end, pairs = time.monotonic() + settings.seconds, 0
    while pairs < _MIN_PAIRS or time.monotonic() < end:
        for call in (baseline, candidate) if pairs % 2 else (candidate, baseline):
            flush_buffer[::8].sum()  # This reads one number from each 64-byte cache line.
            start = time.perf_counter()
            call()
            times[call].append([time.perf_counter() - start])
        pairs += 1
        if pairs == _MIN_PAIRS and (Speedup.of(times[candidate], times[baseline]).high or 1) < _EARLY_STOP_SPEEDUP:
            break
    return Speedup.of(times[candidate], times[baseline])
