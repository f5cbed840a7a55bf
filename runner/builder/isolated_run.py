"""Runs a new program for the first time in a child process, so that a crash costs only its recipe.

A GPU in the compute mode EXCLUSIVE_PROCESS admits one process at a time. So this process leaves the device alone until
the child has ended. If it holds the device already, the child is turned away and the program runs here instead.
"""

from __future__ import annotations

import contextlib
import errno
import itertools
import json
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from runner.core import process
from runner.core.interface import tensorfile
from runner.core.interface.arrays import Array
from runner.core.interface.dtypes import DTYPES, numpy_dtype
from runner.core.interface.signature import Signature
from runner.core.targets import cuda
from runner.errors import AssumptionError, BuildError, DeviceBusyError, DeviceError, RunnerError, TrialError, UsageError
from runner.runtime import devices, transfers
from runner.runtime.binding import iree
from runner.runtime.devices import DeviceSettings
from runner.runtime.session import Session
from runner.runtime.vm_executor import OnTrace

_TIMEOUT_S = 3600
_OUTPUTS = ".outputs"

NamedInputs = tuple[str, Sequence[Array]]
"""A test case is passed as its name and its inputs."""


@dataclass(frozen=True)
class _Request:
    program: str
    weights: str
    signature: Signature
    settings: DeviceSettings
    files: list[str]
    """Each file holds one test case's inputs. The child replaces it with a file of their outputs."""
    traces: str


def run(
    program: Path,
    weights: Path,
    signature: Signature,
    settings: DeviceSettings,
    cases: Sequence[NamedInputs],
    folder: Path,
    traces: Path | None = None,
) -> list[list[Array]]:
    """Returns the outputs for each test case. Any tensors that the program traces go into `traces` as ORDER_KEY.npy.

    A case after the first has no outputs if its data gives sizes that the program refuses.
    """
    files = [folder / f"case{number}.safetensors" for number in range(len(cases))]
    for file, (_, inputs) in zip(files, cases, strict=True):
        _save(file, inputs)
    request = _Request(str(program), str(weights), signature, settings, list(map(str, files)), str(traces or ""))
    try:
        problem = _launch(request)
    except DeviceBusyError:
        problem = _run_unprotected(request)
    if problem:
        unfinished = (name for file, (name, _) in zip(files, cases, strict=True) if file.exists())
        raise TrialError(problem, next(unfinished, cases[-1][0]))
    return [list(tensorfile.load(file.with_suffix(_OUTPUTS)).values()) for file in files]


def _launch(request: _Request) -> str | None:
    """Runs the program in a child process, and returns what went wrong, if anything did."""
    process.release_freed_memory()
    try:
        outcome = process.run(process.python(__name__), json.dumps(msgspec.to_builtins(request)).encode(), _TIMEOUT_S)
    except subprocess.TimeoutExpired:
        return f"the compiled program was still running after {_TIMEOUT_S} s"
    if outcome.crash:
        return f"the compiled program crashed with {outcome.crash}"
    if outcome.status == errno.ENOSPC:
        raise OSError(errno.ENOSPC, outcome.stderr.strip())
    outcome.raise_passed_on()
    lines = outcome.stderr.strip().splitlines() or [f"the child process exited with status {outcome.status}"]
    return lines[-1] if outcome.status else None


def _run_unprotected(request: _Request) -> str | None:
    """Runs the program in this process, and returns what went wrong, if anything did."""
    settings = request.settings
    devices.get(settings)
    try:
        _run_all(request)
    except (BuildError, UsageError) as error:
        if not cuda.is_usable(settings.index or 0):
            raise DeviceError(
                f"{error}\nIt had to run in this process, which now cannot use {settings.name}.\n"
                "Start again, and compile the model before anything else uses the GPU."
            ) from error
        return str(error).replace("\n", " ")
    return None


def _run_all(request: _Request) -> None:
    on_trace = _trace_saver(Path(request.traces), request.settings) if request.traces else None
    session = Session(Path(request.program), Path(request.weights), request.signature, request.settings, on_trace)
    for number, file in enumerate(map(Path, request.files)):
        try:
            outputs = session.run(list(tensorfile.load(file).values()))
        except AssumptionError:
            if not (number and request.signature.host_code):
                raise
            outputs = []
        _save(file.with_suffix(_OUTPUTS), outputs)
        file.unlink()


def main() -> None:
    with contextlib.suppress(OSError):  # If the program exhausts memory, Linux should end this process and no other.
        Path("/proc/self/oom_score_adj").write_text("1000")
    request = msgspec.convert(json.load(sys.stdin), _Request)
    with process.passing_on(DeviceError, UsageError):  # A bad runtime flag is no fault of the program either.
        devices.get(request.settings)
    try:
        with process.passing_on(DeviceError):
            _run_all(request)
    except RunnerError as error:
        sys.exit(str(error).replace("\n", " "))
    except OSError as error:
        print(error.strerror, file=sys.stderr)
        sys.exit(errno.ENOSPC if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) else 1)


def _trace_saver(folder: Path, settings: DeviceSettings) -> OnTrace:
    """Returns a callback that saves traced tensors.

    IREE's integers have no sign, so they are saved as signed. bfloat16, which .npy lacks, is saved as float32.
    """
    names = {int(getattr(iree.HalElementType, dtype.iree)): name for name, dtype in reversed(DTYPES.items())}
    transfer = transfers.for_device(settings.driver, settings.index or 0, devices.get(settings))
    order = itertools.count()

    def save(key: str, views: Sequence[Any]) -> None:
        for view in views:
            name = names[int(view.element_type)]
            array = transfer.receive(view, numpy_dtype(name))
            np.save(folder / f"{next(order):05}_{key}.npy", array.astype(np.float32) if name == "bfloat16" else array)

    return save


def _save(file: Path, arrays: Sequence[Array]) -> None:
    tensorfile.save(file, {str(position): array for position, array in enumerate(arrays)})
