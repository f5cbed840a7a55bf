"""Finding and hashing files, and writing them so that a crash leaves the old one or the new one."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from tank import leftovers
from tank.errors import ABSENT
from tank.manifest import Blob


def is_absent(path: Path) -> bool:
    """Unlike `not path.exists()`, it is False for a broken link and for a path that may not be looked at."""
    try:
        path.lstat()
    except OSError as error:
        return isinstance(error, ABSENT)
    return False


def files_under(folder: Path, on_error: Callable[[OSError], object]) -> Iterator[Path]:
    """Yields the files at every depth. A glob would pass over a folder that cannot be listed, and this reports it."""
    for parent, _, names in os.walk(folder, onerror=lambda e: isinstance(e, ABSENT) or on_error(e), followlinks=True):
        yield from (Path(parent, name) for name in names)


def hash_file(path: Path) -> Blob:
    with path.open("rb") as file:
        return Blob(hashlib.file_digest(file, "sha256").hexdigest(), file.tell())


def temporary_name(path: Path) -> Path:
    """A private name beside `path`, and so on the same file system."""
    return path.with_name(f".{leftovers.unique_name()}.partial")


def publish(finished: Path, destination: Path) -> None:
    """Moves a file into place, durably. Whoever has the old file open or mapped keeps it whole."""
    _sync(finished)
    destination.parent.mkdir(parents=True, exist_ok=True)
    os.replace(finished, destination)
    if os.name == "posix":
        _sync(destination.parent)


def write_atomically(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = temporary_name(path)
    try:
        temporary.write_bytes(content)
        publish(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
