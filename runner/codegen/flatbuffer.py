"""Enough of FlatBuffers to read one of IREE's executables."""

from __future__ import annotations

import struct


class Table:
    """Its fields go by position."""

    def __init__(self, data: bytes, start: int) -> None:
        self._data, self._start = data, start
        fields = start - struct.unpack_from("<i", data, start)[0]
        (size,) = struct.unpack_from("<H", data, fields)
        self._offsets = struct.unpack_from(f"<{size // 2}H", data, fields)[2:]

    @classmethod
    def root(cls, data: bytes) -> Table:
        return cls(data, struct.unpack_from("<I", data)[0])

    def numbers(self, field: int, count: int) -> tuple[int, ...]:
        if field >= len(self._offsets) or not self._offsets[field]:
            return (0,) * count
        return struct.unpack_from(f"<{count}I", self._data, self._start + self._offsets[field])

    def text(self, field: int) -> str:
        start, length = self._vector(field)
        return self._data[start : start + length].decode()

    def tables(self, field: int) -> list[Table]:
        start, length = self._vector(field)
        return [Table(self._data, self._follow(start + 4 * n)) for n in range(length)]

    def _vector(self, field: int) -> tuple[int, int]:
        head = self._follow(self._start + self._offsets[field])
        return head + 4, struct.unpack_from("<I", self._data, head)[0]

    def _follow(self, position: int) -> int:
        return position + int(struct.unpack_from("<I", self._data, position)[0])
