"""One candidate's trial, from its MLIR to an outcome. It is plain data, so that any machine can run it."""

from __future__ import annotations

import json
import os
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

import msgspec

from runner.codegen import iree_compile
from runner.core import process
from runner.errors import BuildError, CompileTimeoutError, DeviceBusyError
from runner.perf.bench.results import Speedup
from runner.runtime import cores
from runner.tuning import ab_benchmark

Kind = Literal["timed", "duplicate", "compile error", "crash", "time-out", "wrong answer", "lost"]

_CAP = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")  # Dask sets these to 1.


@dataclass(frozen=True)
class TrialOutcome:
    kind: Kind
    gain: Speedup | None = None
    detail: str | None = None

    @classmethod
    def of(cls, verdict: ab_benchmark.Verdict) -> TrialOutcome:
        return cls("wrong answer" if verdict.wrong else "timed", verdict.gain, verdict.wrong)

    @property
    def is_win(self) -> bool:
        """A tie is the holder's."""
        return bool(self.gain and self.gain.low and self.gain.low > 1)


@dataclass(frozen=True)
class Trial:
    mlir: str
    flags: tuple[str, ...]
    steering: tuple[tuple[str, str], ...]
    files: Mapping[str, Path | bytes]
    """All that a bout reads, but for the candidate's program."""
    rules: ab_benchmark.Rules
    compile_timeout_s: float
    timeout_s: float

    def compile(self, folder: Path) -> TrialOutcome | None:
        """Gives the outcome if that is the end of it."""
        try:
            iree_compile.compile_program(
                self.mlir, self.flags, folder / ab_benchmark.CANDIDATE[0], self.compile_timeout_s, self.steering
            )
        except BuildError as error:
            return TrialOutcome(
                "time-out" if isinstance(error, CompileTimeoutError) else "compile error", None, error.headline
            )
        return None

    def run(self, folder: Path) -> TrialOutcome:
        """Nothing else should, meanwhile."""
        for name, source in self.files.items():
            if isinstance(source, bytes):
                (folder / name).write_bytes(source)
            else:
                (folder / name).symlink_to(source)
        rules, threads = json.dumps(msgspec.to_builtins(self.rules)).encode(), str(self.rules.settings.threads)
        try:
            with cores.unbound():
                ended = process.run(
                    process.python(ab_benchmark.__name__), rules, self.timeout_s, folder, dict.fromkeys(_CAP, threads)
                )
            ended.raise_passed_on()
        except DeviceBusyError:  # The GPU admits one process, and this one has loaded the model on it.
            return TrialOutcome.of(ab_benchmark.judge(self.rules, folder))
        except subprocess.TimeoutExpired:
            return TrialOutcome("time-out", None, f"it was still running after {self.timeout_s:.0f} s")
        if ended.status:
            return TrialOutcome("crash", None, ended.crash or ended.stderr.strip().rpartition("\n")[2][:400])
        return TrialOutcome.of(msgspec.json.decode(ended.stdout.rpartition("\n")[2], type=ab_benchmark.Verdict))


class Executor(Protocol):
    @property
    def width(self) -> int:
        """How many trials it would like at once."""

    def run(self, trials: Sequence[Trial]) -> Iterator[tuple[int, TrialOutcome]]:
        """Each outcome as it comes, with its trial's position."""


class Local:
    """Compiles on all cores, and then times one after another."""

    @property
    def width(self) -> int:
        return min(len(os.sched_getaffinity(0)), 8)

    def run(self, trials: Sequence[Trial]) -> Iterator[tuple[int, TrialOutcome]]:
        with tempfile.TemporaryDirectory() as root:
            folders = [Path(tempfile.mkdtemp(dir=root)) for _ in trials]
            with ThreadPoolExecutor(self.width) as pool:
                failures = list(pool.map(Trial.compile, trials, folders))
            for position, (trial, folder, failure) in enumerate(zip(trials, folders, failures, strict=True)):
                yield position, failure or trial.run(folder)
