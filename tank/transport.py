"""The contract between a remote and the code that moves its bytes, and the errors of that code."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

CHUNK_BYTES = 2**20


class TransportError(Exception):
    """Its text is a clause that names no credential."""


class MissingError(TransportError):
    """The remote answered, and has no such file."""


class DeniedError(TransportError):
    """The remote answered 403, which a bucket that may not be listed also does for a file that it lacks."""


class BadEntryError(TransportError):
    """One entry is damaged. The remote's others may be whole."""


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
        """How much of the file it has already."""

    def write(self, chunk: bytes, /) -> object:
        """Raises once it has been given too much."""

    def restart(self) -> None:
        """Forgets what it has, because the whole file is coming."""


class Transport(Protocol):
    """An address is a path under the remote's root, with slashes."""

    def read(self, address: str, sink: Sink, timeout_s: float) -> None: ...

    def size_of(self, address: str) -> int | None:
        """None if it is not there."""

    def write(self, address: str, source: Path | bytes, *, replace: bool) -> None:
        """All or nothing. Without `replace`, a file that is there already counts as written."""

    def list(self, folder: str) -> Iterator[str]:
        """The address of every file under the folder."""

    def clear_leftovers(self) -> None:
        """Removes what killed writes have left."""


def error_for(status: int, retry_after: str | None, remedy: str) -> TransportError:
    """For an HTTP status. `remedy` is for one that asks for credentials."""
    if status in (404, 410):
        return MissingError(f"it answered {status}")
    if status in (408, 429) or status >= 500:
        is_seconds = retry_after is not None and retry_after.isascii() and retry_after.isdigit()
        return TransientError(f"it answered {status}", float(retry_after or 0) if is_seconds else 0)
    return (DeniedError if status == 403 else TransportError)(
        f"it answered {status}" + (f" ({remedy})" if status in (401, 403) else "")
    )
