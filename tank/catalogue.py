"""The catalogue: models by name, each with all that it takes to build it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec

from tank import documents, names
from tank.errors import TankError
from tank.manifest import digest_of_json

BUILT_IN = Path(__file__).with_name("catalogue.toml")

_Cases = Annotated[str, msgspec.Meta(pattern=r"^(static|dynamic|((static|dynamic) )?(cpu|cuda|vulkan))$")]


class Listing(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    source: Annotated[str, msgspec.Meta(min_length=1)]
    """Whatever MODEL may be. A path is relative to the catalogue."""
    tags: tuple[str, ...] = ()
    class_name: str | None = None
    inputs: tuple[str, ...] = ()
    """As --input-shape takes them."""
    rtol: Annotated[float, msgspec.Meta(gt=0, le=1)] | None = None
    configuration: dict[str, Any] = {}
    """How its config.json differs from transformers' defaults, so that --random-weights needs no download."""
    expected_failures: dict[_Cases, Annotated[str, msgspec.Meta(min_length=1)]] = {}
    """For the pytest suite: why it fails, by the words that a case must have."""

    def expected_failure(self, *case: str) -> str | None:
        return next((why for words, why in self.expected_failures.items() if {*words.split()} <= {*case}), None)


@dataclass(frozen=True)
class Listed:
    name: str
    """As the catalogue spells it."""
    listing: Listing
    path: str | None
    """Where its source would be on this machine, if that is a path."""

    @property
    def digest(self) -> str:
        """Of all that decides the model and its example, and the same on every machine."""
        item = self.listing
        return digest_of_json([item.source, item.class_name, item.inputs, item.configuration])


class _File(msgspec.Struct, forbid_unknown_fields=True):
    model: dict[str, Any] = {}


def read(own: Sequence[Path] = ()) -> dict[str, Listed]:
    """By name in lower case. A later catalogue's model replaces an earlier one's."""
    listings = {}
    for path in (BUILT_IN, *own):
        for name, fields in documents.read_toml(path, _File, "catalogue").model.items():
            listings[name.lower()] = _listing(name, fields, path)
    return listings


def _listing(name: str, fields: object, path: Path) -> Listed:
    if not names.PATTERN.fullmatch(name):
        raise TankError(f"The catalogue {path} names a model {name!r}.\nUse letters, digits and . _ + - only.")
    try:
        listing = msgspec.convert(fields, Listing)
    except msgspec.ValidationError as error:
        hint = '\nA name with a dot needs quotes: [model."v1.5"].' if "unknown field" in str(error) else ""
        raise TankError(f"The model {name!r} in the catalogue {path} is not valid: {error}.{hint}") from error
    beside = path.parent.absolute() / os.path.expanduser(listing.source.replace("\0", ""))
    is_path = listing.source.startswith((".", "~", "/")) or (path != BUILT_IN and os.path.exists(beside))
    return Listed(name, listing, os.path.normpath(beside) if is_path else None)
