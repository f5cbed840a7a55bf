"""Finds and corrects the SPIR-V modules inside a compiled Vulkan program."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator
from pathlib import Path

# This matches the magic number, a version, MLIR as the generator, a bound, the schema and the start of an OpCapability.
_HEADER = re.compile(rb"\x03\x02\x23\x07\x00.\x01\x00..\x16\x00....\x00{4}(?=\x11\x00\x02\x00)", re.DOTALL)
_VERSION = struct.pack("<I", 0x00010400)
_SUBGROUP_CAPABILITY = struct.pack("<2I", 0x20011, 61)  # OpCapability GroupNonUniform


def correct_versions(program: Path) -> None:
    """Labels every shader as SPIR-V 1.4, in place of IREE's choice. A file that has no shaders is left as it is.

    IREE mostly writes 1.0 or 1.3. That is invalid, since its shaders list every variable in their entry points and have
    the decoration NoSignedWrap, which both came with 1.4, and `spirv-val` rejects them. For an integer dot product it
    writes 1.6, although it also declares the extension. From that version on, a driver may use another subgroup size
    than the one that it reports. A program that is compiled by hand from a bundle's MLIR lacks this correction.
    """
    content, count = _HEADER.subn(lambda header: header[0][:4] + _VERSION + header[0][8:], program.read_bytes())
    if count:
        program.write_bytes(content)


def shaders(program: Path) -> Iterator[bytes]:
    """Yields each SPIR-V module. It is a vector in a FlatBuffer, so its number of words comes just before it."""
    content = program.read_bytes()
    for start in (header.start() for header in _HEADER.finditer(content)):
        (words,) = struct.unpack_from("<I", content, start - 4)
        yield content[start : start + 4 * words]


def has_subgroup_operations(program: Path) -> bool:
    return any(_SUBGROUP_CAPABILITY in shader for shader in shaders(program))
