"""Garbage-collects and checks the local tank. It touches only files whose names follow the tank's own patterns."""

from __future__ import annotations

import collections
import contextlib
import functools
import os
import shutil
import time
import uuid
from collections.abc import Callable, Container, Iterable, Mapping
from pathlib import Path
from typing import Concatenate, ParamSpec

from tank import leftovers
from tank.errors import ABSENT, TankError, UnreadableError, warn
from tank.files import hash_file
from tank.holds import Hold
from tank.manifest import Blob, Manifest
from tank.results import Audit, Removal, Summary
from tank.store import Store

# A blob this young that no manifest names may be part of an entry that is still arriving.
_YOUNG_S = 3600
_DIGEST = "[0-9a-f]" * 64

P = ParamSpec("P")


def _exclusive(work: Callable[Concatenate[Store, P], Removal]) -> Callable[Concatenate[Store, P], Removal]:
    """Makes a function run under a lock, so that no entry is added meanwhile."""

    @functools.wraps(work)
    def alone(store: Store, /, *args: P.args, **kwargs: P.kwargs) -> Removal:
        if os.path.exists(store.root / "tank.json"):
            raise TankError(f"{store.root} is a remote, whose blobs would all look unused.\nName a local tank.")
        blobs = store.root / "blobs"
        with store.writing(), Hold(blobs, alone=True) if os.path.exists(blobs) else contextlib.nullcontext():
            return work(store, *args, **kwargs)

    return alone


def summary(store: Store, manifest: Manifest) -> Summary:
    return Summary.of(manifest, _last_use(store, manifest))


@_exclusive
def collect(
    store: Store, *, max_bytes: int | None, max_age_s: float | None, dry_run: bool, spared: Iterable[Manifest] = ()
) -> Removal:
    """Removes the least recently used entries until the rest are within the limits, and then what no entry needs."""
    survey = store.survey()
    # An entry that cannot be read may need any blob, so evicting the others would free nothing.
    manifests = [] if survey.unreadable else survey.manifests
    own_use = [_last_use(store, manifest) for manifest in manifests]
    blob_use, references = collections.defaultdict[Blob, float](float), collections.Counter[Blob]()
    for manifest, used in zip(manifests, own_use, strict=True):
        for blob in set(manifest.files.values()):
            blob_use[blob], references[blob] = max(blob_use[blob], used), references[blob] + 1
    # An entry whose blobs a recent model shares counts as equally recent, since removing it alone would free nothing.
    uses = [
        min((blob_use[blob] for blob in manifest.files.values()), default=used)
        for manifest, used in zip(manifests, own_use, strict=True)
    ]
    size, removal = sum(blob.size for blob in references), _Removal(store, dry_run)
    evicted_until, kept = 0.0, set(map(store.path_of, spared))
    for used, manifest in sorted(zip(uses, manifests, strict=True), key=lambda pair: pair[0]):
        is_old = max_age_s is not None and used < time.time() - max_age_s
        is_over = max_bytes is not None and (size > max_bytes or max_bytes == 0)
        is_due = is_old or is_over or used == evicted_until
        if is_due and store.path_of(manifest) not in kept and removal.take(manifest):
            evicted_until = used
            references.subtract(blobs := set(manifest.files.values()))
            size -= sum(blob.size for blob in blobs if not references[blob])
    return removal.finish()


def keep_within(store: Store, max_bytes: int | None, spared: Iterable[Manifest] = ()) -> None:
    """Evicts entries down to the size limit after an addition. Those that this process is using stay."""
    if max_bytes is not None:
        with contextlib.suppress(TankError):
            removal = collect(store, max_bytes=max_bytes, max_age_s=None, dry_run=False, spared=spared)
            if removal.unreadable and removal.remaining_bytes > max_bytes:
                path, cause = next(iter(removal.unreadable.items()))
                warn(f"The tank stays above its size limit. {UnreadableError(store.root / path, cause)}")


@_exclusive
def remove(store: Store, manifests: Iterable[Manifest], *, dry_run: bool) -> Removal:
    removal = _Removal(store, dry_run)
    for manifest in manifests:
        removal.take(manifest)
    return removal.finish()


