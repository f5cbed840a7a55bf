"""Compiles a candidate and benchmarks it. A trial is plain data, so that any machine can run it."""

from __future__ import annotations

import json
import os
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import msgspec

from runner.codegen import iree_compile
from runner.core import process
from runner.errors import BuildError, CompileTimeoutError, DeviceBusyError
from runner.runtime import cores
from runner.tuning import ab_benchmark
from runner.tuning.results import TrialOutcome

_THREAD_LIMITS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")  # Dask sets these to 1.


@dataclass(frozen=True)
class Trial:
    mlir: str
    flags: tuple[str, ...]
    tile_overrides: tuple[tuple[str, str], ...]
    files: Mapping[str, Path | bytes]
    """The A/B benchmark reads these files, and also the candidate's program, which `compile` writes."""
    settings: ab_benchmark.ABSettings
    compile_timeout_s: float
    timeout_s: float

    def compile(self, folder: Path) -> TrialOutcome | None:
        """Compiles the candidate into the folder. It returns an outcome only if that fails."""
        program = folder / ab_benchmark.CANDIDATE_PROGRAM
        try:
            iree_compile.compile_program(self.mlir, self.flags, program, self.compile_timeout_s, self.tile_overrides)
        except CompileTimeoutError as error:
            return TrialOutcome("time-out", None, error.headline)
        except BuildError as error:
            return TrialOutcome("compile error", None, error.headline)
        return None

    def run(self, folder: Path) -> TrialOutcome:
        """Benchmarks the compiled candidate in a child process. The caller must keep the machine idle meanwhile."""
        for name, source in self.files.items():
            if isinstance(source, bytes):
                (folder / name).write_bytes(source)
            else:
                (folder / name).symlink_to(source)
        request = json.dumps(msgspec.to_builtins(self.settings)).encode()
        variables = dict.fromkeys(_THREAD_LIMITS, str(self.settings.device.threads))
        try:
            with cores.unbound():
                child = process.run(process.python(ab_benchmark.__name__), request, self.timeout_s, folder, variables)
            child.raise_passed_on()
        except DeviceBusyError:  # The GPU admits only one process, and this one has already loaded the model on it.
            return ab_benchmark.run(self.settings, folder)
        except subprocess.TimeoutExpired:
            return TrialOutcome("time-out", None, f"it was still running after {self.timeout_s:.0f} s")
        if child.status:
            return TrialOutcome("crash", None, child.crash or child.stderr.strip().rpartition("\n")[2][:400])
        return msgspec.json.decode(child.stdout.rpartition("\n")[2], type=TrialOutcome)


class TrialRunner(Protocol):
    @property
    def batch_size(self) -> int:
        """Returns how many trials the runner can work on at once."""

    def run(self, trials: Sequence[Trial]) -> Iterator[tuple[int, TrialOutcome]]:
        """Yields each trial's position and outcome as soon as the trial ends."""


class LocalRunner:
    """Compiles a batch of trials in parallel on this machine, and then times them one after another."""

    @property
    def batch_size(self) -> int:
        return min(len(os.sched_getaffinity(0)), 8)

    def run(self, trials: Sequence[Trial]) -> Iterator[tuple[int, TrialOutcome]]:
        with tempfile.TemporaryDirectory() as root:
            folders = [Path(tempfile.mkdtemp(dir=root)) for _ in trials]
            with ThreadPoolExecutor(self.batch_size) as pool:
                failures = list(pool.map(Trial.compile, trials, folders))
            for position, (trial, folder, failure) in enumerate(zip(trials, folders, failures, strict=True)):
                yield position, failure or trial.run(folder)
