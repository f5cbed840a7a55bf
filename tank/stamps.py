"""Remembers a file's hash for as long as the file's size, times and inode show that it has not changed."""

from __future__ import annotations

import contextlib
import hashlib
import os
import time
from pathlib import Path

import msgspec

from tank.files import hash_file, write_atomically
from tank.manifest import Blob

# File times are coarse, so a file younger than this could be written again without its times changing.
SETTLING_NS = 2 * 10**9

_Identity = tuple[int, int, int, int]


class Stamps:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def hash(self, path: Path) -> Blob:
        """Returns the file's hash, and reads the file only if it has changed since it was last read."""
        path.open("rb").close()  # A stamp may be another user's, and says nothing of whether we can read the file.
        before = _identity(path)
        with contextlib.suppress(OSError, msgspec.MsgspecError):
            identity, blob = msgspec.json.decode(self._stamp(path).read_bytes(), type=tuple[_Identity, Blob])
            if identity == before:
                return blob
        blob = hash_file(path)
        if _identity(path) == before:
            self.remember(path, blob)
        return blob

    def remember(self, path: Path, blob: Blob) -> None:
        """Records a file's hash if it can. In a read-only cache, files are just hashed more often."""
        with contextlib.suppress(OSError):
            if path.stat().st_mtime_ns <= time.time_ns() - SETTLING_NS:
                write_atomically(self._stamp(path), msgspec.json.encode((_identity(path), blob)))

    def forget(self, path: Path) -> None:
        self._stamp(path).unlink(missing_ok=True)

    def _stamp(self, path: Path) -> Path:
        return self._folder / hashlib.sha256(os.fsencode(path.absolute())).hexdigest()


def _identity(path: Path) -> _Identity:
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino
