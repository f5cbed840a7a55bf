"""Defines the interface of the transports, which move bytes to and from a remote, and their errors."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

CHUNK_BYTES = 2**20


class TransportError(Exception):
    """A remote failed. The message is a clause for use in a sentence, and never holds a credential."""


class MissingError(TransportError):
    """The remote answered, and has no such file."""


class DeniedError(TransportError):
    """The remote answered 403, which a bucket that may not be listed also does for a file that it lacks."""


class BadEntryError(TransportError):
    """One entry is damaged. The remote's others may be intact."""


class TransientError(TransportError):
    """Trying again may help."""

    def __init__(self, cause: str, wait_s: float = 0) -> None:
        super().__init__(cause)
        self.wait_s = wait_s


class SlowError(TransientError):
    """The remote is silent, or sends too little to wait for."""


class Sink(Protocol):
    @property
    def size(self) -> int:
        """Returns how many bytes of the file the sink already has."""

    def write(self, chunk: bytes, /) -> object:
        """Appends a chunk, and raises if the file grows larger than expected."""

    def restart(self) -> None:
        """Discards what has been written, because the whole file is about to be sent."""


class Transport(Protocol):
    """Moves files to and from one remote. An address is a path under the remote's root, with forward slashes."""

    def read(self, address: str, sink: Sink, timeout_s: float) -> None: ...

    def size_of(self, address: str) -> int | None:
        """Returns a file's size, or None if it does not exist."""

    def write(self, address: str, source: Path | bytes, *, replace: bool) -> None:
        """Writes a file atomically. Without `replace`, a file that already exists counts as written."""

    def list(self, folder: str) -> Iterator[str]:
        """Yields the address of every file under the folder."""

    def clear_leftovers(self) -> None:
        """Removes what killed writes have left."""


def error_for(status: int, retry_after: str | None, remedy: str) -> TransportError:
    """Returns the error for an HTTP status. `remedy` is added if the status asks for credentials."""
    if status in (404, 410):
        return MissingError(f"it answered {status}")
    if status in (408, 429) or status >= 500:
        is_seconds = retry_after is not None and retry_after.isascii() and retry_after.isdigit()
        return TransientError(f"it answered {status}", float(retry_after or 0) if is_seconds else 0)
    hint = f" ({remedy})" if status in (401, 403) else ""
    return (DeniedError if status == 403 else TransportError)(f"it answered {status}{hint}")
