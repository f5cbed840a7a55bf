"""Running a child process that may hang or crash."""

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


@dataclass(frozen=True)
class Outcome:
    status: int
    stdout: str
    stderr: str

    @property
    def crash(self) -> str | None:
        """The signal that ended the child, if one did."""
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
    """The command that calls a module's `main`. It has our import path, less any user's runner.py or tank.py."""
    path = [folder for folder in sys.path if not any(Path(folder, name).exists() for name in ("runner.py", "tank.py"))]
    code = f"import sys, json; sys.path[:] = json.loads(sys.argv[1]); import {module}; {module}.main()"
    return [sys.executable, "-P", "-c", code, json.dumps(path)]


def make_room() -> None:
    """Gives what this process has freed back to the system."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def run(
    command: Sequence[str | Path],
    stdin: bytes,
    timeout_s: float,
    folder: Path | None = None,
    variables: Mapping[str, str] | None = None,
) -> Outcome:
    """On a time-out (subprocess.TimeoutExpired) or an interrupt, ends the child and all that it started."""
    with subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        cwd=folder,
        env={**os.environ, **(variables or {})},
        process_group=0,
    ) as child:
        try:
            stdout, stderr = child.communicate(stdin, min(timeout_s, 10**6))
        except BaseException:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            raise
    return Outcome(child.returncode, stdout.decode(errors="replace"), stderr.decode(errors="replace"))
