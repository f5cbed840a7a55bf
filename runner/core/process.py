"""Runs child processes that may hang or crash."""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

# Each running process group has a watcher that reads from a pipe. These are the write ends of those pipes.
_watched_pipes: set[IO[bytes]] = set()


@dataclass(frozen=True)
class ProcessResult:
    status: int
    stdout: str
    stderr: str

    @property
    def crash(self) -> str | None:
        """Returns the name of the signal that killed the child, if one did."""
        return signal.Signals(-self.status).name if self.status < 0 else None

    def raise_passed_on(self) -> None:
        """Raises the error that the child left for its parent with `passing_on`, if there is one."""
        if self.status == os.EX_TEMPFAIL:
            raise pickle.loads(bytes.fromhex(self.stdout.split()[-1]))


@contextlib.contextmanager
def passing_on(*kinds: type[Exception]) -> Iterator[None]:
    """Ends this child on an error of these kinds, so that its parent can raise the error as its own."""
    try:
        yield
    except kinds as error:
        print(f"\n{pickle.dumps(error).hex()}")
        sys.exit(os.EX_TEMPFAIL)


def python(module: str) -> list[str]:
    """Returns the command that calls a module's `main`, with our import path minus a user's runner.py or tank.py."""
    path = [folder for folder in sys.path if not any(Path(folder, name).exists() for name in ("runner.py", "tank.py"))]
    code = f"import sys, json; sys.path[:] = json.loads(sys.argv[1]); import {module}; {module}.main()"
    return [sys.executable, "-P", "-c", code, json.dumps(path)]


def release_freed_memory() -> None:
    """Returns the memory that this process has freed to the system."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def run(
    command: Sequence[str | Path],
    stdin: bytes,
    timeout_s: float,
    folder: Path | None = None,
    variables: Mapping[str, str] | None = None,
) -> ProcessResult:
    """Runs a command, and raises subprocess.TimeoutExpired on a time-out.

    The child and all that it started are killed on a time-out, on an interrupt, and when this process dies in any way.
    """
    with (
        _process_group() as group,
        subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            cwd=folder,
            env={**os.environ, **(variables or {})},
            process_group=group,
        ) as child,
    ):
        try:
            stdout, stderr = child.communicate(stdin, min(timeout_s, 10**6))
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(group, signal.SIGKILL)
    return ProcessResult(child.returncode, stdout.decode(errors="replace"), stderr.decode(errors="replace"))


@contextlib.contextmanager
def _process_group() -> Iterator[int]:
    """Starts a process group that cannot outlive this process, and yields its id.

    The group's leader is a shell that kills the group when a pipe from us closes, which happens even on SIGKILL.
    Linux's PR_SET_PDEATHSIG would not reach a grandchild such as the compiler's linker.
    """
    command = ["/bin/sh", "-c", "read line; kill -s KILL 0"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0, process_group=0) as watcher:
        assert watcher.stdin
        _watched_pipes.add(watcher.stdin)
        try:
            yield watcher.pid
        finally:
            _watched_pipes.discard(watcher.stdin)


def _close_watched_pipes() -> None:
    """Closes the pipes in a fork, such as a DataLoader's worker, which would keep them open after we die."""
    while _watched_pipes:
        _watched_pipes.pop().close()


os.register_at_fork(after_in_child=_close_watched_pipes)
