"""Reads untrusted JSON and TOML, with limits on size and depth, and checks it against a type."""

from __future__ import annotations

import codecs
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from tank.errors import NewerFormatError, TankError

T = TypeVar("T")

FORMAT = 1
"""Manifests, records, indexes and catalogues are written in this version of the format."""
MAX_JSON_BYTES = 16 * 2**20
MAX_TOML_BYTES = 2**20
MAX_DEPTH = 128


def encode(document: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode({"format": FORMAT, **plain(document)}, order="sorted")) + b"\n"


def plain(value: object) -> Any:
    """Converts dataclasses to dicts and lists. NaN and infinities, which JSON lacks, become None."""
    return msgspec.json.decode(msgspec.json.encode(value))


def decode(content: bytes, kind: type[T], place: object) -> T:
    """Parses JSON as the given type, and raises ValueError if it is not of that type."""
    if len(content) > MAX_JSON_BYTES:
        raise ValueError(f"it is larger than {MAX_JSON_BYTES // 2**20} MiB")
    try:
        fields = msgspec.json.decode(content.removeprefix(codecs.BOM_UTF8), type=dict[str, Any])
    except RecursionError:
        raise ValueError(f"it is nested more than {MAX_DEPTH} deep") from None
    if "format" not in fields:
        raise ValueError("it has no format version")
    return _checked(fields, kind, place)


def read_toml(path: Path, kind: type[T], what: str) -> T:
    import tomllib

    try:
        with path.open("rb") as file:
            content = file.read(MAX_TOML_BYTES + 1)
        if len(content) > MAX_TOML_BYTES:
            raise ValueError(f"it is larger than {MAX_TOML_BYTES // 2**20} MiB")
        is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return _checked(tomllib.loads(content.decode("utf-16" if is_wide else "utf-8-sig")), kind, path)
    except OSError as error:
        raise TankError(f"Cannot read the {what} {path}: {error.strerror}.") from error
    except UnicodeError as error:
        raise TankError(f"The {what} {path} is not UTF-8 text ({error}).\nSave it as UTF-8.") from error
    except (ValueError, RecursionError) as error:
        cause = f"it is nested more than {MAX_DEPTH} deep" if isinstance(error, RecursionError) else error
        raise TankError(f"The {what} {path} is not valid: {cause}.") from error


def _checked(fields: dict[str, Any], kind: type[T], place: object) -> T:
    version = fields.pop("format", FORMAT)
    if type(version) is not int or version < 1:
        raise ValueError("its format is not a version number")
    if version > FORMAT:
        raise NewerFormatError(
            f"{place} has format {version}, and this tankrun reads up to format {FORMAT}.\nUpgrade tankrun."
        )
    level: list[Any] = [fields]
    for _ in range(MAX_DEPTH):
        nested = (item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list))
        level = [item for items in nested for item in items]
    if level:
        raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
    return msgspec.convert(fields, kind)
