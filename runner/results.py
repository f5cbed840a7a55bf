"""What every public result shares."""

from __future__ import annotations

from typing import Any

import msgspec

SCHEMA_VERSION = 1


class Result:
    def to_json(self) -> dict[str, Any]:
        """The result as plain data: what the matching command writes with --json."""
        return {"schema_version": SCHEMA_VERSION, **plain(self)}


def plain(value: object) -> Any:
    """Dataclasses as dicts and lists. NaN and infinities, which JSON lacks, become None."""
    return msgspec.json.decode(msgspec.json.encode(value))
