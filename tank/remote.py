"""Reads and writes a remote tank, which has this layout.

    tank.json                        marks the root, and gives the format
    blobs/ab/abcdef...               as in the local tank
    records/KIND/KEY/DIGEST.json     a manifest and its signature; named by its content, and never changed
    entries/KIND/KEY.json            a key's current records, so that a reader needs no listing
    entries.json                     every key

The last two are made from a listing of the records, and made again until the listing stays the same.
So pushes need no lock: whichever push writes last has seen the records of all the others.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import math
import os
import re
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec

from tank import documents, retries, watchdog
from tank.config import RemoteSettings
from tank.errors import warn
from tank.manifest import Blob, Manifest, ManifestSignature, digest_of_json
from tank.transport import BadEntryError, DeniedError, MissingError, Sink, Transport, TransportError
from tank.transports import transport_for

T = TypeVar("T")

DEADLINE_S = 4.0
"""A small file with all retries, or each part of a large index, may take this long. A dead remote costs this once."""

_MARKER, _EVERY_KEY = "tank.json", "entries.json"
_KEY = r"[a-z]{1,32}/[0-9a-f]{64}"
_RECORD_FILE = re.compile(rf"records/{_KEY}/[0-9a-f]{{64}}\.json")


@dataclass(frozen=True)
class Record:
    manifest: Manifest
    signature: ManifestSignature | None


@dataclass(frozen=True)
class _Records:
    records: tuple[Record, ...]


@dataclass(frozen=True)
class _Keys:
    keys: tuple[Annotated[str, msgspec.Meta(pattern=rf"\A{_KEY}\Z")], ...]


class Remote:
    """Reads and writes one remote tank. Every method raises TransportError for the remote's faults."""

    def __init__(self, settings: RemoteSettings, prefix: str | None) -> None:
        self.settings, self._prefix = settings, f"{prefix}/" if prefix else ""
        self.name = f"{settings.shown}/{prefix}" if prefix else settings.shown

    @functools.cached_property
    def transport(self) -> Transport:
        given = self.settings.url
        base, separator, query = given.partition("?") if "://" in given else (given, "", "")
        url = f"{base.rstrip('/')}/{self._prefix}".rstrip("/") + separator + query
        return transport_for(replace(self.settings, url=url))

    def is_tank(self) -> bool:
        if os.path.isdir(self.settings.url) and not os.path.isdir(self.name):
            return False
        return self._document(_MARKER, dict) is not None

    def records(self, address: str) -> list[Record]:
        """Returns the records of the key at that address, newest first. Their signatures are not checked yet."""
        records = (self._document(f"entries/{address}.json", _Records) or _Records(())).records
        if any(record.manifest.key.address != address for record in records):
            raise BadEntryError("it serves an entry under another key than its own")
        return sorted(records, key=lambda record: -record.manifest.provenance.created)

    def addresses(self) -> Sequence[str]:
        """Returns the address of every key that has been pushed. Each push ends by writing this index."""
        if (index := self._document(_EVERY_KEY, _Keys)) is None:
            raise BadEntryError(f"its index {_EVERY_KEY} is missing or private. Any push writes it again")
        return index.keys

    def prepare(self) -> None:
        """Prepares for a push by marking an empty remote as a tank. Raises for one of a newer format."""
        if self._size_of(_MARKER, deadline=time.monotonic() + DEADLINE_S) is None:
            self._write(_MARKER, documents.encode({}), replace=False)
        if not self.is_tank():
            raise TransportError("it does not keep what is written to it")
        self.transport.clear_leftovers()

    def upload(self, blob: Blob, path: Path, *, force: bool) -> bool:
        """Uploads a blob unless the remote has it, and returns whether it was sent."""
        size = self._size_of(blob.address)
        if size == blob.size and not force:
            return False
        self._write(blob.address, path, replace=size is not None)
        return True

    def publish(self, record: Record) -> None:
        """Writes a record and updates its key's index. Its blobs must have been uploaded already."""
        content, address = documents.encode(record), record.manifest.key.address
        file = f"records/{address}/{hashlib.sha256(content).hexdigest()}.json"
        if (found := self._content(file)) != content:
            self._write(file, content, replace=found is not None)
        self._index_records(address)

    def index_keys(self) -> None:
        """Writes entries.json. First it writes any key's index that is missing, as after a killed push."""
        indexed = set(self._listing("entries"))
        for address in _keys_of(self._record_files("records")).keys:
            if f"entries/{address}.json" not in indexed:
                self._index_records(address)
        self._index(_EVERY_KEY, "records", _keys_of)

    def _index_records(self, address: str) -> None:
        self._index(f"entries/{address}.json", f"records/{address}", functools.partial(self._current, address))

    def _current(self, address: str, files: Sequence[str]) -> _Records:
        """Returns the newest record of each variant from each signer."""
        records = list(filter(None, map(self._record, files)))
        if len(records) < len(files):  # The old index may have the only whole copy of a damaged record.
            with contextlib.suppress(BadEntryError):
                records += self.records(address)
        newest = {}
        for record in sorted(records, key=lambda record: record.manifest.provenance.created):
            newest[digest_of_json(record.manifest.variant), record.signature and record.signature.public_key] = record
        return _Records(tuple(newest.values()))

    def _record(self, file: str) -> Record | None:
        """Returns None for a damaged record. One that cannot be read is an error, since the index would lose it."""
        try:
            content = self._content(file)
        except DeniedError as error:
            raise TransportError(f"its file {file} cannot be read, since {error}") from None
        if content is None:
            return None
        with contextlib.suppress(ValueError):
            record = documents.decode(content, Record, f"{self.name}/{file}")
            if file.endswith(f"/{hashlib.sha256(content).hexdigest()}.json"):
                return record
        warn(f"{self.name}/{file} is damaged.\nPush its entry again from where it was built, or delete the file.")
        return None

    def _index(self, address: str, folder: str, make: Callable[[list[str]], object]) -> None:
        indexed = None
        while (files := self._record_files(folder)) != indexed:
            self._write(address, documents.encode(make(files)), replace=True)
            indexed = files

    def _record_files(self, folder: str) -> list[str]:
        return sorted(filter(_RECORD_FILE.fullmatch, self._listing(folder)))

    def _listing(self, folder: str) -> list[str]:
        return retries.persist(lambda: watchdog.listing(self.transport, folder))

    def _size_of(self, address: str, deadline: float = math.inf) -> int | None:
        ask = functools.partial(self.transport.size_of, address)
        return retries.persist(lambda: watchdog.within(watchdog.STALL_S, ask), deadline=deadline)

    def _write(self, address: str, source: Path | bytes, *, replace: bool) -> None:
        retries.persist(lambda: self.transport.write(address, source, replace=replace))

    def _document(self, address: str, kind: type[T]) -> T | None:
        """Parses a JSON file, or returns None if it is missing. A bucket that may not be listed answers 403 then."""
        try:
            content = self._content(address)
            return None if content is None else documents.decode(content, kind, f"{self.name}/{address}")
        except DeniedError:
            if address == _MARKER or not self.is_tank():
                raise
            return None
        except ValueError as error:
            raise BadEntryError(f"its file {address} is not valid: {str(error)[:200]}") from None

    def _content(self, address: str) -> bytes | None:
        """Reads a JSON file, or returns None if the remote says that it has none."""
        transport, buffer, deadline = self.transport, _Buffer(), time.monotonic() + DEADLINE_S

        def attempt() -> None:
            buffer.restart()
            watchdog.read(transport, address, buffer, max(deadline - time.monotonic(), DEADLINE_S / 10))

        try:
            retries.persist(attempt, deadline=deadline)
        except MissingError:
            return None
        return bytes(buffer.content)


def _keys_of(record_files: Iterable[str]) -> _Keys:
    return _Keys(tuple(sorted({"/".join(file.split("/")[1:3]) for file in record_files})))


class _Buffer(Sink):
    def __init__(self) -> None:
        self.content = bytearray()

    @property
    def size(self) -> int:
        return len(self.content)

    def write(self, chunk: bytes) -> None:
        self.content += chunk
        if self.size > documents.MAX_JSON_BYTES:
            raise TransportError(f"it sends an index larger than {documents.MAX_JSON_BYTES // 2**20} MiB")

    def restart(self) -> None:
        self.content.clear()
