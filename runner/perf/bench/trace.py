"""Writes spans as a Chrome trace, which Perfetto and chrome://tracing can open."""

from __future__ import annotations

import atexit
import collections
import contextlib
import gzip
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from runner.core import spans
from runner.core.interface import output_files
from runner.core.spans import Span
from runner.errors import warn

MAX_SPANS = 500_000


class Trace:
    """Keeps the latest spans of every thread."""

    def __init__(self, path: str) -> None:
        self._path, self._process = output_files.checked(path, "--trace-file").absolute(), os.getpid()
        self._spans = collections.deque[Span](maxlen=MAX_SPANS)

    def __call__(self, span: Span, call: Any) -> None:
        self._spans.append(span)

    def write(self) -> None:
        if os.getpid() != self._process:  # A forked child would replace its parent's trace.
            return
        if len(self._spans) == MAX_SPANS:
            warn(f"The trace has only the last {MAX_SPANS:,} spans.")
        content = encode(self._spans.copy())
        content = gzip.compress(content) if self._path.suffix == ".gz" else content
        output_files.write(self._path, content, "--trace-file")


_open: dict[Path, Trace] = {}


@contextlib.contextmanager
def recording(path: str | None, *, until_exit: bool = False) -> Iterator[None]:
    """Records spans, and writes the file however the block ends.

    With `until_exit`, recording continues after the block, and the file is written again when the process exits.
    """
    if path is None:
        yield
        return
    key = Path(path).expanduser().absolute()
    if is_new := key not in _open:
        _open[key] = Trace(path)
        spans.listeners.append(_open[key])
        if until_exit:
            atexit.register(_open[key].write)
    trace = _open[key]
    try:
        yield
    finally:
        if is_new and not until_exit:
            spans.listeners.remove(_open.pop(key))
        trace.write()


def encode(recorded: Iterable[Span], process: str = "tankrun") -> bytes:
    tracks: dict[str, int] = {}
    events = [
        {
            "name": span.name,
            "cat": span.category,
            "ph": "X",
            "ts": span.start_ns / 1e3,
            "dur": span.duration_ns / 1e3,
            "tid": tracks.setdefault(span.track, len(tracks) + 1),
            "args": span.details,
        }
        for span in sorted(recorded, key=lambda span: (span.start_ns, -span.duration_ns))
    ]
    names = [("process_name", 0, process), *(("thread_name", number, track) for track, number in tracks.items())]
    events += [{"name": kind, "ph": "M", "tid": number, "args": {"name": name}} for kind, number, name in names]
    document = {"traceEvents": [{**event, "pid": os.getpid()} for event in events], "displayTimeUnit": "ms"}
    return json.dumps(document).encode()
