"""Brings the files of a compiled model into memory."""

from __future__ import annotations

import mmap
import os
from pathlib import Path

import numpy as np

from runner.core.interface.arrays import Array
from runner.errors import BuildError
from runner.runtime import numa


def read(path: Path, numa_node: int | None = None) -> Array:
    """Reads a file into aligned private memory. Nothing that happens to the file afterwards can affect it."""
    with path.open("rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        content, filled = _with_huge_pages(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)), 0
        if numa_node is not None:
            numa.bind(content, numa_node)
        while filled < size:
            if not (count := file.readinto(content[filled:].data)):
                raise BuildError(f"{path} was cut short while it was being read.\nTry again.")
            filled += count
    return content


def mapped(path: Path) -> Array:
    """Maps a file, so that all the processes which do so hold one copy of it.

    The file may be deleted or renamed over, which is all that tankrun does to one. Writing into it would change the
    model, and truncating it would crash this process.
    """
    with path.open("rb") as file:
        return _with_huge_pages(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def _with_huge_pages(memory: mmap.mmap) -> Array:
    if hasattr(mmap, "MADV_HUGEPAGE"):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)
