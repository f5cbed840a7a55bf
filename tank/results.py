"""Defines the results of the tank's commands, and the base class of every public result."""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from tank.documents import plain
from tank.manifest import Manifest

SCHEMA_VERSION = 1
ID_LENGTH = 12


class Result:
    def to_json(self) -> dict[str, Any]:
        """Returns the result as plain data, which is what the matching command writes with --json."""
        return {"schema_version": SCHEMA_VERSION, **plain(self)}


@dataclass(frozen=True)
class Summary:
    id: str
    """The id is the start of the key's digest."""
    kind: str
    model: str
    target: str | None
    size_bytes: int
    created: str
    last_used: str | None
    origin: str | None
    """The entry came from this remote. It is None for an entry that was built here."""

    @classmethod
    def of(cls, manifest: Manifest, last_use: float | None = None) -> Summary:
        target = manifest.variant.get("target", manifest.variant)
        cpu = target.get("cpu", target.get("chip")) if isinstance(target, dict) else None
        return cls(
            id=manifest.key.digest[:ID_LENGTH],
            kind=manifest.key.kind,
            model=manifest.provenance.model,
            target=None if cpu is None else str(target.get("architecture") if cpu == "generic" else cpu),
            size_bytes=sum(blob.size for blob in set(manifest.files.values())),
            created=_date(manifest.provenance.created),
            last_used=_date(last_use) if last_use else None,
            origin=manifest.origin.url if manifest.origin else None,
        )


@dataclass(frozen=True)
class Listing(Result):
    root: str
    entries: tuple[Summary, ...]
    size_bytes: int
    """Entries share files, so the total can be less than the sum of their sizes."""


@dataclass(frozen=True)
class Details(Result):
    entries: tuple[Summary, ...]
    manifests: tuple[Manifest, ...]


@dataclass(frozen=True)
class Audit(Result):
    entries: int
    blobs: int
    damaged: dict[str, str]
    """This maps the path of each damaged file in the tank to its problem."""
    set_aside_in: str | None
    unreadable: dict[str, str] = field(default_factory=dict)
    """This maps each file or folder that could not be checked to the cause. These stay where they are."""


@dataclass(frozen=True)
class Removal(Result):
    removed: tuple[Summary, ...]
    in_use: tuple[Summary, ...]
    """These entries would have been removed, but a process is using them."""
    freed_bytes: int
    remaining_bytes: int
    dry_run: bool
    unreadable: dict[str, str] = field(default_factory=dict)
    """This maps each unreadable manifest or folder to the cause. While there is one, no blob is removed."""
    damaged: dict[str, str] = field(default_factory=dict)
    """This maps each damaged manifest to its problem. While there is one, unreferenced blobs are kept."""


@dataclass(frozen=True)
class Transfer(Result):
    entries: tuple[Summary, ...]
    blobs: int
    """This counts the blobs that had to be transferred."""
    moved_bytes: int
    failures: tuple[str, ...] = ()


@dataclass(frozen=True)
class KeyPair(Result):
    path: str
    """The private key is in this file."""
    public_key: str


def _date(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")
