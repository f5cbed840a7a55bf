"""What the tank's verbs give back, and the base that every public result shares."""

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
        """The result as plain data: what the matching command writes with --json."""
        return {"schema_version": SCHEMA_VERSION, **plain(self)}


@dataclass(frozen=True)
class Summary:
    id: str
    """The start of its key's digest."""
    kind: str
    model: str
    target: str | None
    size_bytes: int
    created: str
    last_used: str | None
    origin: str | None
    """The remote that it came from, or None if it was built here."""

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
    """Entries share files, so this is less than the sum of theirs."""


@dataclass(frozen=True)
class Details(Result):
    entries: tuple[Summary, ...]
    manifests: tuple[Manifest, ...]


@dataclass(frozen=True)
class Audit(Result):
    entries: int
    blobs: int
    damaged: dict[str, str]
    """The problem of each file, by its path in the tank."""
    set_aside_in: str | None
    unreadable: dict[str, str] = field(default_factory=dict)
    """The cause for each file or folder that could not be checked. These stay where they are."""


@dataclass(frozen=True)
class Removal(Result):
    removed: tuple[Summary, ...]
    in_use: tuple[Summary, ...]
    """Those that would have gone, had no process been using them."""
    freed_bytes: int
    remaining_bytes: int
    dry_run: bool
    unreadable: dict[str, str] = field(default_factory=dict)
    """The cause for each manifest, or folder of them, that cannot be read. While there is one, every blob stays."""
    damaged: dict[str, str] = field(default_factory=dict)
    """The problem of each damaged manifest. While there is one, the blobs that no other manifest names stay."""


@dataclass(frozen=True)
class Transfer(Result):
    entries: tuple[Summary, ...]
    blobs: int
    """Those that had to move."""
    moved_bytes: int
    failures: tuple[str, ...] = ()


@dataclass(frozen=True)
class KeyPair(Result):
    path: str
    """The private key's."""
    public_key: str


def _date(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")
