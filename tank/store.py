"""Stores entries in the local tank, which has this layout.

    blobs/ab/abcdef...                    a file, named by its SHA-256
    entries/KIND/KEY/VARIANT.json         a manifest, written after all of its blobs; its mtime is its last use
    stamps/, locks/, staging/             working files, which may be deleted while no build runs

Correctness comes from private temporary files and renames alone. Locks only save repeated work.
"""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path

from tank import leftovers
from tank.documents import plain
from tank.errors import ABSENT, NewerFormatError, TankError, UnreadableError, warn, writing_to
from tank.files import files_under, hash_file, is_absent, publish, write_atomically
from tank.holds import Hold
from tank.manifest import Blob, Entry, Key, Manifest, Origin, Provenance, digest_of_json
from tank.stamps import SETTLING_NS, Stamps

_HEX = "[0-9a-f]"
_MANIFEST = re.compile(rf"entries/[^/]+/{_HEX}{{64}}/{_HEX}{{64}}\.json")
_BLOB = re.compile(rf"blobs/{_HEX}{{2}}/{_HEX}{{64}}")
_OWN_FOLDER = re.compile(rf"entries(/[a-z]+(/{_HEX}{{64}})?)?|blobs(/{_HEX}{{2}})?")


def default_root() -> Path:
    import platformdirs

    return platformdirs.user_cache_path("tankrun", appauthor=False)


@dataclass
class Survey:
    """Holds the manifests in a part of the tank, and the files there that are damaged or unreadable."""

    manifests: list[Manifest] = field(default_factory=list)
    damaged: dict[Path, str] = field(default_factory=dict)
    unreadable: list[UnreadableError] = field(default_factory=list)


