"""Reads this process's resident memory in bytes, as Linux counts it. A figure that cannot be read is None."""

from __future__ import annotations

import contextlib
import gc
import re
from pathlib import Path

from runner.core import process


def resident() -> int | None:
    return _status("VmRSS")


def available() -> int | None:
    """Returns how many more bytes this process could allocate, within its cgroup's limit."""
    free = _status("MemAvailable", "/proc/meminfo")
    with contextlib.suppress(OSError, ValueError):
        return min(int(Path("/sys/fs/cgroup/memory.max").read_text()), free or 2**63)
    return free


def resident_after_gc() -> int | None:
    """Returns the resident bytes, after collecting garbage and giving free memory back to the system."""
    gc.collect()
    process.release_freed_memory()
    return resident()


class Peak:
    """Tracks peak memory from its creation. Linux keeps one peak for a process, so only the latest Peak is right."""

    def __init__(self) -> None:
        self._field = "VmRSS"  # Where the peak cannot be reset, the present size is the best that is known.
        with contextlib.suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")
            self._field = "VmHWM"

    def bytes(self) -> int | None:
        return _status(self._field)


def _status(field: str, file: str = "/proc/self/status") -> int | None:
    with contextlib.suppress(OSError):
        if match := re.search(rf"^{field}:\s*(\d+) kB", Path(file).read_text(), re.MULTILINE):
            return int(match[1]) * 1024
    return None