def audit(store: Store) -> Audit:
    """Hashes every blob afresh, and moves what is damaged into a folder of its own. What cannot be read stays."""
    survey, intact = store.survey(), 0
    entries, damaged, unreadable = len(survey.manifests) + len(survey.damaged), survey.damaged, survey.unreadable
    for path in store.blob_paths(unreadable.append):
        try:
            if (found := hash_file(path).sha256) == path.name:
                intact += 1
            else:
                damaged[path] = f"its SHA-256 is {found}"
        except ABSENT:
            continue
        except OSError as error:
            unreadable.append(UnreadableError.of(path, error))
    for manifest in survey.manifests:
        try:
            if (problem := _problem_of(store, manifest, damaged)) and store.path_of(manifest).exists():
                damaged[store.path_of(manifest)] = problem
        except OSError as error:
            unreadable.append(UnreadableError.of(error.filename, error))
    aside = store.root / "damaged" / uuid.uuid4().hex
    with store.writing():
        for path in damaged:
            (destination := aside / path.relative_to(store.root)).parent.mkdir(parents=True, exist_ok=True)
            path.rename(destination)
    return Audit(entries, intact, _shown(store, damaged), str(aside) if damaged else None, _causes(store, unreadable))


def _problem_of(store: Store, manifest: Manifest, damaged: Container[Path]) -> str | None:
    """Returns what is wrong with an entry's blobs, or None. Raises OSError for a blob that cannot be accessed."""
    for name, blob in manifest.files.items():
        path, whose = store.root / blob.address, f"{name} of {manifest.provenance.model or 'the entry'}"
        try:
            if path in damaged or path.stat().st_size != blob.size:
                return f"{whose} is damaged"
        except ABSENT:
            return f"{whose} is missing"
    return None


def _shown(store: Store, problems: Mapping[Path, str]) -> dict[str, str]:
    return {os.path.relpath(path, store.root): problem for path, problem in problems.items()}


def _causes(store: Store, errors: Iterable[UnreadableError]) -> dict[str, str]:
    return _shown(store, {error.path: error.cause for error in errors})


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
        """Removes the blobs that are known to be unused."""
        store, survey, freed, remaining = self._store, self._store.survey(), 0, 0
        released = {blob.sha256 for manifest in self._taken.values() for blob in manifest.files.values()}
        kept = [manifest for manifest in survey.manifests if store.path_of(manifest) not in self._taken]
        needed = {blob.sha256: blob.size for manifest in kept for blob in manifest.files.values()}
        is_all_known = not (survey.unreadable or survey.damaged)
        for path in (path for path in store.blob_paths() if path.name not in needed):
            if not survey.unreadable and (path.name in released or (is_all_known and _is_older(path, _YOUNG_S))):
                freed += path.stat().st_size
                if not self._dry_run:
                    path.unlink()
                    store.stamps.forget(path)
            elif not is_all_known:
                remaining += path.stat().st_size
        if not self._dry_run:
            _tidy(store)
            if is_all_known:
                _remove_checkouts(store, but={manifest.key.digest for manifest in kept})
        return Removal(
            removed=tuple(self._removed),
            in_use=tuple(self._in_use),
            freed_bytes=freed,
            remaining_bytes=remaining + sum(needed.values()),
            dry_run=self._dry_run,
            unreadable=_causes(store, survey.unreadable),
            damaged=_shown(store, survey.damaged),
        )


def _tidy(store: Store) -> None:
    """Clears what killed processes have left, and the folders of keys that have no manifest any more."""
    store.remove_abandoned(_YOUNG_S)
    leftovers.clear_under(*(store.root / name for name in ("entries", "stamps", "checkouts")))
    for path in store.root.glob(f"partial/{_DIGEST}.*"):
        if _is_older(path, leftovers.ABANDONED_AFTER_S):
            path.unlink(missing_ok=True)
    for folder in store.root.glob(f"entries/*/{_DIGEST}"):
        with contextlib.suppress(OSError):
            folder.rmdir()


def _remove_checkouts(store: Store, but: Container[str]) -> None:
    for folder in store.root.glob(f"checkouts/{_DIGEST}"):
        if folder.name not in but:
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