class Store:
    """Reads and writes a local tank. Creating a store touches no file, and reading needs no write access.

    Entries that it has opened or put are not garbage-collected while it lives, so use one store for one piece of work.
    """

    def __init__(self, root: str | os.PathLike[str] | None = None, provenance: Provenance | None = None) -> None:
        self.root = Path(root).expanduser().absolute() if root else default_root()
        self.stamps = Stamps(self.root / "stamps")
        self._provenance = provenance or Provenance()
        self._borrowed_from: Origin | None = None
        self._holds: list[object] = []

    def variants(self, key: Key) -> list[Manifest]:
        """Returns the key's manifests. A damaged one is a miss, and the next build replaces it."""
        return self.manifests(key.address)

    def manifests(self, part: str = "") -> list[Manifest]:
        """Returns what `survey` could read, and warns of what it could not."""
        survey = self.survey(part)
        for error in survey.unreadable:
            warn(str(error))
        return survey.manifests

    def survey(self, part: str = "") -> Survey:
        """Reads the manifests of one kind, of one key's address, or by default of the whole tank."""
        survey = Survey()
        for path in self._paths(f"entries/{part}", _MANIFEST, survey.unreadable.append):
            try:
                if self.path_of(manifest := Manifest.read(path)) == path:
                    survey.manifests.append(manifest)
                else:
                    survey.damaged[path] = "the manifest is another entry's"
            except NewerFormatError:
                raise
            except UnreadableError as error:
                survey.unreadable.append(error)
            except TankError:
                if not is_absent(path):  # It may have been collected since the listing.
                    survey.damaged[path] = "the manifest is damaged"
        return survey

    def manifest_paths(self) -> list[Path]:
        return self._paths("entries", _MANIFEST, lambda _: None)

    def blob_paths(self, on_error: Callable[[UnreadableError], object] = lambda _: None) -> list[Path]:
        return self._paths("blobs", _BLOB, on_error)

    def open(self, manifest: Manifest, *, is_use: bool = True) -> Entry | None:
        """Returns the entry if all its blobs are present with the right hashes, and else None."""
        try:
            hold = Hold(self.path_of(manifest))
        except OSError as error:
            _warn_unless_absent(self.path_of(manifest), error)
            return None
        if not all(map(self.has, manifest.files.values())):
            return None
        if is_use:
            self._holds.append(hold)
            with contextlib.suppress(OSError):
                os.utime(self.path_of(manifest))
            # Whatever is put into this store from now on may contain that entry's code.
            if manifest.origin:
                self._borrowed_from = manifest.origin.passed_on(self._borrowed_from)
        return self._entry(manifest, hold)

    def get(self, key: Key) -> Entry | None:
        """Opens the entry of a key that has only one variant."""
        return next(filter(None, map(self.open, self.variants(key))), None)

    def put(
        self, key: Key, files: Mapping[str, Path], metadata: object, variant: object = None, links: Sequence[Key] = ()
    ) -> Entry:
        """Stores an entry. Each file is another entry's, or is in a `staging` folder and is moved."""
        provenance = replace(self._provenance, created=time.time())
        with self.writing(), self.adding():
            blobs = {name: self._adopt(path) for name, path in files.items()}
            variant, metadata = plain(variant or {}), plain(metadata)
            entry = self.record(Manifest(key, variant, blobs, metadata, tuple(links), provenance, self._borrowed_from))
        self._holds.append(entry.hold)
        return entry

    def record(self, manifest: Manifest) -> Entry:
        """Writes the manifest of blobs that are already here. The caller must hold `adding`."""
        with self.writing():
            write_atomically(self.path_of(manifest), manifest.encode())
            return self._entry(manifest, Hold(self.path_of(manifest)))

    def receive(self, finished: Path, blob: Blob) -> None:
        """Moves a private file, whose hash has just been computed, into the tank as a blob."""
        # Backdate the file, so that even a write in this same instant changes what the stamp records.
        settled = time.time_ns() - SETTLING_NS
        os.utime(finished, ns=(settled, settled))
        publish(finished, self.root / blob.address)
        self.stamps.remember(self.root / blob.address, blob)

    def has(self, blob: Blob) -> bool:
        """Returns whether the blob is here and intact. One that cannot be read is a miss with a warning."""
        try:
            return self.stamps.hash(self.root / blob.address) == blob
        except OSError as error:
            _warn_unless_absent(self.root / blob.address, error)
            return False

    def hash(self, path: Path) -> Blob:
        """Returns the hash of any file, such as a checkpoint, without reading it again while it is unchanged."""
        return self.stamps.hash(path)

    def path_of(self, manifest: Manifest) -> Path:
        return self.root / "entries" / manifest.key.address / f"{digest_of_json(manifest.variant)}.json"

    def adding(self) -> Hold:
        """Returns a lock that blocks garbage collection. Hold it from finding a blob to writing its manifest."""
        (self.root / "blobs").mkdir(parents=True, exist_ok=True)
        return Hold(self.root / "blobs")

    @contextlib.contextmanager
    def staging(self) -> Iterator[Path]:
        """Yields a private folder on the tank's file system, and removes it afterwards."""
        folder = self.root / "staging" / leftovers.unique_name()
        with self.writing():
            folder.mkdir(parents=True)
            hold = Hold(folder)
        self.remove_abandoned(leftovers.ABANDONED_AFTER_S)
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            hold.release()

    def remove_abandoned(self, after_s: float) -> None:
        """Clears the folders of killed builds: this machine's at once, and any other's when they are that old."""
        for folder in (self.root / "staging").glob(_HEX * 32):
            with contextlib.suppress(OSError):
                if leftovers.is_abandoned(folder, folder.name, after_s):
                    with Hold(folder, alone=True, wait=False):
                        shutil.rmtree(folder)

    @contextlib.contextmanager
    def lock(self, digest: str) -> Iterator[None]:
        """Waits for any other process that is making the same thing. Where locks fail, both make it."""
        import filelock

        with contextlib.ExitStack() as held:
            with contextlib.suppress(OSError, NotImplementedError):
                held.enter_context(filelock.FileLock(self.root / "locks" / digest))
            yield

    def writing(self) -> AbstractContextManager[None]:
        """Turns any failure to write in its body into a TankError that names the cache."""
        return writing_to(self.root, "choose another cache with --local_tank_cache or TANKRUN_CACHE")

    def _paths(
        self, folder: str, pattern: re.Pattern[str], on_error: Callable[[UnreadableError], object]
    ) -> list[Path]:
        def note(error: OSError) -> None:
            if _OWN_FOLDER.fullmatch(str(Path(error.filename).relative_to(self.root))):
                on_error(UnreadableError.of(error.filename, error))

        paths = files_under(self.root / folder, note)
        return sorted(path for path in paths if pattern.fullmatch(str(path.relative_to(self.root))))

    def _entry(self, manifest: Manifest, hold: Hold) -> Entry:
        return Entry(manifest, {name: self.root / blob.address for name, blob in manifest.files.items()}, hold)

    def _adopt(self, path: Path) -> Blob:
        blob = self.stamps.hash(path) if path.is_relative_to(self.root / "blobs") else hash_file(path)
        if not self.has(blob):
            self.receive(path, blob)
        return blob


def _warn_unless_absent(path: Path, error: OSError) -> None:
    if not isinstance(error, ABSENT):
        warn(str(UnreadableError.of(path, error)))
