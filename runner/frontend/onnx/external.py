"""Finds the external data files that hold an ONNX model's weights."""

from __future__ import annotations

import mmap
import os
from pathlib import Path

# In the protobuf encoding, field 1 of an entry is the 8 bytes "location", and field 2 with the name follows.
_LOCATION = b"\x0a\x08location\x12"


def names_in(model: Path) -> set[str]:
    """Returns the files' names without parsing the model, which keeps cache hits fast. Loading checks the list."""
    names: set[str] = set()
    with model.open("rb") as file:
        if not os.fstat(file.fileno()).st_size:
            return names
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            while (start := content.find(_LOCATION)) >= 0:
                content.seek(start + len(_LOCATION))
                length = int.from_bytes(content.read(1))
                if length >= 0x80:  # The length is a varint, and two bytes are enough for any path.
                    length += (int.from_bytes(content.read(1)) - 1) << 7
                names.add(content.read(length).decode(errors="replace"))
    return names


def locate(model: Path, name: str) -> Path | None:
    """Returns the file that a model's external data is in, or None if the name leads out of the model's folder.

    A model must not be able to read the user's other files. Where the model is itself a link, the folder that it
    really is in counts too.
    """
    if "\0" in name or Path(name).is_absolute() or ".." in Path(name).parts:
        return None
    file, folder = Path(os.path.realpath(model.parent / name)), model.parent.resolve()
    allowed = (folder, model.resolve().parent, *_hub_blob_folders(folder))
    return file if any(map(file.is_relative_to, allowed)) else None


def _hub_blob_folders(folder: Path) -> tuple[Path, ...]:
    """Returns the folders that the files of a Hugging Face snapshot link to, or none for any other folder.

    A file of CACHE/models--NAME/snapshots/COMMIT links into CACHE/models--NAME/blobs. One that came through Xet
    links on from there into CACHE/blobs, which all repositories share.
    """
    for parent in folder.parents:
        if parent.name == "snapshots" and "--" in (repository := parent.parent).name:
            return repository / "blobs", repository.parent / "blobs"
    return ()
