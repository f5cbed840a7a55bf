"""Runs a part's jobs side by side, each in a process of its own, so that a crash or a hang costs only that job."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import msgspec

from gpu.context import RESULTS, Context

LOG = "log.txt"

_GRACE_S = 10
_TIMED_OUT = 124  # `timeout` exits with this status.


class Job:
    """Names a function of this package as `module.function`. It is called with a `Context` and these arguments."""

    def __init__(self, function: str, *arguments: str | int) -> None:
        self.function, self.arguments = function, arguments
        self.name = " ".join([function.rpartition(".")[2], *map(str, arguments)])


@dataclass(frozen=True)
class Part:
    summary: str
    jobs: Sequence[Job]
    limit_s: float = 450
    ready_share: float = 0
    """If set, a job must be ready to be timed within this share of the limit, since the others' timings wait for it."""


def run(name: str, part: Part, folder: Path, workers: int, *, small: bool) -> bool:
    """Runs a part, and returns whether every job ended in time with no failure."""
    folder.mkdir(parents=True, exist_ok=True)
    (results := folder / RESULTS).touch()
    start, earlier = time.monotonic(), results.stat().st_size
    cores, ready_s = max(1, workers // len(part.jobs)), round(part.ready_share * part.limit_s)
    print(f"== {name}: {part.summary}", flush=True)
    with tempfile.NamedTemporaryFile() as lock, ThreadPoolExecutor(workers) as pool:

        def run_job(job: Job) -> None:
            context = Context(name, job.name, str(folder.absolute()), lock.name, cores, ready_s, small)
            if problem := _run_job(job, context, start + part.limit_s - time.monotonic()):
                context.report(problem, ok=False)

        list(pool.map(run_job, part.jobs))
    own = [json.loads(line) for line in results.read_bytes()[earlier:].splitlines()]
    failures = sum(result["ok"] is False for result in own)
    print(f"== {name}: {len(own)} results, of which {failures} failed, in {time.monotonic() - start:.0f} s", flush=True)
    return not failures


def _run_job(job: Job, context: Context, limit_s: float) -> str | None:
    """Runs a job in a new process, and returns what went wrong with that process, if anything did."""
    if limit_s <= 0:
        return "the part's time ran out before it could start"
    # An interrupt lets the job end its own children, and leaves a traceback of where it was.
    limited = ["timeout", "--foreground", "--signal=INT", f"--kill-after={_GRACE_S}", f"{limit_s:.3f}"]
    request = msgspec.json.encode([context, job.function, job.arguments]).decode()
    command = [*limited, sys.executable, "-X", "faulthandler", "-m", "gpu.worker", request]
    # PyTorch's reference runs share the cores. A benchmark sets the number of threads for itself.
    variables = os.environ | {"OMP_NUM_THREADS": str(max(2, context.cores))}
    with tempfile.TemporaryFile("w+", errors="replace") as errors:
        status = subprocess.run(command, stderr=errors, env=variables, check=False).returncode
        errors.seek(0)
        log = errors.read()
    with Path(context.folder, LOG).open("a") as file:
        file.write(f"== {context.part}: {job.name}\n{log}\n")
    if status == _TIMED_OUT:
        return f"the part's time ran out; {LOG} shows where it was"
    cause = signal.Signals(-status).name if status < 0 else f"status {status}"
    return f"its process ended with {cause}; see {LOG}" if status else None
