"""Uses a folder as a remote, perhaps on a network file system. Any static web server can serve that folder."""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from tank import leftovers
from tank.errors import ABSENT
from tank.files import files_under, replacing
from tank.transport import CHUNK_BYTES, BadEntryError, MissingError, Sink, TransportError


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
        """Writes a file, and ignores `replace`: a file that must not change is named by its content anyway."""
        with _explained(), replacing(self.root / address) as temporary:
            if isinstance(source, bytes):
                temporary.write_bytes(source)
            else:
                shutil.copyfile(source, temporary)

    def list(self, folder: str) -> Iterator[str]:
        def refuse(error: OSError) -> NoReturn:
            raise TransportError(f"{error.filename} cannot be listed ({error.strerror})") from error

        return (path.relative_to(self.root).as_posix() for path in files_under(self.root / folder, refuse))

    def clear_leftovers(self) -> None:
        leftovers.clear(self.root)
        leftovers.clear_under(*(self.root / name for name in ("blobs", "entries", "records")))

    def _chunks(self, address: str, start: int) -> Iterator[bytes]:
        """Yields a file's chunks. As a generator, it never blames the remote for the caller's failure to write them."""
        with _explained():
            if not self.root.is_dir():
                raise TransportError("there is no such folder")
        try:
            with (self.root / address).open("rb") as file:
                file.seek(start)
                yield from iter(lambda: file.read(CHUNK_BYTES), b"")
        except ABSENT:
            raise MissingError(f"it has no {address}") from None
        except OSError as error:
            raise BadEntryError(f"its file {address} cannot be read ({error.strerror})") from error


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TransportError(error.strerror or str(error)) from error
