"""Keeping the local tank small and whole. Only files that are named as the tank names its own are ever touched."""

from __future__ import annotations

import collections
import contextlib
import functools
import shutil
import time
import uuid
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Concatenate, ParamSpec

from tank.errors import NewerFormatError, TankError
from tank.files import hash_file
from tank.holds import Hold
from tank.manifest import Blob, Manifest
from tank.results import Audit, Removal, Summary
from tank.store import ABANDONED_AFTER_S, Store

# A blob this young that no manifest names may be part of an entry that is still arriving.
_YOUNG_S = 3600

P = ParamSpec("P")


def _exclusive(work: Callable[Concatenate[Store, P], Removal]) -> Callable[Concatenate[Store, P], Removal]:
    """Runs it while no entry is being added."""

    @functools.wraps(work)
    def alone(store: Store, /, *args: P.args, **kwargs: P.kwargs) -> Removal:
        if (store.root / "tank.json").exists():
            raise TankError(f"{store.root} is a remote, whose blobs would all look unused.\nName a local tank.")
        blobs = store.root / "blobs"
        with store.writing(), Hold(blobs, alone=True) if blobs.exists() else contextlib.nullcontext():
            return work(store, *args, **kwargs)

    return alone


def summary(store: Store, manifest: Manifest) -> Summary:
    return Summary.of(manifest, _last_use(store, manifest))


@_exclusive
def collect(
    store: Store, *, max_bytes: int | None, max_age_s: float | None, dry_run: bool, spared: Iterable[Manifest] = ()
) -> Removal:
    """Removes the least recently used entries until the rest are within the limits, and then what no entry needs."""
    manifests = store.manifests()
    own_use = [_last_use(store, manifest) for manifest in manifests]
    blob_use, holders = collections.defaultdict[Blob, float](float), collections.Counter[Blob]()
    for manifest, used in zip(manifests, own_use, strict=True):
        for blob in set(manifest.files.values()):
            blob_use[blob], holders[blob] = max(blob_use[blob], used), holders[blob] + 1
    # A program that a recent model is made of is as recent, and removing it alone would free nothing.
    uses = [
        min((blob_use[blob] for blob in manifest.files.values()), default=used)
        for manifest, used in zip(manifests, own_use, strict=True)
    ]
    size, removal = sum(blob.size for blob in holders), _Removal(store, dry_run)
    evicted_until, kept = 0.0, set(map(store.path_of, spared))
    for used, manifest in sorted(zip(uses, manifests, strict=True), key=lambda pair: pair[0]):
        is_old = max_age_s is not None and used < time.time() - max_age_s
        is_over = max_bytes is not None and (size > max_bytes or max_bytes == 0)
        if (
            (is_old or is_over or used == evicted_until)
            and store.path_of(manifest) not in kept
            and removal.take(manifest)
        ):
            evicted_until = used
            holders.subtract(blobs := set(manifest.files.values()))
            size -= sum(blob.size for blob in blobs if not holders[blob])
    return removal.finish()


def keep_within(store: Store, max_bytes: int | None, spared: Iterable[Manifest] = ()) -> None:
    """After something has been added. What this process is using is held, and so stays."""
    if max_bytes is not None:
        with contextlib.suppress(TankError):
            collect(store, max_bytes=max_bytes, max_age_s=None, dry_run=False, spared=spared)


@_exclusive
def remove(store: Store, manifests: Iterable[Manifest], *, dry_run: bool) -> Removal:
    removal = _Removal(store, dry_run)
    for manifest in manifests:
        removal.take(manifest)
    return removal.finish()


def audit(store: Store) -> Audit:
    """Hashes every blob afresh, and moves what is damaged into a folder of its own."""
    blobs: dict[str, Blob] = {}
    damaged: dict[Path, str] = {}
    for path in store.blob_paths():
        with contextlib.suppress(FileNotFoundError):
            if (blob := hash_file(path)).sha256 == path.name:
                blobs[path.name] = blob
            else:
                damaged[path] = f"its SHA-256 is {blob.sha256}"
    paths = store.manifest_paths()
    for path in paths:
        if (problem := _problem_of(store, path, blobs, damaged)) and path.exists():
            damaged[path] = problem
    aside = store.root / "damaged" / uuid.uuid4().hex
    with store.writing():
        for path in damaged:
            (destination := aside / path.relative_to(store.root)).parent.mkdir(parents=True, exist_ok=True)
            path.rename(destination)
    problems = {str(path.relative_to(store.root)): problem for path, problem in damaged.items()}
    return Audit(len(paths), len(blobs), problems, str(aside) if damaged else None)


def _problem_of(store: Store, path: Path, blobs: dict[str, Blob], damaged: dict[Path, str]) -> str | None:
    try:
        manifest = Manifest.read(path)
    except NewerFormatError:
        raise
    except TankError:
        return "the manifest is damaged"
    if store.path_of(manifest) != path:
        return "the manifest is another entry's"
    for name, blob in manifest.files.items():
        is_damaged = store.root / blob.address in damaged
        if is_damaged or (blobs.get(blob.sha256) != blob and not store.has(blob)):  # It may have come since.
            return f"{name} of {manifest.provenance.model or 'the entry'} is {'damaged' if is_damaged else 'missing'}"
    return None


class _Removal:
    def __init__(self, store: Store, dry_run: bool) -> None:
        self._store, self._dry_run = store, dry_run
        self._taken: dict[Path, Manifest] = {}
        self._removed: list[Summary] = []
        self._in_use: list[Summary] = []

    def take(self, manifest: Manifest) -> bool:
        path, described = self._store.path_of(manifest), summary(self._store, manifest)
        try:
            with Hold(path, alone=True, wait=False):
                if not self._dry_run:
                    path.unlink()
        except BlockingIOError:
            self._in_use.append(described)
            return False
        except FileNotFoundError:
            return True
        self._taken[path] = manifest
        self._removed.append(described)
        return True

    def finish(self) -> Removal:
        store, freed = self._store, 0
        released = {blob.sha256 for manifest in self._taken.values() for blob in manifest.files.values()}
        kept = [manifest for manifest in store.manifests() if store.path_of(manifest) not in self._taken]
        needed = {blob.sha256: blob.size for manifest in kept for blob in manifest.files.values()}
        for path in store.blob_paths():
            if path.name not in needed and (path.name in released or _is_older(path, _YOUNG_S)):
                freed += path.stat().st_size
                if not self._dry_run:
                    path.unlink()
                    store.stamps.forget(path)
        if not self._dry_run:
            _tidy(store, {manifest.key.digest for manifest in kept})
        return Removal(tuple(self._removed), tuple(self._in_use), freed, sum(needed.values()), self._dry_run)


def _tidy(store: Store, keys: set[str]) -> None:
    digest = "[0-9a-f]" * 64
    store.remove_abandoned(_YOUNG_S)
    for path in store.root.glob(f"partial/{digest}.*"):
        if _is_older(path, ABANDONED_AFTER_S):
            path.unlink(missing_ok=True)
    for folder in store.root.glob(f"entries/*/{digest}"):
        with contextlib.suppress(OSError):
            folder.rmdir()
    for folder in store.root.glob(f"checkouts/{digest}"):
        if folder.name not in keys:
            shutil.rmtree(folder, ignore_errors=True)


def _is_older(path: Path, age_s: float) -> bool:
    try:
        return path.stat().st_mtime < time.time() - age_s
    except FileNotFoundError:
        return False


def _last_use(store: Store, manifest: Manifest) -> float:
    try:
        return store.path_of(manifest).stat().st_mtime
    except FileNotFoundError:
        return 0
