"""Writing files so that a crash leaves the old one or the new one, and hashing them."""

from __future__ import annotations

import hashlib
import os
import uuid
from pathlib import Path

from tank.manifest import Blob


def hash_file(path: Path) -> Blob:
    with path.open("rb") as file:
        return Blob(hashlib.file_digest(file, "sha256").hexdigest(), file.tell())


def temporary_name(path: Path) -> Path:
    """A private name beside `path`, and so on the same file system."""
    return path.with_name(f".{uuid.uuid4().hex}.partial")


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
