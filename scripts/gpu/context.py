"""Gives a job its settings, a way to report results, and a way to have the machine to itself."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import json
import os
import signal
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

RESULTS = "results.jsonl"

_VERDICTS = {True: "ok", False: "FAILED", None: ""}


@dataclass
class Context:
    part: str
    job: str
    folder: str
    lock_file: str
    """The part's jobs share a lock on this file while they build, and take it in turn to be timed."""
    cores: int
    """The job may use this many cores."""
    ready_s: int
    small: bool
    """This is true in a rehearsal with tiny models, whose speed means nothing."""
    _is_alone: bool = False

    @property
    def calls(self) -> int:
        return 6 if self.small else 100

    def report(self, text: str, *, ok: bool | None, **details: object) -> None:
        """Writes a result at once. `ok` is None for a figure that has no target. The details go only to the file."""
        record = {"part": self.part, "job": self.job, "ok": ok, "text": text, **details}
        with Path(self.folder, RESULTS).open("ab", buffering=0) as file:
            file.write(json.dumps(record).encode() + b"\n")
        os.write(1, f"{_VERDICTS[ok]:7}{self.job}: {text}\n".encode())

    def share(self) -> None:
        """Waits until no other job is being timed, and keeps their timings from starting."""
        fcntl.flock(self._lock, fcntl.LOCK_SH)

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """Waits until every other job has ended or is waiting likewise. It may be nested."""
        if self._is_alone:
            yield
            return
        signal.alarm(0)
        fcntl.flock(self._lock, fcntl.LOCK_UN)  # Otherwise two jobs could each wait for the other's shared lock.
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        self._is_alone = True
        try:
            yield
        finally:
            self._is_alone = False
            self.share()

    @functools.cached_property
    def _lock(self) -> int:
        return os.open(self.lock_file, os.O_RDONLY)
