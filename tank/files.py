"""Finds and hashes files, and writes them atomically, so that a crash leaves either the old file or the new one."""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from tank import leftovers
from tank.errors import ABSENT
from tank.manifest import Blob


def is_absent(path: Path) -> bool:
    """Returns whether nothing is at the path. A broken link or a path without permission is not absent."""
    try:
        path.lstat()
    except OSError as error:
        return isinstance(error, ABSENT)
    return False


def files_under(folder: Path, on_error: Callable[[OSError], object]) -> Iterator[Path]:
    """Yields the files at every depth. Unlike a glob, it reports a folder that cannot be listed, to `on_error`."""
    for parent, _, names in os.walk(folder, onerror=lambda e: isinstance(e, ABSENT) or on_error(e), followlinks=True):
        yield from (Path(parent, name) for name in names)


def hash_file(path: Path) -> Blob:
    with path.open("rb") as file:
        return Blob(hashlib.file_digest(file, "sha256").hexdigest(), file.tell())


def temporary_name(path: Path) -> Path:
    """Returns a unique name beside `path`, and so on the same file system."""
    return path.with_name(f".{leftovers.unique_name()}.partial")


def publish(finished: Path, destination: Path) -> None:
    """Moves a file into place durably. A process that has the old file open or mapped still sees it intact."""
    _sync(finished)
    destination.parent.mkdir(parents=True, exist_ok=True)
    os.replace(finished, destination)
    if os.name == "posix":
        _sync(destination.parent)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary file to write, which atomically replaces `path` if the body succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = temporary_name(path)
    try:
        yield temporary
        publish(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes) -> None:
    with replacing(path) as temporary:
        temporary.write_bytes(content)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
