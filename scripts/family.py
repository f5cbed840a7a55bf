"""Measures the memory of a process together with its children, for the benchmark scripts."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from pathlib import Path

_PF_FORKNOEXEC = 0x40


def peak(pid: int, is_running: Callable[[], bool]) -> int:
    """Returns the most bytes that the process and its children hold at once, from now until it stops running."""
    most = 0
    while is_running():
        most = max(most, _status(pid, "VmHWM"), sum(_status(member, "VmRSS") for member in _members(pid)))
        time.sleep(0.01)
    return most


def _members(pid: int) -> Iterator[int]:
    yield pid
    with contextlib.suppress(OSError):
        for thread in Path(f"/proc/{pid}/task").iterdir():
            for child in filter(_has_called_exec, map(int, (thread / "children").read_text().split())):
                yield from _members(child)


def _has_called_exec(pid: int) -> bool:
    """Until then, a child of `subprocess` uses its parent's memory, which would be counted twice."""
    flags = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[6]
    return not int(flags) & _PF_FORKNOEXEC


def _status(pid: int, field: str) -> int:
    with contextlib.suppress(OSError, IndexError):
        return int(Path(f"/proc/{pid}/status").read_text().split(f"{field}:")[1].split()[0]) * 1024
    return 0
