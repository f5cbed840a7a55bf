"""Downloads blobs from a remote. Each goes into a private file, is hashed as it arrives, and is then renamed."""

from __future__ import annotations

import contextlib
import errno
import hashlib
import os
import shutil
import threading
import uuid
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO

from tank import progress, retries, watchdog
from tank.manifest import Blob
from tank.store import Store
from tank.transport import (
    CHUNK_BYTES,
    BadEntryError,
    DeniedError,
    MissingError,
    TransientError,
    Transport,
    TransportError,
)
from tank.watchdog import STALL_S

_PARALLEL_TRANSFERS = 4
# Start writing to disk at intervals of this many bytes, so that the final fsync has little left to do.
_FLUSH_BYTES = 32 * 2**20


def download(store: Store, transport: Transport, files: Mapping[str, Blob], *, force: bool = False) -> list[Blob]:
    """Fetches the files that the store lacks, and returns their blobs. Raises TransportError for a remote's fault."""
    wanted = {blob: name for name, blob in files.items() if force or not store.has(blob)}
    if not wanted:
        return []
    with store.writing():
        (folder := store.root / "partial").mkdir(parents=True, exist_ok=True)
        if (needed := sum(blob.size for blob in wanted)) > (free := shutil.disk_usage(folder).free):
            raise OSError(errno.ENOSPC, f"the download needs {needed:,} bytes, and {free:,} are free")
    cancelled = threading.Event()

    def fetch(blob: Blob, bar: progress.Bar) -> bool:
        with store.writing(), store.lock(blob.sha256):
            if not force and store.has(blob):
                return False
            _Download(store, blob, wanted[blob], bar, cancelled).run(transport)
            return True

    with progress.bars() as add, ThreadPoolExecutor(_PARALLEL_TRANSFERS) as pool:
        try:
            fetched = list(pool.map(fetch, wanted, [add(name, blob.size) for blob, name in wanted.items()]))
        finally:
            cancelled.set()
    return [blob for blob, is_new in zip(wanted, fetched, strict=True) if is_new]


class _WrongBytesError(TransientError, BadEntryError):
    """The bytes do not match the manifest. Either the connection or the remote's file may be at fault."""


class _Download:
    """Receives one blob into a file that survives a failure or a kill, so that the next download can resume."""

    def __init__(self, store: Store, blob: Blob, name: str, bar: progress.Bar, cancelled: threading.Event) -> None:
        self._store, self._blob, self._name, self._bar, self._cancelled = store, blob, name, bar, cancelled
        self._path = store.root / "partial" / f"{blob.sha256}.{uuid.uuid4().hex}"
        self._file: BinaryIO = self._path.open("xb")
        self._hash, self.size = hashlib.sha256(), 0

    def run(self, transport: Transport) -> None:
        try:
            with self._file:
                self._resume()
                retries.persist(lambda: self._attempt(transport), progress=lambda: self.size)
            self._store.receive(self._path, self._blob)
        except FileNotFoundError:  # Where locks fail, another process may have taken over our file.
            if not self._store.has(self._blob):
                raise TransportError(f"another process took over the download of {self._name}") from None
        except OSError:
            self._path.unlink(missing_ok=True)  # The disk may be full.
            raise
        finally:
            if not self.size:
                self._path.unlink(missing_ok=True)

    def write(self, chunk: bytes) -> None:
        self._end_if_cancelled()
        if self.size + len(chunk) > self._blob.size:
            self.restart()
            raise _WrongBytesError(f"{self._name} is longer than the {self._blob.size} bytes of its manifest")
        self._file.write(chunk)
        self._hash.update(chunk)
        self.size += len(chunk)
        self._bar(self.size)
        if self.size % _FLUSH_BYTES < len(chunk) and hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self._file.fileno(), max(0, self.size - _FLUSH_BYTES), 0, os.POSIX_FADV_DONTNEED)

    def restart(self) -> None:
        self._file.seek(0)
        self._file.truncate()
        self._hash, self.size = hashlib.sha256(), 0

    def _end_if_cancelled(self) -> None:
        if self._cancelled.is_set():
            raise TransportError("the download was cancelled")

    def _attempt(self, transport: Transport) -> None:
        try:
            if self.size < self._blob.size:
                self._end_if_cancelled()
                watchdog.read(transport, self._blob.address, self, STALL_S)
        except MissingError:
            raise BadEntryError(f"it lacks the content of {self._name}") from None
        except DeniedError as error:
            raise BadEntryError(f"the content of {self._name} is missing or private, since {error}") from None
        if self.size < self._blob.size:
            raise _WrongBytesError(f"{self._name} ends after {self.size} of its {self._blob.size} bytes")
        if (found := self._hash.hexdigest()) != self._blob.sha256:
            self.restart()
            raise _WrongBytesError(f"the SHA-256 of {self._name} is {found}, and its manifest says {self._blob.sha256}")

    def _resume(self) -> None:
        """Copies the longest earlier partial file. It is not appended to, since its writer may still be alive."""
        earlier = [path for path in self._path.parent.glob(f"{self._blob.sha256}.*") if path != self._path]
        with (
            contextlib.suppress(ValueError, FileNotFoundError, PermissionError, TransientError),
            max(earlier, key=_size).open("rb") as file,
        ):
            while chunk := file.read(CHUNK_BYTES):
                self.write(chunk)
        for path in earlier:
            path.unlink(missing_ok=True)


def _size(path: Path) -> int:
    return path.stat().st_size
