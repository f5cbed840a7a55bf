"""Keys and manifests: what an entry is called, and what it holds."""

from __future__ import annotations

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec

from tank.errors import TankError

FORMAT = 1
MAX_MANIFEST_BYTES = 16 * 2**20

# One path component that means the same on POSIX and Windows.
_FILE_NAME = re.compile(r"(?!(?:con|prn|aux|nul|com\d|lpt\d)(?:\.|$))[a-z0-9][a-z0-9_.-]{0,98}[a-z0-9]")


def digest_of_json(value: object) -> str:
    """The SHA-256 of a value's canonical JSON."""
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()


@dataclass(frozen=True)
class Key:
    """Everything that went into an entry, as named parts, so that a miss can be explained."""

    kind: Annotated[str, msgspec.Meta(pattern=r"\A[a-z]{1,32}\Z")]
    parts: dict[str, Any]

    @property
    def digest(self) -> str:
        return digest_of_json(self)


@dataclass(frozen=True)
class Blob:
    sha256: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{64}\Z")]
    size: Annotated[int, msgspec.Meta(ge=0)]


@dataclass(frozen=True)
class Manifest:
    """One outcome of a key. A key has a manifest for each `variant`, such as each target built for."""

    key: Key
    variant: dict[str, Any]
    files: dict[str, Blob]
    metadata: dict[str, Any]

    def __post_init__(self) -> None:
        for name in self.files:
            if not _FILE_NAME.fullmatch(name):
                raise ValueError(f"{name!r} is not a plain file name")

    def encode(self) -> bytes:
        document = {"format": FORMAT, "sha256": digest_of_json(self), **msgspec.to_builtins(self)}
        return msgspec.json.format(msgspec.json.encode(document, order="sorted")) + b"\n"

    @classmethod
    def read(cls, path: Path) -> Manifest:
        """Raises TankError for a manifest that is damaged or of a newer format."""
        try:
            with path.open("rb") as file:
                text = file.read(MAX_MANIFEST_BYTES)
            envelope = msgspec.json.decode(text, type=_Envelope)
            if envelope.format > FORMAT:
                raise TankError(
                    f"{path} has format {envelope.format}, and this tankrun reads up to format {FORMAT}.\n"
                    "Upgrade tankrun."
                )
            manifest = msgspec.json.decode(text, type=cls)
        except (OSError, ValueError, RecursionError, msgspec.MsgspecError) as error:
            raise TankError(f"{path} is not a readable manifest: {error}.\nCopy or build it again.") from error
        if digest_of_json(manifest) != envelope.sha256:
            raise TankError(f"{path} has been changed since it was written.\nCopy or build it again.")
        return manifest


@dataclass(frozen=True)
class _Envelope:
    format: int
    sha256: str = ""


@dataclass(frozen=True)
class Entry:
    """A manifest whose files have been checked, and where they are."""

    manifest: Manifest
    paths: dict[str, Path]
