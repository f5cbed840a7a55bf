"""The child process in which a candidate is checked, and then timed in turns with the program that it would replace."""

from __future__ import annotations

import functools
import json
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
from runner.runtime.session import Session
from runner.runtime.verify.compare import compare

# Each side is a program and its weights.
HOLDER, CANDIDATE = ("holder.vmfb", "holder.safetensors"), ("candidate.vmfb", "candidate.safetensors")
INPUTS, EXPECTED = "inputs.safetensors", "expected.safetensors"

_FEWEST_PAIRS = 8
_CLEAR_LOSS = 0.93
_LEEWAY = 2


@dataclass(frozen=True)
class Rules:
    signature: Signature
    settings: DeviceSettings
    seconds: float
    """Of timing, unless the candidate clearly loses."""
    sweep_bytes: int = 0
    """Read before each call, to push out of the caches what the rest of the model would."""


@dataclass(frozen=True)
class Verdict:
    wrong: str | None = None
    gain: Speedup | None = None


def main() -> None:
    try:
        with process.passing_on(DeviceError):
            verdict = judge(msgspec.convert(json.load(sys.stdin), Rules), Path())
        print(f"\n{msgspec.json.encode(verdict).decode()}", end="")
    except RunnerError as error:
        sys.exit(str(error).replace("\n", " "))


def judge(rules: Rules, folder: Path) -> Verdict:
    """Checks the candidate whose files are in the folder, and times it if it is right."""
    inputs, expected = ([*map(aligned, tensorfile.load(folder / name).values())] for name in (INPUTS, EXPECTED))
    holder, candidate = (
        Session(folder / program, folder / weights, rules.signature, rules.settings)
        for program, weights in (HOLDER, CANDIDATE)
    )
    for golden, own, actual in zip(expected, holder.run(inputs), candidate.run(inputs), strict=True):
        if problem := _problem(actual, own, golden):
            return Verdict(wrong=problem)
    return Verdict(gain=_race(_call(holder, inputs), _call(candidate, inputs), rules))


def _problem(actual: Array, holders: Array, golden: Array) -> str | None:
    """The holder has been verified. Where its rounding exceeds the usual bounds, a candidate's may too."""
    own = compare("", holders, golden)
    if own.relative_error is None or own.worst_error is None or own.rtol is None or own.atol is None:
        return compare("", actual, golden if own.passed else holders).problem
    bounds = max(own.rtol, _LEEWAY * own.relative_error), max(own.atol, _LEEWAY * own.worst_error)
    return compare("", actual, golden, *bounds).problem


def _call(session: Session, inputs: Sequence[Array]) -> Callable[[], object]:
    if session.settings.driver != "cuda":
        return functools.partial(session.run, inputs)
    import torch  # noqa: F401  With it, the inputs and the results stay on the device.

    from runner.perf.bench import engines, torch_gpu

    call = functools.partial(session.run, engines.placed(inputs, session.settings))
    return torch_gpu.to_its_end(call, torch_gpu.device_of(session.settings))


def _race(holder: Callable[[], object], candidate: Callable[[], object], rules: Rules) -> Speedup:
    """Both run on the same workers, so they can alternate call by call, and each pair meets one mood of the machine."""
    ballast, times = np.ones(rules.sweep_bytes // 8), {holder: list[list[float]](), candidate: list[list[float]]()}
    for call in (holder, candidate) * 2:
        call()
    end, pairs = time.monotonic() + rules.seconds, 0
    while pairs < _FEWEST_PAIRS or time.monotonic() < end:
        for call in (holder, candidate)[:: 1 if pairs % 2 else -1]:
            ballast[::8].sum()
            start = time.perf_counter()
            call()
            times[call].append([time.perf_counter() - start])
        pairs += 1
        if pairs == _FEWEST_PAIRS and (Speedup.of(times[candidate], times[holder]).high or 1) < _CLEAR_LOSS:
            break
    return Speedup.of(times[candidate], times[holder])
