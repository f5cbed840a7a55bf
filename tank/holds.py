"""Provides holds: file locks that mark something as in use for garbage collection, and end with their process.

Taking one writes nothing, so it works in a read-only tank. Where the file system has no locks, nothing is held.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import weakref
from pathlib import Path


class Hold:
    """Locks a file until it is released or this object is dropped. The lock is shared unless `alone` is set."""

    def __init__(self, path: Path, *, alone: bool = False, wait: bool = True) -> None:
        """Raises FileNotFoundError if the file is gone, and without `wait`, BlockingIOError if it is held."""
        descriptor = os.open(path, os.O_RDONLY | os.O_CLOEXEC)
        self.release = weakref.finalize(self, os.close, descriptor)
        try:
            fcntl.flock(descriptor, (fcntl.LOCK_EX if alone else fcntl.LOCK_SH) | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            self.release()
            raise
        except OSError:
            pass
        with contextlib.suppress(PermissionError):
            path.stat()  # It may have been collected while we waited.

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self.release()
