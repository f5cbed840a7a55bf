"""This process's resident memory, as Linux counts it. Each figure is None where it cannot be had."""

from __future__ import annotations

import contextlib
import gc
import re
from pathlib import Path

from runner.core import process


def resident() -> int | None:
    return _status("VmRSS")


def available() -> int | None:
    """What this process could still take, within its cgroup's limit."""
    free = _status("MemAvailable", "/proc/meminfo")
    with contextlib.suppress(OSError, ValueError):
        return min(int(Path("/sys/fs/cgroup/memory.max").read_text()), free or 2**63)
    return free


def settled() -> int | None:
    """The resident bytes, once all that is already free has gone back to the system."""
    gc.collect()
    process.make_room()
    return resident()


class Peak:
    """Counts from when it is made. The kernel keeps one peak for a process, so only the latest of these is right."""

    def __init__(self) -> None:
        self._field = "VmRSS"  # Where the peak cannot be reset, the present size is the best that is known.
        with contextlib.suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")
            self._field = "VmHWM"

    def bytes(self) -> int | None:
        return _status(self._field)


def _status(field: str, file: str = "/proc/self/status") -> int | None:
    with contextlib.suppress(OSError):
        if found := re.search(rf"^{field}:\s*(\d+) kB", Path(file).read_text(), re.MULTILINE):
            return int(found[1]) * 1024
    return None
