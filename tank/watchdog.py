"""Gives up on a remote that is silent or too slow.

A socket's time limit starts again with each byte, and covers neither a name lookup nor a hung mount. So the work runs
in a thread of its own, which is abandoned when it makes too little progress.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

from tank.transport import Sink, SlowError, Transport, TransportError

T = TypeVar("T")

STALL_S = 15.0
LEAST_BYTES = 16 * 2**10
"""A transfer has made progress when it has moved this much. It is twice what the GCS client passes on at a time."""


def within(seconds: float, work: Callable[[], T], has_advanced: Callable[[], bool] = lambda: False) -> T:
    """Returns the result of `work`, or raises SlowError if it makes no progress for `seconds`."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:  # noqa: BLE001  It is raised again in the caller's thread.
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    while not wait([outcome], seconds).done:
        if not has_advanced():
            raise SlowError("it did not answer in time")
    return outcome.result()


def read(transport: Transport, address: str, sink: Sink, seconds: float) -> None:
    """Reads a file, of which `LEAST_BYTES` must come every `seconds`. Nothing writes to the sink after this returns."""
    meter = _Meter(sink)
    try:
        # The socket's own time limit only serves to end a thread that has been abandoned.
        within(seconds, lambda: transport.read(address, meter, 2 * seconds), meter.has_advanced)
    except SlowError:
        if meter.recent_bytes:
            raise SlowError(f"it is too slow, and sent only {meter.recent_bytes} bytes in {seconds:.2g} s") from None
        raise
    finally:
        meter.close()


def listing(transport: Transport, folder: str) -> list[str]:
    """Lists a folder, for as long as more names keep coming."""
    files, counts = list[str](), [0]

    def has_advanced() -> bool:
        counts.append(len(files))
        return counts[-1] > counts[-2]

    within(STALL_S, lambda: files.extend(transport.list(folder)), has_advanced)
    return files


class _Meter:
    """Wraps a sink to count the bytes written, and to reject writes from a reader that has been abandoned."""

    def __init__(self, sink: Sink) -> None:
        self._sink, self._lock, self._is_closed = sink, threading.Lock(), False
        self.recent_bytes = 0

    @property
    def size(self) -> int:
        return self._sink.size

    def write(self, chunk: bytes) -> None:
        with self._lock:
            self._open_sink().write(chunk)
            self.recent_bytes += len(chunk)

    def restart(self) -> None:
        with self._lock:
            self._open_sink().restart()

    def has_advanced(self) -> bool:
        """Returns whether enough arrived. It waits out a write, so that a slow disk is not blamed on the remote."""
        with self._lock:
            if self.recent_bytes < LEAST_BYTES:
                return False
            self.recent_bytes = 0
            return True

    def close(self) -> None:
        with self._lock:
            self._is_closed = True

    def _open_sink(self) -> Sink:
        if self._is_closed:
            raise TransportError("the download was given up")
        return self._sink
