"""Sends entries to a remote: first the blobs, then the records that list them, then the names that link to those."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from tank import progress
from tank.errors import warn
from tank.manifest import Blob, Entry, Manifest, ManifestSignature
from tank.remote import Record, Remote
from tank.results import Summary, Transfer
from tank.signing import Signer
from tank.store import Store

_PARALLEL_TRANSFERS = 4


def push(
    store: Store, remote: Remote, manifests: Sequence[Manifest], signer: Signer | None, *, force: bool
) -> Transfer:
    """Sends the entries. With `force`, blobs that the remote has are sent again, which repairs damaged ones."""
    remote.prepare()
    moved: dict[Blob, bool] = {}
    sent, failures, unsigned = [], [], 0
    for manifest in sorted(manifests, key=lambda manifest: bool(manifest.links)):
        described = Summary.of(manifest)
        if not (entry := store.open(manifest, is_use=False)):
            failures.append(f"{described.kind} {described.id} is damaged, and was not sent.")
            continue
        moved |= _upload(remote, entry, moved, force)
        signature = _signature(manifest, signer)
        remote.publish(Record(replace(manifest, origin=None), signature))
        sent.append(described)
        unsigned += signature is None
    remote.index_keys()
    if unsigned:
        cause = "they were not built here" if signer else "there is no signing key (tankrun tank keygen makes one)"
        warn(f"{unsigned} of the entries are unsigned, because {cause}. Only those who trust the remote can use them.")
    blobs = [blob for blob, is_new in moved.items() if is_new]
    return Transfer(tuple(sent), len(blobs), sum(blob.size for blob in blobs), tuple(failures))


def _signature(manifest: Manifest, signer: Signer | None) -> ManifestSignature | None:
    """Signs an entry, unless it has another's code. That was never seen here, so it keeps the signature it had."""
    if manifest.origin and not (signer and manifest.origin.signer == signer.public_key):
        return manifest.origin.signature
    return signer.sign(manifest) if signer else None


def _upload(remote: Remote, entry: Entry, done: dict[Blob, bool], force: bool) -> dict[Blob, bool]:
    names = {blob: name for name, blob in entry.manifest.files.items() if blob not in done}

    def send(blob: Blob, path: Path, bar: progress.Bar) -> bool:
        is_new = remote.upload(blob, path, force=force)
        bar(blob.size)
        return is_new

    with progress.bars() as add, ThreadPoolExecutor(_PARALLEL_TRANSFERS) as pool:
        bars = [add(name, blob.size) for blob, name in names.items()]
        return dict(zip(names, pool.map(send, names, map(entry.paths.get, names.values()), bars), strict=True))
