"""Reads text files in the encodings that editors, shells and spreadsheets save them in."""

from __future__ import annotations

import codecs
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from runner.errors import UsageError

_BYTE_ORDER_MARKS = {codecs.BOM_UTF8: "utf-8", codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}


def marked_encoding(content: bytes) -> str | None:
    return next((encoding for mark, encoding in _BYTE_ORDER_MARKS.items() if content.startswith(mark)), None)


def read(path: Path, what: str, max_bytes: int) -> str:
    """Returns the text of a file that is UTF-8, or UTF-16 with a byte-order mark."""
    try:
        with path.open("rb") as file:
            content = file.read(max_bytes + 1)
        if len(content) > max_bytes:
            raise UsageError(f"The {what} {path} is larger than {max_bytes // 2**20} MiB.")
        return content.decode(marked_encoding(content) or "utf-8").removeprefix("\ufeff")
    except OSError as error:
        raise UsageError(f"Cannot read the {what} {path}: {error.strerror}.") from error
    except UnicodeError as error:
        raise UsageError(f"The {what} {path} is not UTF-8 text ({error}).\nSave it as UTF-8.") from error


def parse_json(text: str) -> Any:
    """Parses JSON, and raises ValueError if it is invalid, too deeply nested or repeats a key."""
    try:
        return json.loads(text, object_pairs_hook=without_repeats)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def without_repeats(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    """Builds a dict, and raises ValueError on a repeated key, where parsers would silently keep the last."""
    result = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f"the key {key!r} is there twice")
        result[key] = value
    return result
