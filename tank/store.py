"""The local tank.

    blobs/ab/abcdef...                    a file, named by its SHA-256
    entries/KIND/KEY/VARIANT.json         a manifest, written after all of its blobs
    stamps/, locks/, staging/             nothing that cannot be deleted while no build runs

Correctness comes from private temporary files and renames alone. Locks only save repeated work.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import msgspec

from tank.errors import TankError, writing_to
from tank.files import hash_file, publish, write_atomically
from tank.manifest import Blob, Entry, Key, Manifest, digest_of_json
from tank.stamps import SETTLING_NS, Stamps

_ABANDONED_AFTER_S = 24 * 3600


def default_root() -> Path:
    import platformdirs

    return platformdirs.user_cache_path("tankrun", appauthor=False)


class Store:
    """Making one touches nothing. Reading needs no lock, and no write access."""

    def __init__(self, root: str | os.PathLike[str] | None = None) -> None:
        self.root = Path(root).expanduser().absolute() if root else default_root()
        self._stamps = Stamps(self.root / "stamps")

    def variants(self, key: Key) -> list[Manifest]:
        """The key's manifests. One that is damaged is a miss, and the next build replaces it."""
        manifests = []
        with contextlib.suppress(OSError):
            for path in sorted(self._folder(key).glob("*.json")):
                with contextlib.suppress(TankError):
                    manifests.append(Manifest.read(path))
        return [manifest for manifest in manifests if manifest.key.digest == key.digest]

    def open(self, manifest: Manifest) -> Entry | None:
        """The entry, if every one of its blobs is there and has the right hash."""
        if not all(map(self._has, manifest.files.values())):
            return None
        return Entry(manifest, {name: self._path(blob) for name, blob in manifest.files.items()})

    def get(self, key: Key) -> Entry | None:
        """The entry of a key that has only one variant."""
        return next(filter(None, map(self.open, self.variants(key))), None)

    def put(self, key: Key, files: Mapping[str, Path], metadata: object, variant: object = None) -> Entry:
        """Stores an entry. Each file is another entry's, or is in a `staging` folder and is moved."""
        with self.writing():
            blobs = {name: self._adopt(path) for name, path in files.items()}
            manifest = Manifest(key, _plain(variant or {}), blobs, _plain(metadata))
            write_atomically(self._folder(key) / f"{digest_of_json(manifest.variant)}.json", manifest.encode())
        return Entry(manifest, {name: self._path(blob) for name, blob in blobs.items()})

    def hash(self, path: Path) -> Blob:
        """The hash of any file, such as a checkpoint, without reading it again while it is unchanged."""
        return self._stamps.hash(path)

    @contextlib.contextmanager
    def staging(self) -> Iterator[Path]:
        """A private folder on the tank's file system, removed afterwards."""
        folder = self.root / "staging" / uuid.uuid4().hex
        with self.writing():
            folder.mkdir(parents=True)
        self._remove_abandoned(folder.parent)
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    @contextlib.contextmanager
    def lock(self, key: Key) -> Iterator[None]:
        """Waits for any other process that is building the key. Where locks fail, both build."""
        import filelock

        with contextlib.ExitStack() as held:
            with contextlib.suppress(OSError, NotImplementedError):
                held.enter_context(filelock.FileLock(self.root / "locks" / key.digest))
            yield

    def writing(self) -> AbstractContextManager[None]:
        """Explains any failure to write in its body as the cache's."""
        return writing_to(self.root, "choose another cache with --local_tank_cache or TANKRUN_CACHE")

    def _adopt(self, path: Path) -> Blob:
        is_stored = path.is_relative_to(self.root / "blobs")
        blob = self._stamps.hash(path) if is_stored else hash_file(path)
        if not self._has(blob):
            # Dated back, so that even a write in this same instant changes what the stamp records.
            settled = time.time_ns() - SETTLING_NS
            os.utime(path, ns=(settled, settled))
            publish(path, self._path(blob))
            self._stamps.remember(self._path(blob), blob)
        return blob

    def _has(self, blob: Blob) -> bool:
        try:
            return self._stamps.hash(self._path(blob)) == blob
        except OSError:
            return False

    def _path(self, blob: Blob) -> Path:
        return self.root / "blobs" / blob.sha256[:2] / blob.sha256

    def _folder(self, key: Key) -> Path:
        return self.root / "entries" / key.kind / key.digest

    @staticmethod
    def _remove_abandoned(staging: Path) -> None:
        """Clears what killed builds left behind."""
        with contextlib.suppress(OSError):
            for folder in staging.glob("[0-9a-f]" * 32):
                if folder.stat().st_mtime < time.time() - _ABANDONED_AFTER_S:
                    shutil.rmtree(folder)


def _plain(value: object) -> dict[str, Any]:
    return msgspec.json.decode(msgspec.json.encode(value), type=dict[str, Any])
