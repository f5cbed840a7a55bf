"""One remote tank.

    tank.json                        marks the root, and gives the format
    blobs/ab/abcdef...               as in the local tank
    records/KIND/KEY/DIGEST.json     a manifest and its signature; named by its content, and never changed
    entries/KIND/KEY.json            a key's current records, so that a reader needs no listing
    entries.json                     every key

The last two are made from a listing of the records, and made again until the listing stays the same.
So pushes need no lock: whichever writes last has seen the records of all.
"""

from __future__ import annotations

import functools
import hashlib
import os
import re
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec

from tank import documents, retries
from tank.config import RemoteSettings
from tank.manifest import Blob, Manifest, Signature, digest_of_json
from tank.transports import BadEntryError, DeniedError, MissingError, Sink, Transport, TransportError, transport_for

T = TypeVar("T")

DEADLINE_S = 4.0
"""For a small file, with all retries. An unreachable remote costs this once."""

_MARKER, _EVERY_KEY = "tank.json", "entries.json"
_KEY = r"[a-z]{1,32}/[0-9a-f]{64}"


@dataclass(frozen=True)
class Record:
    manifest: Manifest
    signature: Signature | None


@dataclass(frozen=True)
class _Records:
    records: tuple[Record, ...]


@dataclass(frozen=True)
class _Keys:
    keys: tuple[Annotated[str, msgspec.Meta(pattern=rf"\A{_KEY}\Z")], ...]


class Remote:
    """Every method raises TransportError for the remote's faults."""

    def __init__(self, settings: RemoteSettings, prefix: str | None) -> None:
        self.settings, self._prefix = settings, f"{prefix}/" if prefix else ""
        self.name = f"{settings.shown}/{prefix}" if prefix else settings.shown

    @functools.cached_property
    def transport(self) -> Transport:
        url, is_signed, query = (
            self.settings.url.partition("?") if "://" in self.settings.url else (self.settings.url, "", "")
        )
        return transport_for(
            replace(self.settings, url=f"{url.rstrip('/')}/{self._prefix}".rstrip("/") + is_signed + query)
        )

    def is_tank(self) -> bool:
        if os.path.isdir(self.settings.url) and not os.path.isdir(self.name):
            return False
        return self._document(_MARKER, dict) is not None

    def records(self, address: str) -> list[Record]:
        """Of the key at that address, newest first. Nothing is known yet of whether they are genuine."""
        records = (self._document(f"entries/{address}.json", _Records) or _Records(())).records
        if any(record.manifest.key.address != address for record in records):
            raise BadEntryError("it serves an entry under another key than its own")
        return sorted(records, key=lambda record: -record.manifest.provenance.created)

    def addresses(self) -> Sequence[str]:
        return (self._document(_EVERY_KEY, _Keys) or _Keys(())).keys

    def prepare(self) -> None:
        """Before a push: marks an empty remote as a tank, and refuses one of a newer format."""
        if retries.persist(lambda: self.transport.size_of(_MARKER), deadline=time.monotonic() + DEADLINE_S) is None:
            self._write(_MARKER, documents.encode({}), replace=False)
        if not self.is_tank():
            raise TransportError("it does not keep what is written to it")

    def upload(self, blob: Blob, path: Path, *, force: bool) -> bool:
        """Whether it had to be sent."""
        size = retries.persist(lambda: self.transport.size_of(blob.address))
        if size == blob.size and not force:
            return False
        self._write(blob.address, path, replace=size is not None)
        return True

    def publish(self, record: Record) -> None:
        """After its blobs."""
        content, address = documents.encode(record), record.manifest.key.address
        self._write(f"records/{address}/{hashlib.sha256(content).hexdigest()}.json", content, replace=False)
        self._index(f"entries/{address}.json", f"records/{address}", lambda files: _Records(self._current(files)))

    def index_keys(self) -> None:
        self._index(
            _EVERY_KEY, "records", lambda files: _Keys(tuple(sorted({"/".join(f.split("/")[1:3]) for f in files})))
        )

    def _current(self, files: Iterable[str]) -> tuple[Record, ...]:
        """The newest of each variant from each signer."""
        newest = {}
        records = filter(None, (self._document(file, Record, is_lenient=True) for file in files))
        for record in sorted(records, key=lambda record: record.manifest.provenance.created):
            newest[digest_of_json(record.manifest.variant), record.signature and record.signature.public_key] = record
        return tuple(newest.values())

    def _index(self, address: str, folder: str, make: Callable[[list[str]], object]) -> None:
        def listing() -> list[str]:
            files = retries.persist(lambda: list(self.transport.list(folder)))
            return sorted(file for file in files if re.fullmatch(rf"records/{_KEY}/[0-9a-f]{{64}}\.json", file))

        indexed = None
        while (files := listing()) != indexed:
            self._write(address, documents.encode(make(files)), replace=True)
            indexed = files

    def _write(self, address: str, source: Path | bytes, *, replace: bool) -> None:
        retries.persist(lambda: self.transport.write(address, source, replace=replace))

    def _document(self, address: str, kind: type[T], *, is_lenient: bool = False) -> T | None:
        transport, buffer, deadline = self.transport, _Buffer(), time.monotonic() + DEADLINE_S

        def attempt() -> None:
            buffer.restart()
            transport.read(address, buffer, DEADLINE_S)

        try:
            _within(DEADLINE_S, lambda: retries.persist(attempt, deadline=deadline))
            return documents.decode(bytes(buffer.content), kind, f"{self.name}/{address}")
        except MissingError:
            return None
        except DeniedError:
            if address == _MARKER or not self.is_tank():
                raise
            return None
        except ValueError as error:
            if is_lenient:
                return None
            raise BadEntryError(f"its {address.partition('/')[0]} file is not valid: {str(error)[:200]}") from None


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


def _within(seconds: float, work: Callable[[], None]) -> None:
    """No socket's time limit covers a name lookup, a hung mount, or a server that sends a byte now and then."""
    outcome: Future[None] = Future()

    def run() -> None:
        try:
            work()
            outcome.set_result(None)
        except Exception as error:  # noqa: BLE001
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    try:
        outcome.result(seconds)
    except TimeoutError:
        raise TransportError("it did not answer in time") from None
