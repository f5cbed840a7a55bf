"""A folder, perhaps on a network file system. Any static web server can serve it."""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tank.files import publish, temporary_name
from tank.transports import CHUNK_BYTES, MissingError, Sink, TransportError


@dataclass(frozen=True)
class FolderTransport:
    root: Path

    def read(self, address: str, sink: Sink, timeout_s: float) -> None:
        for chunk in self._chunks(address, sink.size):
            sink.write(chunk)

    def size_of(self, address: str) -> int | None:
        with _explained(), contextlib.suppress(FileNotFoundError):
            return (self.root / address).stat().st_size
        return None

    def write(self, address: str, source: Path | bytes, *, replace: bool) -> None:
        """Replacing costs nothing here: a file that is not meant to be replaced is named by its content."""
        destination = self.root / address
        with _explained():
            destination.parent.mkdir(parents=True, exist_ok=True)
            temporary = temporary_name(destination)
            try:
                if isinstance(source, bytes):
                    temporary.write_bytes(source)
                else:
                    shutil.copyfile(source, temporary)
                publish(temporary, destination)
            finally:
                temporary.unlink(missing_ok=True)

    def list(self, folder: str) -> Iterator[str]:
        with _explained():
            yield from (path.relative_to(self.root).as_posix() for path in (self.root / folder).rglob("*.json"))

    def _chunks(self, address: str, start: int) -> Iterator[bytes]:
        """A generator, so that a failure to write what it reads is not taken for the remote's."""
        with _explained():
            if not self.root.is_dir():
                raise TransportError("there is no such folder")
            if not (self.root / address).is_file():
                raise MissingError(f"it has no {address}")
            with (self.root / address).open("rb") as file:
                file.seek(start)
                yield from iter(lambda: file.read(CHUNK_BYTES), b"")


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TransportError(error.strerror or str(error)) from error
