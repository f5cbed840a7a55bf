"""Reads catalogues, which give names to models and hold all that is needed to build each."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from tank import documents, names
from tank.errors import TankError
from tank.manifest import digest_of_json

BUILT_IN = Path(__file__).with_name("catalogue.toml")

_Cases = Annotated[str, msgspec.Meta(pattern=r"^(static|dynamic|((static|dynamic) )?(cpu|cuda|vulkan))$")]


class CatalogueEntry(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    source: Annotated[str, msgspec.Meta(min_length=1)]
    """This is anything that MODEL may be. A path is relative to the catalogue."""
    tags: tuple[str, ...] = ()
    class_name: str | None = None
    task: Literal["forward", "generate"] = "forward"
    inputs: tuple[str, ...] = ()
    """The shapes are written as --input-shape takes them."""
    rtol: Annotated[float, msgspec.Meta(gt=0, le=1)] | None = None
    configuration: dict[str, Any] = {}
    """These settings of its config.json differ from transformers' defaults, so --random-weights needs no download."""
    expected_failures: dict[_Cases, Annotated[str, msgspec.Meta(min_length=1)]] = {}
    """The pytest suite expects a failure, for the given reason, in each test that has all the words of a key."""

    def expected_failure(self, *case: str) -> str | None:
        return next((why for words, why in self.expected_failures.items() if {*words.split()} <= {*case}), None)


@dataclass(frozen=True)
class CatalogueModel:
    name: str
    """The name is spelled as in the catalogue."""
    listing: CatalogueEntry
    path: str | None
    """If the model is a file or a folder, this is where it would be on this machine."""

    @property
    def digest(self) -> str:
        """Returns a hash of all that determines the model and its example. It is the same on every machine."""
        item = self.listing
        return digest_of_json([item.source, item.class_name, item.inputs, item.configuration])


class _CatalogueFile(msgspec.Struct, forbid_unknown_fields=True):
    model: dict[str, Any] = {}


def read(own: Sequence[Path] = ()) -> dict[str, CatalogueModel]:
    """Returns the built-in and the user's models by lower-case name. A later catalogue overrides an earlier one."""
    listings = {}
    for path in (BUILT_IN, *own):
        for name, fields in documents.read_toml(path, _CatalogueFile, "catalogue").model.items():
            listings[name.lower()] = _listing(name, fields, path)
    return listings


def _listing(name: str, fields: object, path: Path) -> CatalogueModel:
    if not names.PATTERN.fullmatch(name):
        raise TankError(f"The catalogue {path} names a model {name!r}.\nUse letters, digits and . _ + - only.")
    try:
        listing = msgspec.convert(fields, CatalogueEntry)
    except msgspec.ValidationError as error:
        hint = '\nA name with a dot needs quotes: [model."v1.5"].' if "unknown field" in str(error) else ""
        raise TankError(f"The model {name!r} in the catalogue {path} is not valid: {error}.{hint}") from error
    beside = path.parent.absolute() / os.path.expanduser(listing.source.replace("\0", ""))
    is_path = listing.source.startswith((".", "~", "/")) or (path != BUILT_IN and os.path.exists(beside))
    return CatalogueModel(name, listing, os.path.normpath(beside) if is_path else None)
