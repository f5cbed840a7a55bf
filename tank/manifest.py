"""Defines keys, which identify the tank's entries, and manifests, which list what an entry holds."""

from __future__ import annotations

import hashlib
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any

import msgspec

from tank import documents
from tank.errors import ABSENT, TankError, UnreadableError

MAX_FILES = 64

# A file's name must be one path component that means the same on POSIX and Windows.
_FILE_NAME = re.compile(r"(?!(?:con|prn|aux|nul|com\d|lpt\d)(?:\.|$)|manifest\.json$)[a-z0-9][a-z0-9_.-]{0,98}[a-z0-9]")

Digest = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{64}\Z")]


def digest_of_json(value: object) -> str:
    """Returns the SHA-256 of a value's canonical JSON."""
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()


@dataclass(frozen=True)
class Key:
    """Holds everything that went into an entry as named parts, so that a cache miss can be explained."""

    kind: Annotated[str, msgspec.Meta(pattern=r"\A[a-z]{1,32}\Z")]
    parts: dict[str, Any]

    @property
    def digest(self) -> str:
        return digest_of_json(self)

    @property
    def address(self) -> str:
        """Returns the key's path among the entries, which is the same locally and on a remote."""
        return f"{self.kind}/{self.digest}"

    @property
    def flattened(self) -> dict[str, Any]:
        return _flattened(self.parts)

    def differences(self, other: Key) -> dict[str, tuple[Any, Any]]:
        """Returns this key's value and the other's for each part that differs, by dotted name."""
        ours, theirs = self.flattened, other.flattened
        pairs = {name: (ours.get(name), theirs.get(name)) for name in sorted(ours.keys() | theirs.keys())}
        return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}


@dataclass(frozen=True)
class Blob:
    sha256: Digest
    size: Annotated[int, msgspec.Meta(ge=0, le=2**62)]

    @property
    def address(self) -> str:
        return f"blobs/{self.sha256[:2]}/{self.sha256}"


@dataclass(frozen=True)
class ManifestSignature:
    public_key: str
    value: str


@dataclass(frozen=True)
class Origin:
    """Records the remote that an entry, or one it was made from, came from, so a push never signs others' code."""

    url: str
    signature: ManifestSignature | None = None
    is_derived: bool = False
    """A derived entry was built here from entries that came from the remote."""
    signer: str | None = None
    """For a derived entry, this is the key that signed all that it was made from, if one did."""

    def passed_on(self, earlier: Origin | None) -> Origin:
        """Returns the origin of something built from this entry and from those whose origin is `earlier`."""
        signer = self.signature.public_key if self.signature else self.signer
        return Origin(self.url, None, True, signer if earlier is None or earlier.signer == signer else None)


@dataclass(frozen=True)
class Provenance:
    model: str = ""
    """The user called the model by this name."""
    created: Annotated[float, msgspec.Meta(ge=0, le=2**33)] = 0
    """The time is in seconds since 1970."""
    versions: dict[str, str | None] = field(default_factory=dict)


@dataclass(frozen=True)
class Manifest:
    """Describes one entry. A key has a manifest for each `variant`, such as each target that it was built for."""

    key: Key
    variant: dict[str, Any]
    files: Annotated[dict[str, Blob], msgspec.Meta(max_length=MAX_FILES)]
    metadata: dict[str, Any]
    links: Annotated[tuple[Key, ...], msgspec.Meta(max_length=MAX_FILES)] = ()
    """The entry refers to these other entries, which are pushed and pulled with it."""
    provenance: Provenance = field(default_factory=Provenance)
    origin: Origin | None = None

    def __post_init__(self) -> None:
        for name in self.files:
            if not _FILE_NAME.fullmatch(name):
                raise ValueError(f"{name!r} is not a plain file name")

    @property
    def digest(self) -> str:
        """Returns a hash of all but the origin, so it is the same on every machine that has the entry."""
        return digest_of_json(replace(self, origin=None))

    def encode(self) -> bytes:
        return documents.encode({"sha256": digest_of_json(self), **documents.plain(self)})

    @classmethod
    def read(cls, path: Path) -> Manifest:
        """Reads a manifest, and raises TankError if it is absent, damaged, unreadable or of a newer format."""
        try:
            with path.open("rb") as file:
                fields = documents.decode(file.read(documents.MAX_JSON_BYTES + 1), dict[str, Any], path)
            manifest = msgspec.convert(fields, cls)
        except (*ABSENT, ValueError) as error:
            raise TankError(f"{path} is not a readable manifest: {error}.\nCopy or build it again.") from error
        except OSError as error:
            raise UnreadableError.of(path, error) from error
        if fields.pop("sha256", None) != digest_of_json(fields):
            raise TankError(f"{path} has been changed since it was written.\nCopy or build it again.")
        return manifest


@dataclass(frozen=True)
class Entry:
    """Holds a manifest whose files have been checked, and the paths of those files."""

    manifest: Manifest
    paths: dict[str, Path]
    hold: object = field(default=None, compare=False)
    """This lock keeps the entry from being garbage-collected for as long as it is referenced."""


def _flattened(parts: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, part in parts.items():
        flat |= _flattened(part, f"{prefix}{name}.") if isinstance(part, dict) else {f"{prefix}{name}": part}
    return flat
